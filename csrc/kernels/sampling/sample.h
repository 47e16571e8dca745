#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

// Chooses a token for each row of logits, and says whether the row has ended.
struct Sampling {
  DType dtype;
  int64_t rows;
  int vocabulary;
  const void* logits;  // with adjacent columns
  int64_t row_stride;
  const float* uniform;  // null for the most likely token
  const bool* finished;  // may be null
  const int64_t* end_tokens;
  int64_t uniform_stride, finished_stride, end_stride, end_count;
  int64_t* tokens;
  bool* now_finished;
  float temperature, top_p, min_p;
  int top_k;  // 0 for no limit
  int64_t pad_token;
};

// Returns the kernel's name.
const char* launch_sampling(const Queue& queue, const Sampling& problem);

}  // namespace tk
