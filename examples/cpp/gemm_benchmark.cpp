// Checks the GEMMs and GELU against the CPU, then times our GEMM and cuBLAS's at 4096 cubed.
// docs/cpp.md has the command that builds it.
#include <torch_kernels/cpp_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

namespace tk = torch_kernels;

namespace {

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
auto to_device(const std::vector<T>& values) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, values.size() * sizeof(T)));
  std::unique_ptr<T, cudaError_t (*)(void*)> copy(static_cast<T*>(memory), cudaFree);
  check_cuda(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return copy;
}

std::vector<half> random_matrix(int rows, int columns) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal;
  std::vector<half> matrix(rows * columns);
  for (half& value : matrix) value = __float2half(normal(generator));
  return matrix;
}

std::vector<half> gemm_on_cpu(const std::vector<half>& a, const std::vector<half>& b,
                              std::vector<half> c, const tk::GemmConfig& config) {
  for (int row = 0; row < config.M; ++row) {
    for (int column = 0; column < config.N; ++column) {
      double sum = 0;
      for (int k = 0; k < config.K; ++k) {
        sum += __half2float(a[row * config.K + k]) * __half2float(b[k * config.N + column]);
      }
      half& out = c[row * config.N + column];
      out = __double2half(config.alpha * sum + config.beta * __half2float(out));
    }
  }
  return c;
}

void check_gemm(const char* name, decltype(tk::gemm_wgmma)* gemm) {
  tk::GemmConfig config{201, 137, 75};  // any sizes will do
  config.alpha = 0.5f;
  config.beta = 2.0f;
  const auto a = random_matrix(config.M, config.K), b = random_matrix(config.K, config.N);
  const auto c = random_matrix(config.M, config.N);
  const auto device_a = to_device(a), device_b = to_device(b), device_c = to_device(c);

  tk::throw_if_failed(gemm(device_a.get(), device_b.get(), device_c.get(), config, nullptr));

  const auto expected = gemm_on_cpu(a, b, c, config);
  if (!tk::verify_gemm(device_c.get(), expected.data(), config.M, config.N)) {
    throw std::runtime_error(tk::last_error());
  }
  std::printf("%s is right\n", name);
}

void check_gelu() {
  std::vector<float> x(1001), y(x.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = 0.01f * i - 5;
  const auto values = to_device(x);

  tk::throw_if_failed(tk::LaunchGeluKernel(values.get(), values.get(), x.size()));

  check_cuda(cudaMemcpy(y.data(), values.get(), y.size() * sizeof(float), cudaMemcpyDeviceToHost));
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = x[i] * std::erfc(-x[i] / std::sqrt(2.0)) / 2;
    if (!(std::fabs(y[i] - exact) <= 1e-5)) throw std::runtime_error("LaunchGeluKernel is wrong");
  }
  std::printf("LaunchGeluKernel is right\n");
}

void print(const char* name, const tk::BenchmarkResult& result) {
  std::printf("%-20s %7.3f ms %7.1f TFLOPS %7.1f GB/s %5.1f%% of peak\n", name, result.latency_ms,
              result.tflops, result.bandwidth_gbps, result.efficiency);
}

void run() {
  const int sm_version = tk::get_sm_version();
  if (sm_version == 0) throw std::runtime_error(tk::last_error());
  const bool is_hopper = tk::is_hopper_gpu();
  std::printf("sm_%d%s\n", sm_version, is_hopper ? "" : ": skipping gemm_wgmma, which needs sm_90");

  if (is_hopper) check_gemm("gemm_wgmma", tk::gemm_wgmma);
  check_gemm("gemm_cublas", tk::gemm_cublas);
  check_gelu();

  tk::GemmConfig config;
  std::printf("\n%d x %d x %d in 1 ms would be %.1f TFLOPS and %.1f GB/s\n", config.M, config.N,
              config.K, tk::calculate_tflops(config, 1), tk::calculate_bandwidth(config, 1));
  print("cuBLAS", tk::benchmark_cublas(config));
  if (!is_hopper) return;
  print("wgmma", tk::benchmark_gemm(config));
  config.block_M = config.block_N = 128;
  config.block_K = 64;
  print("wgmma, 128x128x64", tk::benchmark_gemm(config));
}

}  // namespace

int main() {
  try {
    run();
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torch_kernels: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
