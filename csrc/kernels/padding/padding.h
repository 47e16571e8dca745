#pragma once

#include "kernels/common/device.h"
#include "kernels/common/integer.h"

namespace tk {

// A value for each token. With one dimension, it is a single sequence.
template <class T>
struct PerToken {
  T* data;
  int64_t sequence_stride, token_stride;

  TK_HOST_DEVICE int64_t offset(int64_t sequence, int64_t position) const {
    return sequence * sequence_stride + position * token_stride;
  }
  TK_HOST_DEVICE T& operator()(int64_t sequence, int64_t position) const {
    return data[offset(sequence, position)];
  }
};

// A stable partition of a batch's tokens, with the real ones first.
struct Unpadding {
  static constexpr int64_t kMaxTokens = 1 << 30;

  PerToken<const bool> mask;
  PerToken<int64_t> indices, rows, offsets;
  int batch, length;
};

// out[b, i] = x[index[b, i]], or zeros where x has no such row. x and out are dense.
struct RowGather {
  const char* x;
  char* out;
  PerToken<const char> index;
  bool index_is_int64;
  int64_t x_rows, batch, length, row_bytes;
};

// The new tokens of each sequence, with the real ones last, and the rows of the cache that they
// get.
struct Placement {
  PerToken<const int64_t> ids, mask;
  PerToken<int64_t> tokens, positions, spans, places;
  int batch, count, length;
  bool ends_at_last_token;  // and otherwise at the end of the mask
  int* scratch;             // two for each sequence
};

// Each returns its kernel's name.
const char* launch_placement(const Queue& queue, const Placement& problem);
const char* launch_unpadding(const Queue& queue, const Unpadding& problem);
const char* launch_row_gather(const Queue& queue, const RowGather& problem);

}  // namespace tk
