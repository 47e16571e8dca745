// The C++ API on a GPU. A case whose name starts with `wgmma` needs Hopper.
#include <torch_kernels/cpp_api.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "cases.h"

using namespace torch_kernels;

namespace {

using Launcher = decltype(gemm_wgmma)*;

// Device memory between two guards of NaNs.
template <class T>
class Guarded {
 public:
  // The values start `offset` elements past an aligned address.
  explicit Guarded(const std::vector<T>& values, size_t offset = 0)
      : start_(kGuard + offset), count_(values.size()) {
    EXPECT_OK(cudaMalloc(&memory_, total_bytes()));
    EXPECT_OK(cudaMemset(memory_, kSentinel, total_bytes()));
    if (count_ > 0) {
      EXPECT_OK(cudaMemcpy(data(), values.data(), count_ * sizeof(T), cudaMemcpyHostToDevice));
    }
    EXPECT_OK(cudaDeviceSynchronize());
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { cudaFree(memory_); }

  T* data() const { return count_ > 0 ? static_cast<T*>(memory_) + start_ : nullptr; }

  // Fails if a guard was written.
  std::vector<T> read() const {
    std::vector<T> all(start_ + count_ + kGuard);
    EXPECT_OK(cudaDeviceSynchronize());
    EXPECT_OK(cudaMemcpy(all.data(), memory_, total_bytes(), cudaMemcpyDeviceToHost));
    const std::vector<unsigned char> guard(start_ * sizeof(T), kSentinel);
    EXPECT(std::memcmp(all.data(), guard.data(), guard.size()) == 0);
    EXPECT(std::memcmp(&all[start_ + count_], guard.data(), kGuard * sizeof(T)) == 0);
    return std::vector<T>(&all[start_], &all[start_ + count_]);
  }

 private:
  static constexpr size_t kGuard = 4096;
  static constexpr unsigned char kSentinel = 0xff;

  size_t total_bytes() const { return (start_ + count_ + kGuard) * sizeof(T); }

  size_t start_, count_;
  void* memory_ = nullptr;
};

// With these, every sum is exact in any order, so results can be compared with no tolerance.
std::vector<float> small_integers(int count) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<int>(generator() % 5) - 2;
  return values;
}

std::vector<half> to_half(const std::vector<float>& values) {
  std::vector<half> halves;
  for (const float value : values) halves.push_back(__float2half(value));
  return halves;
}

class Product {
 public:
  // With a beta of 0, C starts as NaNs, which must not be read.
  explicit Product(const GemmConfig& config, size_t offset = 0)
      : config_(config),
        a_(small_integers(config.M * config.K)),
        b_(small_integers(config.K * config.N)),
        c_(config.beta == 0 ? std::vector<float>(config.M * config.N, NAN)
                            : small_integers(config.M * config.N)),
        device_a_(to_half(a_), offset),
        device_b_(to_half(b_), offset),
        device_c_(to_half(c_), offset) {
    context = name_of({config.M, config.N, config.K}) + " in blocks of " +
              name_of({config.block_M, config.block_N, config.block_K}) + ", beta " +
              std::to_string(config.beta) + ", offset " + std::to_string(offset);
  }

  cudaError_t launch(Launcher gemm, cudaStream_t stream = nullptr) const {
    return gemm(device_a_.data(), device_b_.data(), device_c_.data(), config_, stream);
  }

  // After `runs` launches in all.
  bool is_right(int runs = 1) const {
    const int m = config_.M, n = config_.N, k = config_.K;
    std::vector<float> sums(c_.size()), expected = c_;
    for (int row = 0; row < m; ++row) {
      for (int depth = 0; depth < k; ++depth) {
        for (int column = 0; column < n; ++column) {
          sums[row * n + column] += a_[row * k + depth] * b_[depth * n + column];
        }
      }
    }
    for (int run = 0; run < runs; ++run) {
      for (size_t i = 0; i < sums.size(); ++i) {
        expected[i] =
            config_.alpha * sums[i] + (config_.beta == 0 ? 0 : config_.beta * expected[i]);
      }
    }
    return verify_gemm(device_c_.read().data(), to_half(expected).data(), m, n, /*rtol=*/0);
  }

