// Chooses a norm's kernel and the shape of its launch. Pure host code.
#pragma once

#include "kernels/common/device.h"
#include "kernels/norm/problem.h"

namespace tk::norm {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 512;
// The one-pass kernels give a thread up to this many 16-byte vectors of a row.
constexpr int kMaxVectors = 4;
constexpr int kMaxStages = 4;
// In a block that transposes, so many warps have a tile in shared memory.
constexpr unsigned kTrailingWarps = 12;
// The general kernels work on this many columns at a time.
constexpr int kChunk = 8;
// Shared memory in which warps exchange their sums: two sets of four floats for each.
constexpr int kExchangeBytes = 2 * (kMaxThreads / kWarpSize) * 16;

enum class Kernel {
  kOnePass,  // rows are aligned, evenly spaced and narrow enough to stay on the chip
  kPacked,   // general: several passes, with vector accesses
  kStrided,  // general: several passes, element by element
};

struct Plan {
  Kernel kernel;
  int threads_per_row;  // a power of two below a warp, or whole warps
  int rows_per_block;
  int64_t blocks;
  // The rest is for the backward.
  int stages = 0;  // how many rows each group of threads has in shared memory or on the way there
  int shared_bytes = 0;
  int trailing_blocks = 0;       // They come after `blocks`, and write the transposed copy.
  int partial_rows = 0;          // each parameter's gradient is the sum of this many rows of floats
  size_t statistics_offset = 0;  // in scratch memory, where they follow those rows
  size_t scratch_bytes = 0;

  int threads() const { return threads_per_row * rows_per_block; }
};

constexpr int kMaxOnePassBytes = kMaxThreads * kMaxVectors * 16;

// Whether the layouts suit that kernel. It takes parameters of the result's dtype.
bool can_modulate(const Forward& problem);

Plan plan(const Forward& problem, const Device& device);
Plan plan(const Backward& problem, const Device& device);

// For the log. The text stays valid until this thread's next call.
const char* describe(const char* direction, const Plan& plan);

// Replaces the planner's choices, for tests and tuning; 0 leaves one to it. Any values suit any
// problem: each is moved to the nearest that can run.
struct Overrides {
  int32_t general;  // 1 rules out the one-pass kernels, and 2 all vector accesses
  int32_t threads_per_row, rows_per_block, stages, blocks;
};

// Holds for the calling thread.
void force(const Overrides& overrides);

}  // namespace tk::norm
