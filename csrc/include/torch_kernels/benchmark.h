// Times the GEMM launchers. Everything here throws an Error when it fails.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <torch_kernels/error.h>
#include <torch_kernels/launch.h>

#include <algorithm>
#include <cstddef>
#include <limits>
#include <memory>
#include <random>
#include <type_traits>
#include <vector>

namespace torch_kernels {

struct BenchmarkResult {
  double latency_ms;  // the mean of one call
  double tflops;
  double bandwidth_gbps;
  double efficiency;  // in percent of peak_tflops()
};

namespace detail {

inline void require_measurable(const GemmConfig& config, double latency_ms) {
  require(config.M >= 0 && config.N >= 0 && config.K >= 0, "M, N and K cannot be negative");
  require(latency_ms > 0, "latency_ms needs to be positive");
}

// Of one SM's tensor cores on dense fp16 operands.
inline double flops_per_cycle(int sm_version) {
  switch (sm_version) {
    case 86:
    case 89:
    case 120:
    case 121:
      return 1024;
    case 80:
    case 87:
      return 2048;
    case 90:
      return 4096;
    case 100:
    case 103:
      return 8192;
    default:
      return std::numeric_limits<double>::quiet_NaN();
  }
}

}  // namespace detail

// Counts 2 * M * N * K operations.
inline double calculate_tflops(const GemmConfig& config, double latency_ms) {
  detail::require_measurable(config, latency_ms);
  return 2.0 * config.M * config.N * config.K / (latency_ms * 1e9);
}

// In GB/s, of the least traffic that the product needs: A and B read once, and C written once and,
// unless beta is 0, read once.
inline double calculate_bandwidth(const GemmConfig& config, double latency_ms) {
  detail::require_measurable(config, latency_ms);
  const double m = config.M, n = config.N, k = config.K;
  const double passes_over_c = config.beta == 0 ? 1 : 2;
  return (m * k + k * n + passes_over_c * m * n) * sizeof(__half) / (latency_ms * 1e6);
}

// The current device's dense fp16 tensor-core rate at its highest clock; NaN for an architecture
// that this header does not know.
inline double peak_tflops() {
  const int sm_version = get_sm_version();
  if (sm_version == 0) throw Error(cudaErrorNoDevice, last_error());
  int device = 0, sm_count = 0, clock_khz = 0;
  detail::check(cudaGetDevice(&device), "find the current device");
  detail::check(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device),
                "count the SMs");
  detail::check(cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, device), "read the clock");
  return detail::flops_per_cycle(sm_version) * sm_count * clock_khz / 1e9;
}

namespace detail {

template <class Handle, class Destroyed = Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Destroyed)>;

inline Owned<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

inline Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDefault), "create an event");
  return {event, cudaEventDestroy};
}

// Zeros would draw less power than real data, and so run at a higher clock.
inline std::vector<__half> normal_values(size_t count, std::mt19937& generator) {
  std::normal_distribution<float> normal;
  std::vector<__half> values(count);
  for (__half& value : values) {
    do {
      value = __float2half(normal(generator));
    } while (__half2float(value) == 0);
  }
  return values;
}

inline Owned<__half*, void*> random_matrix(int rows, int columns, std::mt19937& generator,
                                           cudaStream_t stream) {
  const size_t count = static_cast<size_t>(rows) * static_cast<size_t>(columns);
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(__half)), "allocate a matrix");
  Owned<__half*, void*> matrix(static_cast<__half*>(memory), cudaFree);

  // Drawing every element would take longer than the benchmark. A prime period keeps rows distinct.
  constexpr size_t kPeriod = 262147;
  const std::vector<__half> values = normal_values(std::min(count, kPeriod), generator);
  for (size_t done = 0; done < count; done += kPeriod) {
    const size_t bytes = std::min(count - done, kPeriod) * sizeof(__half);
    check(
        cudaMemcpyAsync(matrix.get() + done, values.data(), bytes, cudaMemcpyHostToDevice, stream),
        "fill a matrix");
  }
  check(cudaStreamSynchronize(stream), "fill a matrix");
  return matrix;
}

inline BenchmarkResult benchmark(TkGemmBackend backend, const GemmConfig& config, int warmup_iters,
                                 int bench_iters) {
  require(config.M > 0 && config.N > 0 && config.K > 0, "a benchmark needs positive M, N and K");
  require(warmup_iters >= 0, "warmup_iters cannot be negative");
  require(bench_iters > 0, "bench_iters needs to be positive");
  // An empty product checks the block size and the GPU before anything is allocated.
  GemmConfig empty = config;
  empty.M = empty.N = empty.K = 0;
  throw_if_failed(gemm(backend, nullptr, nullptr, nullptr, empty, nullptr));

  const auto stream = make_stream();
  const auto start = make_event(), stop = make_event();
  std::mt19937 generator;
  const auto a = random_matrix(config.M, config.K, generator, stream.get());
  const auto b = random_matrix(config.K, config.N, generator, stream.get());
  const auto c = random_matrix(config.M, config.N, generator, stream.get());
  const auto repeat = [&](int calls) {
    for (int i = 0; i < calls; ++i) {
      throw_if_failed(gemm(backend, a.get(), b.get(), c.get(), config, stream.get()));
    }
  };

  repeat(warmup_iters);
  check(cudaEventRecord(start.get(), stream.get()), "start the timer");
  repeat(bench_iters);
  check(cudaEventRecord(stop.get(), stream.get()), "stop the timer");
  check(cudaEventSynchronize(stop.get()), "run the products");
  float total_ms = 0;
  check(cudaEventElapsedTime(&total_ms, start.get(), stop.get()), "read the timer");

  const double latency_ms = static_cast<double>(total_ms) / bench_iters;
  const double tflops = calculate_tflops(config, latency_ms);
  return {latency_ms, tflops, calculate_bandwidth(config, latency_ms),
          100 * tflops / peak_tflops()};
}

}  // namespace detail

// Times back-to-back calls of gemm_wgmma, on normally distributed matrices of its own.
inline BenchmarkResult benchmark_gemm(const GemmConfig& config, int warmup_iters = 10,
                                      int bench_iters = 100) {
  return detail::benchmark(TK_GEMM_WGMMA, config, warmup_iters, bench_iters);
}

// The same for gemm_cublas, on the same values.
inline BenchmarkResult benchmark_cublas(const GemmConfig& config, int warmup_iters = 10,
                                        int bench_iters = 100) {
  return detail::benchmark(TK_GEMM_CUBLASLT, config, warmup_iters, bench_iters);
}

}  // namespace torch_kernels