 private:
  GemmConfig config_;
  std::vector<float> a_, b_, c_;
  Guarded<half> device_a_, device_b_, device_c_;
};

// It does not wait for the null stream, so work that strays there shows.
cudaStream_t side_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void check_shapes(Launcher gemm, const char* kernel) {
  const GemmConfig shapes[] = {{256, 384, 128}, {201, 137, 75}, {1, 1, 1},   {1, 520, 264},
                               {1, 333, 77},    {333, 1, 77},   {65, 67, 1}, {136, 72, 4104},
                               {33, 47, 0},     {1, 8, 0},      {0, 47, 5},  {33, 0, 5}};
  for (GemmConfig config : shapes) {
    for (const float beta : {0.0f, -2.0f}) {
      for (const size_t offset : {0, 1}) {
        config.alpha = beta == 0 ? 1 : 0.5f;
        config.beta = beta;
        const Product product(config, offset);
        EXPECT_OK(product.launch(gemm));
        EXPECT(contains(tk_last_kernel(), config.M * config.N > 0 ? kernel : "none"));
        EXPECT(product.is_right());
      }
    }
  }
}

// Odd sizes, so that the calls need scratch memory.
constexpr GemmConfig kAccumulation{201, 137, 75, 0, 0, 0, 1, 1};

void check_side_stream(Launcher gemm) {
  const Product product(kAccumulation);
  const cudaStream_t stream = side_stream();
  for (int run = 0; run < 4; ++run) EXPECT_OK(product.launch(gemm, stream));
  EXPECT(product.is_right(4));
}

// These are the first calls of the process, so the capture sees all the set-up work too.
void check_graph(Launcher gemm) {
  const Product product(kAccumulation);
  const cudaStream_t stream = side_stream();
  EXPECT_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  EXPECT_OK(product.launch(gemm, stream));
  EXPECT_OK(product.launch(gemm, stream));
  cudaGraph_t graph = nullptr;
  EXPECT_OK(cudaStreamEndCapture(stream, &graph));
  EXPECT(product.is_right(0));

  cudaGraphExec_t executable = nullptr;
  EXPECT_OK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int replay = 1; replay <= 2; ++replay) {
    EXPECT_OK(cudaGraphLaunch(executable, stream));
    EXPECT(product.is_right(2 * replay));
  }
}

void check_benchmark(decltype(benchmark_gemm)* benchmark, const char* kernel) {
  const GemmConfig config{2048, 2048, 2048};
  const BenchmarkResult result = benchmark(config, 3, 10);
  context = std::to_string(result.tflops) + " of " + std::to_string(peak_tflops()) + " TFLOPS";
  EXPECT(contains(tk_last_kernel(), kernel));
  EXPECT(result.tflops == calculate_tflops(config, result.latency_ms));
  EXPECT(result.bandwidth_gbps == calculate_bandwidth(config, result.latency_ms));
  EXPECT(result.efficiency > 1 && result.efficiency < 100);
  EXPECT(throws(cudaErrorMemoryAllocation, "allocate a matrix",
                [&] { benchmark({1 << 24, 8, 1 << 24}, 0, 1); }));
}

void wgmma_shapes() { check_shapes(gemm_wgmma, "gemm_sm90"); }
void wgmma_side_stream() { check_side_stream(gemm_wgmma); }
void wgmma_graph() { check_graph(gemm_wgmma); }
void wgmma_benchmark() { check_benchmark(benchmark_gemm, "gemm_sm90"); }

void cublas_shapes() { check_shapes(gemm_cublas, "cublaslt"); }
void cublas_side_stream() { check_side_stream(gemm_cublas); }
void cublas_graph() { check_graph(gemm_cublas); }
void cublas_benchmark() { check_benchmark(benchmark_cublas, "cublaslt"); }

// Returns the name of the kernel.
std::string run_in_blocks(const GemmConfig& shape, const TkBlockSize& block) {
  const Product product({shape.M, shape.N, shape.K, block.m, block.n, block.k, 0.5f, -2});
  EXPECT_OK(product.launch(gemm_wgmma));
  const std::string kernel = tk_last_kernel();
  context += ": " + kernel;
  EXPECT(product.is_right());
  return kernel;
}

void wgmma_every_block_size() {
  // The planner's own choice is never a skinny tile for the last two.
  const GemmConfig shapes[] = {
      {296, 456, 200}, {1, 333, 77}, {40, 72, 2056}, {1101, 131, 75}, {33, 47, 0}};
  for (const GemmConfig& shape : shapes) {
    for (const TkBlockSize& block : gemm_block_sizes()) {
      const std::string tile = '_' + std::to_string(block.m) + 'x' + std::to_string(block.n) + '_';
      EXPECT(contains(run_in_blocks(shape, block), tile));
    }
  }
}

