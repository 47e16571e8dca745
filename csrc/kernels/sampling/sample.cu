// A block takes a row, and sorts nothing: each filter is a weighted quantile, which a few
// histograms find. Probabilities are summed as integers, so no order of threads changes the result.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/activation/functions.cuh"
#include "kernels/common/mma.cuh"
#include "kernels/sampling/sample.h"

namespace tk {
namespace {

constexpr int kThreads = 1024;
constexpr int kBinBits = 11;
constexpr int kBinsPerThread = (1 << kBinBits) / kThreads;
constexpr int kMostCandidates = 2048;
// A rank is a token's distance from the largest logit in fixed point. It ends 64 nats below.
constexpr float kRankUnit = 1 << 26;

struct Token {
  int index;
  float logit;
};

// As argmax: a NaN wins, and among equals the first.
TK_DEVICE Token better(const Token& a, const Token& b) {
  const bool is_tie = a.logit == b.logit || (isnan(a.logit) && isnan(b.logit));
  return (is_tie ? a.index < b.index : a.logit > b.logit || isnan(a.logit)) ? a : b;
}

// The first key at which the weights up to it reach a target, and how much of that it supplies.
struct Quantile {
  uint32_t key, needed, weight;
};

using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Shared {
  uint32_t bins[1 << kBinBits];
  Token candidates[kMostCandidates];
  int candidate_count;
  Quantile found;
  Token best;
  uint64_t sum;
  Scan::TempStorage scan;
  cub::BlockReduce<Token, kThreads>::TempStorage best_storage;
  cub::BlockReduce<uint64_t, kThreads>::TempStorage sum_storage;
};

// `visit(add)` calls add(key, weight) for the thread's items. `target_of(total)` is 1 to total.
template <class Visit, class Target>
TK_DEVICE Quantile quantile(Shared& shared, int key_bits, Visit visit, Target target_of) {
  Quantile found{};
#pragma unroll 1
  for (int high = key_bits; high > 0; high -= kBinBits) {
    const int low = max(high - kBinBits, 0);
    const uint32_t span = ~0u >> (32 - high);
    uint32_t* bins = shared.bins + kBinsPerThread * threadIdx.x;
    for (int i = 0; i < kBinsPerThread; ++i) bins[i] = 0;
    __syncthreads();
    visit([&](uint32_t key, auto weight) {
      if (key - found.key > span) return;
      if (const uint32_t value = weight()) atomicAdd(&shared.bins[(key - found.key) >> low], value);
    });
    __syncthreads();
    uint32_t weights[kBinsPerThread], before[kBinsPerThread], total;
    for (int i = 0; i < kBinsPerThread; ++i) weights[i] = bins[i];
    Scan(shared.scan).ExclusiveSum(weights, before, total);
    const uint32_t target = high == key_bits ? target_of(total) : found.needed;
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (before[i] < target && target - before[i] <= weights[i]) {
        const uint32_t bin = kBinsPerThread * threadIdx.x + i;
        shared.found = {found.key + (bin << low), target - before[i], weights[i]};
      }
    }
    __syncthreads();
    found = shared.found;
  }
  return found;
}

template <class T, int kWidth>
class Row {
 public:
  TK_DEVICE Row(const Sampling& p, Shared& shared)
      : p_(p),
        shared_(shared),
        logits_(static_cast<const T*>(p.logits) + blockIdx.x * p.row_stride) {}

  // -1 if the logits give no distribution to draw from.
  TK_DEVICE int choose() {
    Token own{INT32_MAX, -INFINITY};
    for_each([&](Token token) {
      if (!(token.logit <= own.logit) && !isnan(own.logit)) own = token;
    });
    if (own.index == INT32_MAX && threadIdx.x == 0) own.index = 0;
    const Token best =
        cub::BlockReduce<Token, kThreads>(shared_.best_storage)
            .Reduce(own, [](const Token& a, const Token& b) { return better(a, b); });
    if (threadIdx.x == 0) shared_.best = best, shared_.candidate_count = 0;
    __syncthreads();
    if (p_.uniform == nullptr) return shared_.best.index;
    largest_ = shared_.best.logit;
    if (!isfinite(largest_)) return -1;

    if (p_.top_k > 0) keep_top_k(own);
    scale_masses();
    if (p_.top_p < 1) keep_top_p();
    return draw();
  }

 private:
  template <class Function>
  TK_DEVICE void for_each(Function function) const {
    if (candidates_ > 0) {
      for (int i = threadIdx.x; i < candidates_; i += kThreads) function(shared_.candidates[i]);
      return;
    }
#pragma unroll(sizeof(T) < sizeof(double) ? 4 : 1)
    for (int first = threadIdx.x * kWidth; first < p_.vocabulary; first += kThreads * kWidth) {
      const auto logits = *reinterpret_cast<const Packed<T, kWidth>*>(logits_ + first);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) function(Token{first + i, logits[i]});
    }
  }

  TK_DEVICE float distance(Token token) const { return (largest_ - token.logit) * sharpness_; }
  TK_DEVICE uint32_t rank(Token token) const {
    return __float2uint_rz(distance(token) * kRankUnit);
  }

