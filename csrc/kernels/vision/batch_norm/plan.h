// Divides a batch norm among threads. Pure host code.
//
// Every kernel sees the tensor as a matrix of accesses, each of `width` adjacent elements. A thread
// walks down one column, along which the channels do not change.
#pragma once

#include "kernels/common/device.h"
#include "kernels/vision/batch_norm/problem.h"

namespace tk::batch_norm {

constexpr int kThreads = 256;
constexpr int kMaxLanes = kThreads / 2;
// A thread issues this many loads, of all its inputs together, before it uses the first.
constexpr int kLoadsInFlight = 8;

// Scalar accesses need fewer registers, and more threads to keep as many bytes in flight.
constexpr int blocks_per_sm(int width) { return width == 1 ? 4 : 2; }

enum class View {
  kChannelsLast,  // a row is a pixel
  kSamples,       // a row is a whole sample; for planes that are small, or not whole vectors
  kPlanes,        // a column is a channel, and runs through its plane of each sample
};

struct Plan {
  View view;
  int width;  // 1, or a vector's worth
  int rows, columns;
  int run;    // a column's accesses are adjacent in memory in runs of this many
  int group;  // this many successive elements of a row belong to one channel
  // A block takes a tile of `lanes` columns, and shares its rows with the other `splits` - 1.
  int lanes, tiles, splits;
  // Each block leaves two sums for each element of a row. This many threads add up a channel's.
  int threads_per_channel;
  size_t totals_offset = 0;  // in scratch memory, where the backward's follow those sums
  size_t scratch_bytes = 0;

  int64_t blocks() const { return int64_t{tiles} * splits; }
};

// Whether rows and columns can be counted in 32 bits. Their product need not be.
bool is_indexable(const Extents& extents);

// The problem has at least one channel.
Plan plan(const Forward& problem, const Device& device);
Plan plan(const Backward& problem, const Device& device);

// For the log. The text stays valid until this thread's next call.
const char* describe(const char* pass, const Plan& plan);

}  // namespace tk::batch_norm
