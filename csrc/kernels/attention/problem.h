#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"

namespace tk::attention {

// Sums of a length and an offset stay within 32 bits.
constexpr int kMaxLength = 1 << 29;
constexpr int kUnlimited = 1 << 30;

// A (batch, heads, rows, columns) tensor with adjacent columns. Strides are in elements, and 0
// along a dimension that is broadcast or has one element.
struct Heads {
  void* data = nullptr;  // null for an absent tensor
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

  TK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  TK_HOST_DEVICE T* row(int batch, int head, int index) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// Boolean, or added to the scaled scores: then of the operands' dtype, or float32.
struct Mask : Heads {
  DType dtype = DType::kBool;
  int64_t column_stride = 1;  // 0 or 1 for the Hopper kernels

  TK_HOST_DEVICE bool is_additive() const { return data != nullptr && dtype != DType::kBool; }
};

// In one batch entry, query i sees the keys from i - before to i + after that lie below `keys`.
struct Band {
  int keys, before, after;

  TK_HOST_DEVICE int first_key(int query) const { return query > before ? query - before : 0; }
  TK_HOST_DEVICE int end_key(int query) const {
    return query + after < keys ? query + after + 1 : keys;
  }
};

// Which keys a query may see, apart from the mask.
struct Visibility {
  int queries, keys;
  // How far a query sees to either side of its own position: at most kMaxLength, or kUnlimited.
  int left = kUnlimited, right = kUnlimited;
  // Whether the last query's position is the last key's, rather than the first's the first's.
  bool lower_right = false;
  // One int32 or int64 per batch entry, on the device, or null. They are clamped to 0 to `keys`.
  const void* key_lengths = nullptr;
  DType lengths_dtype = DType::kInt32;
  int64_t lengths_stride = 0;

  TK_HOST_DEVICE bool is_banded() const { return left != kUnlimited || right != kUnlimited; }

  TK_HOST_DEVICE int length(int batch) const {
    if (key_lengths == nullptr) return keys;
    const int64_t index = batch * lengths_stride;
    const int64_t given = lengths_dtype == DType::kInt32
                              ? static_cast<const int32_t*>(key_lengths)[index]
                              : static_cast<const int64_t*>(key_lengths)[index];
    return given < 0 ? 0 : given < keys ? static_cast<int>(given) : keys;
  }

  // Whether a cache's unused part begins between these keys. It may hold NaNs, which a weight of
  // zero does not hide.
  TK_HOST_DEVICE bool ends_within(const Band& band, int first, int count) const {
    return band.keys < keys && first < band.keys && band.keys < first + count;
  }

  TK_HOST_DEVICE Band band(int batch) const { return band_of(length(batch)); }

  TK_HOST_DEVICE Band band_of(int length) const {
    const int shift = lower_right ? length - queries : 0;
    return {length, left == kUnlimited ? left : left - shift,
            right == kUnlimited ? right : right + shift};
  }
};

// A row's softmax is exp2((score - reference) * c - log_sum). With an additive mask, a score is
// q.k * scale + mask and c is log2(e); otherwise it is q.k, and c includes the scale. The two terms
// stay apart because a huge reference would absorb the other.
struct alignas(8) RowStatistics {
  float reference, log_sum;  // log_sum is infinite for a row without keys
};

struct Problem {
  DType dtype;
  int batches, heads, key_heads;
  int head_size, value_head_size;  // head sizes
  Heads q, k, v, out;
  Mask mask;
  Visibility visibility;
  float scale;
  RowStatistics* statistics = nullptr;  // dense (batches, heads, queries); optional in the forward

  TK_HOST_DEVICE int group() const { return heads / key_heads; }
};

// `out` and the statistics of the problem are inputs here. Any of q, k and v may be absent.
struct Gradients {
  Heads out;
  Heads q, k, v;
  bool deterministic;
};

}  // namespace tk::attention