  // Relative to the most likely token's, and 0 for one that a filter has dropped.
  TK_DEVICE float odds(Token token) const {
    const uint32_t own = rank(token);
    const bool is_kept = own < last_rank_ || (own == last_rank_ && token.index >= first_tied_);
    return is_kept ? approximate_exp2(-1.4426950408889634f * distance(token)) : 0;
  }

  TK_DEVICE uint32_t mass(float odds) const { return __float2uint_rn(odds * mass_unit_); }
  TK_DEVICE int index_bits() const { return 32 - __clz(p_.vocabulary); }

  TK_DEVICE void keep_top_k(Token own_best) {
    const auto kth = [&](uint32_t total) { return min(uint32_t(p_.top_k), total); };
    const auto one = [] { return 1u; };
    if (p_.top_k <= kThreads) {
      // The k best of the threads' best bound the k best of all, so few others need a look.
      const uint32_t bound =
          quantile(
              shared_, kBinBits, [&](auto add) { add(rank(own_best) >> (32 - kBinBits), one); },
              kth)
              .key;
      for_each([&](Token token) {
        if (rank(token) >> (32 - kBinBits) > bound) return;
        const int place = atomicAdd(&shared_.candidate_count, 1);
        if (place < kMostCandidates) shared_.candidates[place] = token;
      });
      __syncthreads();
      if (shared_.candidate_count <= kMostCandidates) candidates_ = shared_.candidate_count;
    }
    const auto visit = [&](auto add) { for_each([&](Token token) { add(rank(token), one); }); };
    last_rank_ = quantile(shared_, 32, visit, kth).key;
  }

  // So that they add up to about 2^31.
  TK_DEVICE void scale_masses() {
    uint64_t own = 0;
    for_each([&](Token token) { own += mass(odds(token)); });
    const uint64_t sum = cub::BlockReduce<uint64_t, kThreads>(shared_.sum_storage).Sum(own);
    if (threadIdx.x == 0) shared_.sum = sum;
    __syncthreads();
    mass_unit_ *= mass_unit_ / shared_.sum;
  }

  TK_DEVICE void keep_top_p() {
    const Quantile edge = quantile(
        shared_, 32,
        [&](auto add) {
          for_each([&](Token token) { add(rank(token), [&] { return mass(odds(token)); }); });
        },
        [&](uint32_t total) { return max(__double2uint_ru(double{p_.top_p} * total), 1u); });
    // Of equal tokens, the last are kept.
    const uint32_t from_the_end =
        quantile(
            shared_, index_bits(),
            [&](auto add) {
              for_each([&](Token token) {
                if (rank(token) != edge.key) return;
                add(p_.vocabulary - 1 - token.index, [&] { return mass(odds(token)); });
              });
            },
            [&](uint32_t) { return edge.needed; })
            .key;
    last_rank_ = edge.key;
    first_tied_ = p_.vocabulary - 1 - from_the_end;
  }

  TK_DEVICE int draw() {
    const double uniform = __saturatef(p_.uniform[blockIdx.x * p_.uniform_stride]);
    const auto visit = [&](auto add) {
      for_each([&](Token token) {
        add(token.index, [&] {
          const float own = odds(token);
          return own < p_.min_p ? 0 : mass(own);
        });
      });
    };
    return quantile(
               shared_, index_bits(), visit,
               [&](uint32_t total) { return min(__double2uint_rd(uniform * total) + 1, total); })
        .key;
  }

  const Sampling& p_;
  Shared& shared_;
  const T* logits_;
  float largest_ = 0, sharpness_ = 1 / p_.temperature, mass_unit_ = 1u << 31;
  int candidates_ = 0, first_tied_ = 0;
  uint32_t last_rank_ = UINT32_MAX;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) sample_kernel(const __grid_constant__ Sampling p) {
  __shared__ Shared shared;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const bool had_finished = p.finished && p.finished[blockIdx.x * p.finished_stride];
  const int64_t token = had_finished ? p.pad_token : Row<T, kWidth>(p, shared).choose();
  bool is_end = false;
  for (int64_t i = threadIdx.x; i < p.end_count; i += kThreads) {
    is_end |= p.end_tokens[i * p.end_stride] == token;
  }
  const bool has_finished = __syncthreads_or(is_end || had_finished);
  if (threadIdx.x == 0) {
    p.tokens[blockIdx.x] = token;
    p.now_finished[blockIdx.x] = has_finished;
  }
}

}  // namespace

const char* launch_sampling(const Queue& queue, const Sampling& p) {
  const int width = kVectorBytes / size_of(p.dtype);
  const bool has_vectors =
      is_vector_aligned(p.logits) && (p.vocabulary | p.row_stride) % width == 0;
  with_access(p.dtype, has_vectors ? width : 1, [&](auto tag, auto access) {
    using T = typename decltype(tag)::Type;
    launch<sample_kernel<T, decltype(access)::value>>(queue, {p.rows, kThreads}, p);
  });
  return p.uniform ? "sample" : "sample greedily";
}

}  // namespace tk
