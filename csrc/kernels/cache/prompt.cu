// A warp takes one head of one token.
#include "kernels/cache/head.cuh"

namespace tk {
namespace {

constexpr int kWarps = 8;

struct Params : DecodeAttention {
  int tokens;

  TK_HOST_DEVICE int all_heads() const { return heads + 2 * key_heads; }
};

template <class T, int kCount>
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    prompt_heads_kernel(const __grid_constant__ Params p) {
  let_next_kernel_start();
  const int64_t item = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
  const int head = item % p.all_heads(), token = item / p.all_heads() % p.tokens;
  const int batch = item / p.all_heads() / p.tokens;
  wait_for_previous_kernel();
  if (batch >= p.batch) return;

  const bool is_query = head < p.heads, is_value = head >= p.heads + p.key_heads;
  const int own = is_query ? head : (head - p.heads) % p.key_heads;
  int64_t row = token;
  if (!is_query) {
    const auto at = [&](const DecodeAttention::Positions& positions) {
      return static_cast<const int64_t*>(positions.data)[batch * positions.stride];
    };
    row += max(at(p.ends), int64_t{0}) - p.tokens;
    if (row < max(at(p.starts), int64_t{0}) || row >= p.capacity) return;
  }
  const T* x = row_of<T>(is_query ? p.q : is_value ? p.v : p.k, batch, own, token);
  T* target = row_of<T>(is_query ? p.out : is_value ? p.values : p.keys, batch, own, row);
  const void* weight = is_query ? p.q_norm_weight : is_value ? nullptr : p.k_norm_weight;
  const Head<T, kCount> source(p, batch, token, x, weight, is_value ? 0 : p.rotated);
  T features[kCount];
  source.prepare(p, features);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (source.feature(i) < p.head_size) target[source.feature(i)] = features[i];
  }
}

}  // namespace

void launch_prompt_heads(const Queue& queue, const DecodeAttention& problem, int tokens) {
  const Params p{problem, tokens};
  const Grid grid{ceil_div(int64_t{p.batch} * tokens * p.all_heads(), kWarps),
                  kWarps * kWarpThreads};
  with_half(p.dtype, [&](auto tag) {
    with_index<3>((p.head_size > 64) + (p.head_size > 128), [&](auto log) {
      using T = typename decltype(tag)::Type;
      launch<prompt_heads_kernel<T, (64 << decltype(log)::value) / kWarpThreads>>(queue, grid, p);
    });
  });
}

}  // namespace tk
