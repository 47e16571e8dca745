// The memory-bound work on the rows of a token's choices.
#include "kernels/activation/functions.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/moe/moe.h"
#include "kernels/sm90/units.h"

namespace tk::moe {
namespace {

using sm90::kWarpThreads;

constexpr int kWarps = 4, kThreads = kWarps * kWarpThreads;
constexpr int kRowsInFlight = 4;

// Negative for a row that does not exist.
TK_DEVICE int row_of(const Choices& choices, int token, int choice) {
  const int row = choices.places[token * choices.per_token + choice];
  return row < choices.rows ? row : -1;
}

TK_DEVICE float weight_of(const Choices& choices, int token, int choice) {
  float weight = 1;
  if (!choices.weights) return weight;
  with_type(choices.weights.dtype, [&](auto tag) {
    weight =
        static_cast<float>(*choices.weights.at<typename decltype(tag)::Type>({}, token, choice));
  });
  return weight;
}

struct SumParams : WeightedSum {
  Divisor blocks_per_token;
};

// A thread takes one access of a token.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) weighted_sum(const __grid_constant__ SumParams p) {
  using Values = Packed<T, kWidth>;
  const int token = p.blocks_per_token.quotient(blockIdx.x);
  const int column = (p.blocks_per_token.remainder(blockIdx.x) * kThreads + threadIdx.x) * kWidth;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= p.columns) return;
  float sums[kWidth] = {};
  for (int first = 0; first < p.choices.per_token; first += kRowsInFlight) {
    Values loaded[kRowsInFlight] = {};
    float weights[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i >= p.choices.per_token) break;
      weights[i] = weight_of(p.choices, token, first + i);
      if (const int row = row_of(p.choices, token, first + i); row >= 0) {
        loaded[i] =
            load_last_time(reinterpret_cast<const Values*>(p.rows.at<T>({}, row, 0) + column));
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight * kWidth; ++i) {
      sums[i % kWidth] += weights[i / kWidth] * loaded[i / kWidth][i % kWidth];
    }
  }
  *reinterpret_cast<Values*>(p.out.at<T>({}, token, 0) + column) = Values::from(sums);
}

// Returns the product of `grad` and the hidden values of one access, whose index is `index`.
template <Pairing kPairing, class T, int kWidth, class Function>
TK_DEVICE float differentiate(const GateGradient& p, Function function, int64_t row, int index,
                              float weight) {
  using Values = Packed<T, kWidth>;
  constexpr int kParts = kPairing == Pairing::kNone ? 1 : 2;
  constexpr bool kAlternates = kPairing == Pairing::kInterleaved;
  const int accesses = p.hidden_columns / kWidth;
  const auto place = [&](int part) {
    return row * kParts * accesses + (kAlternates ? 2 * index + part : part * accesses + index);
  };
  const Values grad = load_last_time(static_cast<const Values*>(p.grad) + row * accesses + index);
  Values given[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    given[part] = load_last_time(static_cast<const Values*>(p.preactivation) + place(part));
  }
  float grads[2][kWidth], hidden[kWidth], product = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int of_gate = kAlternates ? 2 * i : i, of_up = kAlternates ? 2 * i + 1 : kWidth + i;
    const float gate = given[of_gate / kWidth][of_gate % kWidth], scaled = weight * grad[i];
    if constexpr (kPairing == Pairing::kNone) {
      hidden[i] = value_beside_backward(function, gate);
      grads[0][i] = function.backward(scaled, gate);
    } else {
      const float up = given[of_up / kWidth][of_up % kWidth], input = p.gate.input(gate);
      const float value = value_beside_backward(function, input), factor = p.gate.factor(up);
      hidden[i] = value * factor;
      grads[of_gate / kWidth][of_gate % kWidth] =
          gate > p.gate.limit ? 0 : function.backward(scaled * factor, input);
      grads[of_up / kWidth][of_up % kWidth] = fabsf(up) > p.gate.limit ? 0 : scaled * value;
    }
    product += grad[i] * hidden[i];
    hidden[i] *= weight;
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    static_cast<Values*>(p.grad_preactivation)[place(part)] = Values::from(grads[part]);
  }
  if (p.weighted_hidden != nullptr) {
    static_cast<Values*>(p.weighted_hidden)[row * accesses + index] = Values::from(hidden);
  }
  return product;
}

// A warp takes one choice.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) gate_gradient(const __grid_constant__ GateGradient p) {
  const int choice = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  const int token = choice / p.choices.per_token, rank = choice % p.choices.per_token;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= p.choices.tokens) return;
  const int row = row_of(p.choices, token, rank);
  const float weight = weight_of(p.choices, token, rank);
  const int end = row < 0 ? 0 : p.hidden_columns / kWidth;
  float product = 0;
  dispatch_activation_or_identity<T>(p.activation, [&](auto function) {
#pragma unroll 1
    for (int index = threadIdx.x % kWarpThreads; index < end; index += kWarpThreads) {
      if (p.gate.pairing == Pairing::kHalves) {
        product += differentiate<Pairing::kHalves, T, kWidth>(p, function, row, index, weight);
      } else if (p.gate.pairing == Pairing::kInterleaved) {
        product += differentiate<Pairing::kInterleaved, T, kWidth>(p, function, row, index, weight);
      } else {
        product += differentiate<Pairing::kNone, T, kWidth>(p, function, row, index, weight);
      }
    }
  });
  for (int lanes = 16; lanes > 0; lanes /= 2) product += __shfl_xor_sync(~0u, product, lanes);
  if (threadIdx.x % kWarpThreads == 0) p.grad_weights[choice] = product;
}

// Calls function(TypeTag of a half type, the width of an access as a constant).
template <class Function>
void with_half_access(DType dtype, bool has_vectors, Function&& function) {
  with_access(dtype, has_vectors ? kPerVector<__half> : 1, [&](auto tag, auto width) {
    if constexpr (sizeof(typename decltype(tag)::Type) == 2) function(tag, width);
  });
}

}  // namespace

void launch_weighted_sum(const Queue& queue, const WeightedSum& sum) {
  const bool has_vectors = has_whole_vectors(sum.rows, sum.columns) && has_aligned_rows(sum.out);
  with_half_access(sum.out.dtype, has_vectors, [&](auto tag, auto width) {
    const SumParams params{sum, Divisor(ceil_div(sum.columns, kThreads * width))};
    const Grid grid{int64_t{sum.choices.tokens} * params.blocks_per_token.value(), kThreads};
    launch<weighted_sum<typename decltype(tag)::Type, width>>(queue, grid, params);
  });
}

void launch_gate_gradient(const Queue& queue, const GateGradient& p) {
  const bool has_vectors = p.hidden_columns % kPerVector<__half> == 0 &&
                           is_vector_aligned(p.grad) && is_vector_aligned(p.preactivation) &&
                           is_vector_aligned(p.grad_preactivation) &&
                           is_vector_aligned(p.weighted_hidden);
  const Grid grid{ceil_div(p.choices.tokens * p.choices.per_token, kWarps), kThreads};
  with_half_access(p.dtype, has_vectors, [&](auto tag, auto width) {
    launch<gate_gradient<typename decltype(tag)::Type, width>>(queue, grid, p);
  });
}

}  // namespace tk::moe
