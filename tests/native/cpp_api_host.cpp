// The C++ API with no GPU in sight.
#include <torch_kernels/cpp_api.h>

#include <climits>
#include <cmath>
#include <thread>
#include <vector>

#include "cases.h"

using namespace torch_kernels;

namespace {

constexpr decltype(gemm_wgmma)* kLaunchers[] = {gemm_wgmma, gemm_cublas};
half never_used[3];
half *const a = never_used, *const b = never_used + 1, *const c = never_used + 2;

bool is_near(double got, double wanted) { return std::fabs(got / wanted - 1) < 1e-12; }

void defaults() {
  const GemmConfig config;
  EXPECT(config.M == 4096 && config.N == 4096 && config.K == 4096);
  EXPECT(config.block_M == 0 && config.block_N == 0 && config.block_K == 0);
  EXPECT(config.alpha == 1 && config.beta == 0);
}

void block_sizes_are_listed() {
  std::string names;
  TkBlockSize previous{};
  for (const TkBlockSize& size : gemm_block_sizes()) {
    EXPECT(size.m > previous.m || (size.m == previous.m && size.n > previous.n));
    previous = size;
    names += (names.empty() ? "" : ", ") + name_of(size);
  }
  EXPECT(contains(names, "128x128x64"));

  for (const TkBlockSize size :
       {TkBlockSize{128, 128, 32}, {100, 0, 0}, {16, 256, 0}, {0, -64, 0}}) {
    context = name_of(size);
    const GemmConfig config{8, 8, 8, size.m, size.n, size.k};
    const std::string cause = name_of(size) + " is not built; these are: " + names;
    for (const auto gemm : kLaunchers) {
      EXPECT(fails(gemm(a, b, c, config, nullptr), cudaErrorInvalidValue, cause));
    }
    EXPECT(throws(cudaErrorInvalidValue, cause, [&] { benchmark_gemm(config); }));
  }
}

void block_sizes_fit_the_capacity() {
  TkBlockSize sizes[2] = {};
  const int count = static_cast<int>(gemm_block_sizes().size());
  EXPECT(tk_gemm_block_sizes(sizes, -1) == count && sizes[0].m == 0);
  EXPECT(tk_gemm_block_sizes(sizes, 1) == count && sizes[0].m > 0 && sizes[1].m == 0);
  EXPECT(tk_gemm_block_sizes(nullptr, 2) == count);
}

void bad_options() {
  const TkGemmOptions unknown{static_cast<TkGemmBackend>(3), {}};
  for (const TkGemmOptions* options : {&unknown, static_cast<const TkGemmOptions*>(nullptr)}) {
    EXPECT(tk_gemm_with_options(nullptr, nullptr, nullptr, nullptr, 1, 0, nullptr, options) ==
           TK_INVALID_ARGUMENT);
    EXPECT(contains(tk_last_error(), options ? "the backend is 3" : "the options are null"));
  }
}

void bad_arguments() {
  const auto rejects = [](cudaError_t status, const char* cause) {
    return fails(status, cudaErrorInvalidValue, cause);
  };
  for (const auto gemm : kLaunchers) {
    for (const GemmConfig& config : {GemmConfig{-1, 8, 8}, {8, -1, 8}, {8, 8, INT_MIN}}) {
      EXPECT(rejects(gemm(a, b, c, config, nullptr), "sizes cannot be negative"));
    }
    EXPECT(rejects(gemm(nullptr, b, c, {}, nullptr), "a has a null data pointer"));
    EXPECT(rejects(gemm(a, nullptr, c, {}, nullptr), "b has a null data pointer"));
    EXPECT(rejects(gemm(a, b, nullptr, {}, nullptr), "c has a null data pointer"));
  }
  float x = 0;
  EXPECT(rejects(LaunchGeluKernel(&x, &x, -1), "sizes cannot be negative"));
  EXPECT(rejects(LaunchGeluKernel(nullptr, &x, 1), "x has a null data pointer"));
  EXPECT(rejects(LaunchGeluKernel(&x, nullptr, 1), "out has a null data pointer"));

  EXPECT(throws(cudaErrorInvalidValue, "positive M", [] { benchmark_gemm({0, 8, 8}); }));
  EXPECT(throws(cudaErrorInvalidValue, "warmup_iters", [] { benchmark_gemm({}, -1); }));
  EXPECT(throws(cudaErrorInvalidValue, "bench_iters", [] { benchmark_cublas({}, 0, 0); }));
}

void valid_calls_say_why_they_cannot_run() {
  const char* reason = tk_cuda_unavailable_reason();
  EXPECT(reason != nullptr);
  EXPECT(get_sm_version() == 0 && contains(last_error(), reason));
  EXPECT(!is_hopper_gpu());
  for (const GemmConfig& config : {GemmConfig{}, {8, 8, 8, 128, 128, 64}, {8, 8, 8, 0, 192, 0}}) {
    EXPECT(fails(gemm_wgmma(a, b, c, config), cudaErrorNoDevice, reason));
    EXPECT(fails(gemm_cublas(a, b, c, config), cudaErrorNoDevice, reason));
  }
  float x = 0;
  EXPECT(fails(LaunchGeluKernel(&x, &x, 1), cudaErrorNoDevice, reason));
  EXPECT(throws(cudaErrorNoDevice, reason, [] { benchmark_gemm({}); }));
  EXPECT(throws(cudaErrorNoDevice, reason, [] { benchmark_cublas({}); }));
  EXPECT(throws(cudaErrorNoDevice, reason, peak_tflops));
  EXPECT_OK(release_scratch_memory());
}

void each_thread_has_its_own_error() {
  EXPECT(gemm_wgmma(nullptr, b, c, {}) == cudaErrorInvalidValue);
  std::string elsewhere;
  std::thread([&] {
    gemm_wgmma(a, nullptr, c, {});
    elsewhere = last_error();
  }).join();
  EXPECT(contains(last_error(), "a has a null") && contains(elsewhere, "b has a null"));
}

void rates() {
  EXPECT(is_near(calculate_tflops({1000, 2000, 3000}, 0.5), 24));
  GemmConfig config{1000, 2000, 3000};
  EXPECT(is_near(calculate_bandwidth(config, 0.5), 44));
  config.beta = 1;
  EXPECT(is_near(calculate_bandwidth(config, 0.5), 52));

  const GemmConfig largest{INT_MAX, INT_MAX, INT_MAX};
  EXPECT(is_near(calculate_tflops(largest, 1), 2 * std::pow(INT_MAX, 3) / 1e9));
  EXPECT(is_near(calculate_bandwidth(largest, 1), 6 * std::pow(INT_MAX, 2) / 1e6));

  EXPECT(throws(cudaErrorInvalidValue, "latency_ms", [] { calculate_tflops({}, 0); }));
  EXPECT(throws(cudaErrorInvalidValue, "latency_ms", [] { calculate_bandwidth({}, NAN); }));
  EXPECT(throws(cudaErrorInvalidValue, "negative", [] { calculate_tflops({-1, 1, 1}, 1); }));
}

// Compares two matrices that hold `rest` everywhere but in their last element.
bool verifies(float got, float wanted, float rest, float rtol = 1e-3f) {
  constexpr int kRows = 30, kColumns = 50;
  std::vector<half> result(kRows * kColumns, __float2half(rest)), reference = result;
  result.back() = __float2half(got);
  reference.back() = __float2half(wanted);
  return verify_gemm(result.data(), reference.data(), kRows, kColumns, rtol);
}

void verify_allows_rounding() {
  EXPECT(verifies(1 + 0x1p-10f, 1, 0));
  EXPECT(verifies(0.004f, -0.001f, 8));
  EXPECT(verifies(0x1p-24f, 0, 0));
  EXPECT(verifies(1.05f, 1, 1, 0.1f));
  EXPECT(verifies(INFINITY, INFINITY, 1));
  EXPECT(verify_gemm(nullptr, nullptr, 0, 5));
}

void verify_finds_one_wrong_element() {
  EXPECT(!verifies(1 + 0x1p-9f, 1, 1) && contains(last_error(), "C[29][49] is 1.00195"));
  EXPECT(!verifies(0.01f, 0, 8));
  EXPECT(!verifies(0, 1e-5f, 1e-5f));
  EXPECT(!verifies(1, 0, INFINITY));
  for (const float odd : {NAN, INFINITY}) {
    EXPECT(!verifies(odd, 1, 1) && !verifies(1, odd, 1) && !verifies(-odd, odd, 1));
  }
  EXPECT(!verifies(NAN, NAN, 1));

  EXPECT(throws(cudaErrorInvalidValue, "null", [] { verify_gemm(a, nullptr, 1, 1); }));
  EXPECT(throws(cudaErrorInvalidValue, "negative", [] { verify_gemm(a, b, -1, -1); }));
  EXPECT(throws(cudaErrorInvalidValue, "rtol", [] { verify_gemm(a, b, 1, 1, NAN); }));
}

}  // namespace

int main(int argc, char** argv) {
  return run_case(
      argc, argv,
      {CASE(defaults), CASE(block_sizes_are_listed), CASE(block_sizes_fit_the_capacity),
       CASE(bad_options), CASE(bad_arguments), CASE(valid_calls_say_why_they_cannot_run),
       CASE(each_thread_has_its_own_error), CASE(rates), CASE(verify_allows_rounding),
       CASE(verify_finds_one_wrong_element)});
}
