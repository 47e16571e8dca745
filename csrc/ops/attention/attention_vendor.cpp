// Attention for callers that have no framework to fall back on: any dtype, head size and GPU.
#include <algorithm>
#include <array>

#include "kernels/attention/vendor/softmax.h"
#include "ops/attention/attention.h"
#include "ops/gemm/product.h"

namespace tk {
namespace {

// A chunk holds at most this many scores, or else one query's.
constexpr int64_t kChunkScores = 1 << 25;

// The probabilities of a long row would be subnormal in float16, so they are stored enlarged.
constexpr double kFloat16Gain = 1 << 14;

// The dimensions that are cut into chunks. A group is the query heads that share a key head.
enum { kBatches, kKeyHeads, kGroup, kQueries, kCutRank };
using Extents = std::array<int64_t, kCutRank>;

// A (batch, heads, rows, columns) tensor as (batch, key heads, group, rows, columns).
Tensor grouped(const Tensor& tensor, int64_t key_heads) {
  const int64_t group = tensor.shape[Attention::kHead] / key_heads;
  Tensor view = tensor;
  view.shape = {5, {tensor.shape[0], key_heads, group, tensor.shape[2], tensor.shape[3]}};
  std::copy(tensor.strides + Attention::kHead, tensor.strides + 4, view.strides + kGroup);
  view.strides[kKeyHeads] *= group;
  return view;
}

// Narrows the first `rank` dimensions.
Tensor part_of(Tensor tensor, const Extents& first, const Extents& count, int rank = kCutRank) {
  for (int dim = 0; dim < rank; ++dim) {
    if (!tensor.shape.is_empty()) {
      tensor.data += first[dim] * tensor.strides[dim] * size_of(tensor.dtype);
    }
    tensor.shape.sizes[dim] = count[dim];
  }
  return tensor;
}

// The first rows of a temporary matrix, as a chunk's.
Tensor as_chunk(Tensor rows, const Extents& count) {
  int64_t stride = rows.strides[0];
  rows.shape = {5, {count[0], count[1], count[2], count[3], rows.shape[1]}};
  rows.strides[kCutRank] = 1;
  for (int dim = kCutRank - 1; dim >= 0; --dim) {
    rows.strides[dim] = stride;
    stride *= count[dim];
  }
  return rows;
}

// Fills the inner dimensions first, so that a chunk's queries are consecutive in the order of
// batch, head and row. A copy of `copied_columns` of the values has as much room as the scores.
Extents chunk_extents(const Shape& queries, int64_t keys, int64_t copied_columns) {
  int64_t room = kChunkScores / round_up(keys, kCacheLineBytes / 2);
  Extents extents;
  for (int dim = kCutRank - 1; dim >= 0; --dim) {
    if (dim == kKeyHeads && copied_columns > 0) {
      room = std::min(room, kChunkScores / keys / round_up(copied_columns, kCacheLineBytes / 2));
    }
    extents[dim] = std::clamp<int64_t>(room, 1, queries[dim]);
    room /= queries[dim];
  }
  return extents;
}

// Copies a chunk's values, with zeros from each batch entry's length on.
void copy_used_part(Sequence& sequence, const Tensor& copy, const Tensor& values, int first_batch,
                    const attention::Visibility& visibility) {
  sequence.copy(copy, values);
  const int64_t vectors = copy.strides[kQueries] * size_of(copy.dtype) / kVectorBytes;
  const attention::UnusedValues unused{{copy.data, vectors},
                                       first_batch,
                                       static_cast<int>(copy.shape[kBatches]),
                                       static_cast<int>(copy.shape[kKeyHeads]),
                                       visibility};
  sequence.launch([&](const Queue& queue) {
    if constexpr (kWithCuda) attention::launch_clearing(queue, unused);
  });
}

// Steps to the next chunk, and returns whether there is one.
bool advance(Extents& first, const Extents& step, const Shape& queries) {
  for (int dim = kCutRank - 1; dim >= 0; --dim) {
    first[dim] += step[dim];
    if (first[dim] < queries[dim]) return true;
    first[dim] = 0;
  }
  return false;
}

}  // namespace

void Attention::run_in_chunks(Sequence& sequence, const Tensor& out) const {
  const int64_t key_heads = k.shape[kHead], keys = k.shape[kRow];
  const Tensor all_q = grouped(q, key_heads), all_k = grouped(k, key_heads),
               all_v = grouped(v, key_heads), all_out = grouped(out, key_heads);
  const int64_t copied_columns = key_lengths != nullptr ? v.shape[kColumn] : 0;
  const Extents step = chunk_extents(all_q.shape, keys, copied_columns);
  const Shape most{2, {step[0] * step[1] * step[2] * step[3], keys}};
  const Tensor scores = sequence.temporary(most, promote(q.dtype, DType::kFloat32));
  const Tensor weights = is_half(q.dtype) ? sequence.temporary(most, q.dtype) : scores;
  const Tensor copied_values =
      sequence.temporary({2, {step[kBatches] * step[kKeyHeads] * keys, copied_columns}}, v.dtype);

  attention::Softmax softmax{};
  softmax.dtype = q.dtype;
  softmax.scores = {scores.data, scores.strides[0]};
  softmax.weights = {weights.data, weights.strides[0]};
  softmax.heads = static_cast<int>(q.shape[kHead]);
  softmax.mask = mask();
  softmax.visibility = visibility();
  softmax.sinks = sink_logits();
  softmax.scale = scale();
  softmax.softcap = softcap;
  softmax.gain = q.dtype == DType::kFloat16 ? kFloat16Gain : 1;

  Extents first{};
  do {
    Extents count;
    softmax.first_row = 0;
    softmax.rows = 1;
    for (int dim = 0; dim < kCutRank; ++dim) {
      count[dim] = std::min(step[dim], all_q.shape[dim] - first[dim]);
      softmax.first_row = softmax.first_row * all_q.shape[dim] + first[dim];
      softmax.rows *= count[dim];
    }
    const Tensor chunk_q = part_of(all_q, first, count), chunk_weights = as_chunk(weights, count);
    const Tensor chunk_k = part_of(all_k, first, count, kGroup);
    Tensor chunk_v = part_of(all_v, first, count, kGroup);
    if (key_lengths != nullptr) {
      const Tensor copy = as_chunk(copied_values, {count[kBatches], count[kKeyHeads], 1, keys});
      const bool is_new = first[kGroup] == 0 && first[kQueries] == 0;
      if (is_new) copy_used_part(sequence, copy, chunk_v, first[kBatches], softmax.visibility);
      chunk_v = copy;
    }

    Product{chunk_q, chunk_k, /*b_is_transposed=*/true}.run(sequence, as_chunk(scores, count),
                                                            nullptr);
    if constexpr (kWithCuda) {
      sequence.launch([&](const Queue& queue) { attention::launch_softmax(queue, softmax); });
    }
    Product weighted_sum{chunk_weights, chunk_v, /*b_is_transposed=*/false};
    weighted_sum.alpha = 1 / softmax.gain;
    weighted_sum.run(sequence, part_of(all_out, first, count), nullptr);
  } while (advance(first, step, all_q.shape));
}

}  // namespace tk
