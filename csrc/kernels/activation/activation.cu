#include "kernels/activation/activation.h"
#include "kernels/activation/functions.cuh"
#include "kernels/common/launch.cuh"

namespace tk {
namespace {

constexpr int kThreads = 256;

// A thread issues all its loads before it computes: 32 bytes per input when they are vectors.
template <int kWidth>
constexpr int kAccessesPerThread = kWidth == 1 ? 4 : 2;

struct Params {
  ActivationProblem problem;  // its innermost extent counts accesses, not elements
  int64_t accesses;
  int leftover;  // elements of a one-dimensional problem that follow its last whole vector
};

struct Offsets {
  int64_t out, x, factor;
};

template <int kWidth>
TK_DEVICE Offsets locate(const ActivationProblem& problem, uint64_t access) {
  Offsets offsets{0, 0, 0};
  int width = kWidth;
  const auto advance = [&](int dim, int64_t index) {
    offsets.out += index * width * problem.out.strides[dim];
    offsets.x += index * width * problem.x.strides[dim];
    offsets.factor += index * width * problem.factor.strides[dim];
    width = 1;
  };
#pragma unroll 1
  for (int dim = 0; dim < problem.rank - 1; ++dim) {
    const uint64_t outer = access / static_cast<uint64_t>(problem.shape[dim]);
    advance(dim, access - outer * problem.shape[dim]);
    access = outer;
  }
  advance(problem.rank - 1, access);
  return offsets;
}

template <class Access, class T>
TK_DEVICE Access& at(const ActivationProblem::Operand& operand, int64_t offset) {
  return *reinterpret_cast<Access*>(static_cast<T*>(operand.data) + offset);
}

// Processes the accesses first, first + kThreads, ... that lie below `end`.
template <class T, Elementwise kFormula, int kWidth, int kCount>
TK_DEVICE void process(const ActivationProblem& problem, int64_t first, int64_t end) {
  using Values = Vector<T, kWidth>;
  // Held as words until all loads are issued: splitting them into halves would wait for each.
  using Loaded = std::conditional_t<kWidth == 1, T, uint4>;
  Loaded x_bits[kCount], factor_bits[kCount] = {};
  int64_t out_offset[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Offsets offsets = locate<kWidth>(problem, min(first + i * kThreads, end - 1));
    out_offset[i] = offsets.out;
    x_bits[i] = at<Loaded, T>(problem.x, offsets.x);
    if constexpr (kFormula != Elementwise::kValue)
      factor_bits[i] = at<Loaded, T>(problem.factor, offsets.factor);
  }
  dispatch_activation_or_identity<T>(problem.activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Values x, factor;
      memcpy(&x, &x_bits[i], sizeof(x));
      memcpy(&factor, &factor_bits[i], sizeof(factor));
      Compute<T> out[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const auto input = static_cast<Compute<T>>(x.values[j]);
        const auto scale = static_cast<Compute<T>>(factor.values[j]);
        out[j] = kFormula == Elementwise::kBackward ? function.backward(scale, input)
                 : kFormula == Elementwise::kGate   ? scale * function.value(input)
                                                    : function.value(input);
      }
      if (first + i * kThreads < end) at<Values, T>(problem.out, out_offset[i]) = round_to<T>(out);
    }
  });
}

template <class T, Elementwise kFormula, int kWidth>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const __grid_constant__ Params params) {
  constexpr int kCount = kAccessesPerThread<kWidth>;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t first = int64_t{blockIdx.x} * (kThreads * kCount) + threadIdx.x;
  process<T, kFormula, kWidth, kCount>(params.problem, first, params.accesses);
  if (kWidth > 1 && first < params.leftover) {
    const int64_t whole = params.accesses * kWidth;
    process<T, kFormula, 1, 1>(params.problem, whole + first, whole + params.leftover);
  }
}

bool is_vectorisable(const ActivationProblem& problem, int width) {
  if (problem.shape[0] < width || (problem.rank > 1 && problem.shape[0] % width != 0)) return false;
  for (const auto* operand : {&problem.out, &problem.x, &problem.factor}) {
    if (operand->data == nullptr) continue;
    if (operand->strides[0] != 1 || !is_vector_aligned(operand->data)) return false;
    for (int dim = 1; dim < problem.rank; ++dim) {
      if (operand->strides[dim] % width != 0) return false;
    }
  }
  return true;
}

template <class T, int kWidth>
void launch_with_width(const Queue& queue, const ActivationProblem& problem) {
  Params params{problem, 1, static_cast<int>(problem.shape[0] % kWidth)};
  params.problem.shape[0] /= kWidth;
  for (int dim = 0; dim < problem.rank; ++dim) params.accesses *= params.problem.shape[dim];
  const Grid grid{ceil_div(params.accesses, kThreads * kAccessesPerThread<kWidth>), kThreads};
  switch (problem.formula) {
    case Elementwise::kValue:
      return launch<activation_kernel<T, Elementwise::kValue, kWidth>>(queue, grid, params);
    case Elementwise::kBackward:
      return launch<activation_kernel<T, Elementwise::kBackward, kWidth>>(queue, grid, params);
    case Elementwise::kGate:
      return launch<activation_kernel<T, Elementwise::kGate, kWidth>>(queue, grid, params);
  }
}

}  // namespace

const char* launch_activation(const Queue& queue, const ActivationProblem& problem) {
  const bool vectorised = is_vectorisable(problem, kVectorBytes / size_of(problem.dtype));
  dispatch_dtype(problem.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (vectorised) {
      launch_with_width<T, kVectorBytes / sizeof(T)>(queue, problem);
    } else {
      launch_with_width<T, 1>(queue, problem);
    }
  });
  return vectorised ? "activation vectorised" : "activation scalar";
}

}  // namespace tk
