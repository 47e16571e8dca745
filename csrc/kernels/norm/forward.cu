// The one-pass forward: a row stays in registers between its one read and its one write.
#include "kernels/common/launch.cuh"
#include "kernels/norm/access.cuh"
#include "kernels/norm/launchers.h"
#include "kernels/norm/row.cuh"

namespace tk::norm {
namespace {

// A parameter. Under modulation, each run of rows has its own.
struct Runs {
  Runs(const Matrix& matrix)
      : data(matrix.data),
        pitch(matrix.axes[matrix.row_rank].stride * size_of(matrix.dtype)),
        rows(matrix.row_rank == 2 ? matrix.axes[1].size : 1) {}

  template <bool kModulates, class Values>
  TK_DEVICE const Values* of(int64_t row) const {
    return reinterpret_cast<const Values*>(kModulates ? data + rows.quotient(row) * pitch : data);
  }

  const char* data;
  int64_t pitch;
  Divisor rows;
};

struct Params : RowParams {
  Rows x, residual, out, sum;
  Runs weight, bias, gate;
};

// A term of a float32 sum may have a half type, and then fills half a vector.
template <class T>
TK_DEVICE Packed<T> load_term(const char* row, DType dtype, int vector) {
  if (sizeof(T) == 2 || !is_half(dtype)) return reinterpret_cast<const Packed<T>*>(row)[vector];
  const uint2 words = reinterpret_cast<const uint2*>(row)[vector];
  return {{words.x, words.y}};
}

template <class T>
TK_DEVICE void unpack_term(const Packed<T>& term, DType dtype, float (&values)[kPerVector<T>]) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == DType::kBFloat16) {
      return Packed<__nv_bfloat16, 4>{{term.words[0], term.words[1]}}.unpack(values);
    }
    if (dtype == DType::kFloat16) {
      return Packed<__half, 4>{{term.words[0], term.words[1]}}.unpack(values);
    }
  }
  term.unpack(values);
}

template <bool kModulates, class T>
TK_DEVICE void load_and_add(const Params& params, int64_t row, Share share,
                            Packed<T> (&held)[kMaxVectors]) {
  Packed<T> residual[kMaxVectors];
  share.for_each([&](int i, int vector) {
    held[i] = load_term<T>(params.x[row], params.x.dtype, vector);
    residual[i] = load_term<T>(params.residual[row], params.residual.dtype, vector);
  });
  share.for_each([&](int i, int vector) {
    float sum[kPerVector<T>], term[kPerVector<T>];
    unpack_term(held[i], params.x.dtype, sum);
    unpack_term(residual[i], params.residual.dtype, term);
    if (kModulates && params.gate.data) {
      const Packed<T> gate = params.gate.of<true, Packed<T>>(row)[vector];
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j) sum[j] *= gate[j];
    }
#pragma unroll
    for (int j = 0; j < kPerVector<T>; ++j) sum[j] += term[j];
    reinterpret_cast<Packed<T>*>(params.sum[row])[vector] = held[i] = Packed<T>::from(sum);
  });
}

// Makes the compiler unpack a row again instead of keeping its floats, in twice the registers.
template <class T>
TK_DEVICE void forget_unpacked(Packed<T> (&held)[kMaxVectors]) {
#pragma unroll
  for (Packed<T>& packed : held) {
#pragma unroll
    for (uint32_t& word : packed.words) asm volatile("" : "+r"(word));
  }
}

template <class Parameter, bool kModulates, class T, bool kCentered>
TK_DEVICE void write_row(const Params& params, int64_t row, Share share,
                         const Packed<T> (&held)[kMaxVectors], Statistics<kCentered> statistics) {
  using Parameters = Packed<Parameter, kPerVector<T>>;
  constexpr bool kTakesBias = kCentered || kModulates;
  const auto* weights = params.weight.of<kModulates, Parameters>(row);
  const auto* biases = params.bias.of<kModulates, Parameters>(row);
  const float offset = weights ? params.norm.weight_offset : 1;
  auto* out = reinterpret_cast<Packed<T>*>(params.out[row]);
  share.for_each([&](int i, int vector) {
    Parameters weight{}, bias{};
    if (weights) weight = weights[vector];
    if (kTakesBias && biases) bias = biases[vector];
    float values[kPerVector<T>];
#pragma unroll
    for (int j = 0; j < kPerVector<T>; ++j) {
      values[j] = statistics.normalize(held[i][j]) * (weight[j] + offset);
      if constexpr (kTakesBias) values[j] += bias[j];
    }
    out[vector] = Packed<T>::from(values);
  });
}

