#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

constexpr int kMaxDecodeHeadSize = 256;

// One query of each sequence attends to the positions from `starts` up to `ends` of a ring buffer.
// A new key and value are first written at the last of them. Each head of q and k is normalised
// and rotated on the way.
//
// The tensors have one half dtype and adjacent features. The caches' rows are 16-byte aligned.
struct DecodeAttention {
  struct Heads {
    void* data;  // null for an absent tensor
    int64_t batch_stride, head_stride, row_stride;
  };
  struct Positions {
    const void* data;
    int64_t stride;
    bool are_int64;
  };

  DType dtype;
  int batch, heads, key_heads, capacity, head_size, rotated;
  int window;  // the most keys that a query sees, up to the capacity
  Heads out, q, k, v, keys, values, cos, sin, bias;
  const void *q_norm_weight, *k_norm_weight;
  Positions starts, ends;
  float scale, softcap, eps, weight_offset;
};

// The same preparation for several tokens of each sequence, which are the rows of q, k, v, cos and
// sin. The queries go to `out`. The last keys and values go to the caches' rows from `starts` up to
// `ends`, as far as those exist.
void launch_prompt_heads(const Queue& queue, const DecodeAttention& problem, int tokens);

size_t decode_attention_scratch_bytes(const Device& device, const DecodeAttention& problem);

// Returns the kernel's name.
const char* launch_decode_attention(const Queue& queue, const DecodeAttention& problem,
                                    void* scratch);

}  // namespace tk
