// Quantisation to FP8 (e4m3), and the choice of its kernel. Pure host code.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk::quantize {

constexpr int kWarpSize = 32;
constexpr int kAccessesPerThread = 4;
constexpr int kMaxThreads = 1024;
constexpr int kUsualThreads = 256;

// Each row gets a scale. Its elements are adjacent, and pitches count elements. Nothing is empty.
struct Problem {
  int64_t rows, columns;
  DType dtype;
  const char* x;
  int64_t x_pitch;
  char* q;
  int64_t q_pitch;
  float* scales;
  int64_t scale_pitch;
};

struct Plan {
  int width;  // of an access: 1, or a vector's worth
  // A row that fits in a block's registers is read once, and has one part. A longer one is read
  // twice, by a block for each part.
  bool is_one_pass;
  int parts;
  int threads_per_row;  // in a block: a power of two up to a warp, or all its threads
  int threads;
  int64_t blocks;
  size_t scratch_bytes;
};

Plan plan(const Problem& problem, const Device& device);

// For the log.
const char* describe(const Plan& plan);

}  // namespace tk::quantize