// With few rows, the parameters' trip from DRAM would follow the row's. A prefetch reads nothing,
// so it need not wait for the previous kernel.
TK_DEVICE void prefetch(const char* parameter, int bytes) {
  if (parameter == nullptr) return;
#pragma unroll 1
  for (int at = threadIdx.x * kCacheLineBytes; at < bytes; at += blockDim.x * kCacheLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(parameter + at));
  }
}

// The fewer registers, the more rows are on their way from DRAM. Most instances fit in 40.
template <class T, class Parameter, bool kCentered, bool kAdds, bool kModulates>
__global__ void __launch_bounds__(kMaxThreads,
                                  kAdds || kModulates || sizeof(Parameter) > sizeof(T) ? 2 : 3)
    norm_forward_kernel(const __grid_constant__ Params params) {
  __shared__ float4 exchange[kExchangeBytes / sizeof(float4)];
  RowGroup<> group(params, exchange);
  const int width = params.norm.width;
  // Last rows first: the previous kernel left those in L2, and the next starts with the first.
  const int64_t row = int64_t{gridDim.x - 1 - blockIdx.x} * params.rows_per_block + group.slot;
  const Share share{group.lane, group.size, row < params.norm.rows ? width / kPerVector<T> : 0};
  let_next_kernel_start();
  if (blockIdx.x == 0) {
    prefetch(params.weight.data, width * sizeof(Parameter));
    prefetch(params.bias.data, width * sizeof(Parameter));
  }
  wait_for_previous_kernel();

  Packed<T> held[kMaxVectors] = {};
  if constexpr (kAdds) {
    load_and_add<kModulates>(params, row, share, held);
  } else {
    const auto* x = reinterpret_cast<const Packed<T>*>(params.x[row]);
    share.for_each([&](int i, int vector) { held[i] = x[vector]; });
  }

  Statistics<kCentered> statistics;
  if constexpr (kCentered) {
    float total[1] = {};
    share.for_each([&](int i, int) {
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j) total[0] += held[i][j];
    });
    group.sum(total);
    statistics.start(params, total[0]);
    forget_unpacked(held);
  }
  float sums[kCentered ? 2 : 1] = {};  // of squares, and of deviations
  share.for_each([&](int i, int) {
#pragma unroll
    for (int j = 0; j < kPerVector<T>; ++j) {
      const float deviation = statistics.deviation(held[i][j]);
      sums[0] += deviation * deviation;
      if constexpr (kCentered) sums[1] += deviation;
    }
  });
  group.sum(sums);
  statistics.template finish<T>(params, sums[kCentered], sums[0]);
  forget_unpacked(held);
  write_row<Parameter, kModulates>(params, row, share, held, statistics);
}

template <class T, class Parameter, bool kModulates = false>
void launch_for(const Queue& queue, const Grid& grid, const Params& params) {
  with_index<4>(2 * params.norm.centered + (params.residual.data != nullptr), [&](auto kind) {
    launch<norm_forward_kernel<T, Parameter, kind / 2 == 1, kind % 2 == 1, kModulates>>(queue, grid,
                                                                                        params);
  });
}

}  // namespace

void launch_one_pass(const Queue& queue, const Forward& problem, const Plan& plan) {
  const Matrix& parameter = problem.weight.data ? problem.weight : problem.bias;
  const bool has_floats = parameter.data != nullptr && parameter.dtype == DType::kFloat32;
  const Params params{{problem.norm, plan}, problem.x,      problem.residual, problem.out,
                      problem.sum,          problem.weight, problem.bias,     problem.gate};
  const Grid grid{plan.blocks, plan.threads()};
  with_type(problem.out.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (problem.modulates) return launch_for<T, T, true>(queue, grid, params);
    (has_floats ? launch_for<T, float> : launch_for<T, T>)(queue, grid, params);
  });
}

}  // namespace tk::norm
