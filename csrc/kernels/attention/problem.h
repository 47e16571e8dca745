#pragma once

#include <algorithm>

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

// int32 or int64 values on the device.
struct Integers {
  const void* data = nullptr;  // null for an absent tensor
  DType dtype = DType::kInt32;
  int64_t stride = 0;

  TK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // The nearest value from 0 to `most`.
  TK_HOST_DEVICE int clamped(int index, int most) const {
    const int64_t given = dtype == DType::kInt32
                              ? static_cast<const int32_t*>(data)[index * stride]
                              : static_cast<const int64_t*>(data)[index * stride];
    return given < 0 ? 0 : given < most ? static_cast<int>(given) : most;
  }
};

// Sequences that follow each other along the rows of a batch of one. Each runs from its offset to
// the next, and an offset counts as no less than an earlier one. A mask is boolean, and of the
// keys.
struct Packing {
  Integers query_offsets, key_offsets;
  int sequences = 0;

  TK_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(query_offsets); }

  // Each sequence may end in a partial tile, and so may the rows before and after them all.
  int most_tiles(int rows, int tile_rows) const {
    return std::min(rows, rows / tile_rows + sequences + 2);
  }
};

// In one batch entry or sequence, query i sees the keys from i - before to i + after that lie below
// `keys`.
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
  Integers key_lengths = {};  // one per batch entry

  TK_HOST_DEVICE bool is_banded() const { return left != kUnlimited || right != kUnlimited; }

  TK_HOST_DEVICE int length(int batch) const {
    return key_lengths ? key_lengths.clamped(batch, keys) : keys;
  }

  // Whether a cache's unused part begins between these keys. It may hold NaNs, which a weight of
  // zero does not hide.
  TK_HOST_DEVICE bool ends_within(const Band& band, int first, int count) const {
    return key_lengths && band.keys < keys && first < band.keys && band.keys < first + count;
  }

  TK_HOST_DEVICE Band band(int batch) const { return band_of(queries, length(batch)); }

  TK_HOST_DEVICE Band band_of(int own_queries, int length) const {
    const int shift = lower_right ? length - own_queries : 0;
    return {length, left == kUnlimited ? left : left - shift,
            right == kUnlimited ? right : right + shift};
  }
};

struct Dropout {
  const void* seed = nullptr;  // 64 bits on the device; null without dropout
  // The rarer outcome has the draws up to this, twice. No comparison finds a NaN.
  uint32_t highest_rare = 0;
  uint32_t common_mask = 0;  // all ones if most weights are kept
  float gain = 1;            // of the weights that stay

  TK_HOST_DEVICE explicit operator bool() const { return seed != nullptr; }
};

// A logit for each head, which takes part in the softmax and has no value.
struct Sinks {
  const void* data = nullptr;  // of the operands' dtype, or float32; null without sinks
  bool is_float32 = false;
  int64_t stride = 0;

  TK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class Element, class Real = float>
  TK_HOST_DEVICE Real at(int head) const {
    if (is_float32) return static_cast<const float*>(data)[head * stride];
    return static_cast<Real>(static_cast<const Element*>(data)[head * stride]);
  }
};

// What a kernel serves, each with all before it. The last adds soft-capping, dropout and the mask's
// gradient. They cost registers even where they are not used.
enum class Takes { kBounds, kMasks, kAll };

// A row's softmax is exp2((score - reference) * c - log_sum). With an additive mask or a cap, a
// score is what the softmax takes and c is log2(e); otherwise it is q.k, and c includes the scale.
// The two terms stay apart because a huge reference would absorb the other.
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
  Packing packing;
  float scale;
  float softcap = 0;  // 0 for none
  Dropout dropout;
  Sinks sinks;
  RowStatistics* statistics = nullptr;  // dense (batches, heads, queries); optional in the forward

  TK_HOST_DEVICE int group() const { return heads / key_heads; }

  Takes needs() const {
    return softcap > 0 || dropout ? Takes::kAll : mask ? Takes::kMasks : Takes::kBounds;
  }

  // Per head. Packed sequences may have fewer.
  int tiles(int rows, int tile_rows) const {
    return packing ? packing.most_tiles(rows, tile_rows) : ceil_div(rows, tile_rows);
  }
};

// `out` and the statistics of the problem are inputs here. Any of the results may be absent.
struct Gradients {
  Heads out;
  Heads q, k, v;
  Mask mask;  // float32 zeros, which are added to. A problem with a cap has none.
  bool deterministic;
};

}  // namespace tk::attention