void wgmma_block_size_holds_for_one_call() {
  const GemmConfig shape{8, 512, 512};
  const std::string chosen = run_in_blocks(shape, {});
  EXPECT(!contains(chosen, "_192x") && !contains(chosen, "x256_"));
  EXPECT(contains(run_in_blocks(shape, {192, 0, 0}), "_192x"));
  EXPECT(contains(run_in_blocks(shape, {0, 256, 0}), "x256_"));
  EXPECT(run_in_blocks(shape, {0, 0, 64}) == chosen);
  EXPECT_OK(Product(shape).launch(gemm_cublas));
  EXPECT(run_in_blocks(shape, {}) == chosen);
}

void rejected_calls_write_nothing() {
  const Product product({64, 64, 64, 128, 128, 32, 1, 1});
  for (const Launcher gemm : {gemm_wgmma, gemm_cublas}) {
    EXPECT(fails(product.launch(gemm), cudaErrorInvalidValue, "128x128x64"));
  }
  EXPECT(product.is_right(0));
}

void other_gpus_get_only_cublas() {
  EXPECT(setenv("TORCH_KERNELS_ARCH", "sm_80", /*overwrite=*/1) == 0);
  const Product product(kAccumulation);
  EXPECT(fails(product.launch(gemm_wgmma), cudaErrorNotSupported, "need a Hopper GPU"));
  EXPECT(product.is_right(0));
  EXPECT(throws(cudaErrorNotSupported, "need a Hopper GPU", [] { benchmark_gemm({}); }));
  EXPECT_OK(product.launch(gemm_cublas));
  EXPECT(product.is_right());
}

void scratch_memory_outlasts_a_synchronisation() {
  const Product product(kAccumulation);
  EXPECT_OK(product.launch(gemm_cublas));
  EXPECT(product.is_right());
  cudaMemPool_t pool = nullptr;
  EXPECT_OK(detail::ScratchPools::instance().find(/*device=*/0, &pool));
  const auto reserved_bytes = [&] {
    uint64_t bytes = 0;
    EXPECT_OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &bytes));
    return bytes;
  };
  EXPECT(reserved_bytes() > 0);
  EXPECT_OK(release_scratch_memory());
  EXPECT(reserved_bytes() == 0);
  EXPECT_OK(product.launch(gemm_cublas));
  EXPECT(product.is_right(2));
}

void gelu() {
  const cudaStream_t stream = side_stream();
  for (const int count : {0, 1, 100003}) {
    for (const size_t offset : {0, 1}) {
      context = std::to_string(count) + " values at offset " + std::to_string(offset);
      std::vector<float> x(count);
      for (int i = 0; i < count; ++i) x[i] = 12.0f * (i + 1) / count - 6;
      const Guarded<float> input(x, offset), output(std::vector<float>(count, NAN));
      EXPECT_OK(LaunchGeluKernel(input.data(), output.data(), count, stream));
      EXPECT_OK(LaunchGeluKernel(input.data(), input.data(), count, stream));
      for (const std::vector<float>& y : {output.read(), input.read()}) {
        for (int i = 0; i < count; ++i) {
          EXPECT(std::fabs(y[i] - x[i] * std::erfc(-x[i] / std::sqrt(2.0)) / 2) < 1e-5);
        }
      }
    }
  }
}

void verify_reads_device_memory() {
  const std::vector<half> right = to_half(small_integers(35));
  std::vector<half> wrong = right;
  wrong[33] = __float2half(3);
  const Guarded<half> device_right(right), device_wrong(wrong);
  EXPECT(verify_gemm(device_right.data(), right.data(), 5, 7));
  EXPECT(verify_gemm(right.data(), device_right.data(), 5, 7));
  EXPECT(!verify_gemm(device_wrong.data(), device_right.data(), 5, 7));
  EXPECT(contains(last_error(), "C[4][5] is 3"));
  EXPECT_OK(cudaGetLastError());
}

void describes_the_gpu() {
  cudaDeviceProp properties{};
  EXPECT_OK(cudaGetDeviceProperties(&properties, 0));
  EXPECT(get_sm_version() == 10 * properties.major + properties.minor);
  EXPECT(is_hopper_gpu() == (properties.major == 9));
}

}  // namespace

int main(int argc, char** argv) {
  return run_case(
      argc, argv,
      {CASE(wgmma_shapes), CASE(wgmma_side_stream), CASE(wgmma_graph), CASE(wgmma_benchmark),
       CASE(wgmma_every_block_size), CASE(wgmma_block_size_holds_for_one_call), CASE(cublas_shapes),
       CASE(cublas_side_stream), CASE(cublas_graph), CASE(cublas_benchmark),
       CASE(rejected_calls_write_nothing), CASE(other_gpus_get_only_cublas),
       CASE(scratch_memory_outlasts_a_synchronisation), CASE(gelu),
       CASE(verify_reads_device_memory), CASE(describes_the_gpu)});
}
