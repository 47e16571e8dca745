// The C++ launchers of torch_kernels: a C++17 header over the C API, for nvcc or a host compiler.
//
// A launcher takes pointers to the current device's memory, queues its work on `stream` and
// returns. It brings its own scratch memory, can be captured in a CUDA graph, and may be called
// from any thread. When it fails, last_error() says why.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <torch_kernels/c_api.h>
#include <torch_kernels/detail/call.h>
#include <torch_kernels/error.h>

#include <cstdint>
#include <vector>

namespace torch_kernels {

// C = alpha * A @ B + beta * C, where A is M x K, B is K x N and C is M x N.
struct GemmConfig {
  int M = 4096;
  int N = 4096;
  int K = 4096;
  // gemm_wgmma takes the fastest of gemm_block_sizes() that agrees with the sides that are not 0.
  // If none does, the configuration is invalid.
  int block_M = 0;
  int block_N = 0;
  int block_K = 0;
  float alpha = 1.0f;
  float beta = 0.0f;  // at 0, C is not read
};

// The block sizes that are built, in ascending order.
inline std::vector<TkBlockSize> gemm_block_sizes() {
  const int32_t count = tk_gemm_block_sizes(nullptr, 0);
  std::vector<TkBlockSize> sizes(static_cast<size_t>(count));
  tk_gemm_block_sizes(sizes.data(), count);
  return sizes;
}

namespace detail {

inline cudaError_t gemm(TkGemmBackend backend, const __half* A, const __half* B, __half* C,
                        const GemmConfig& config, cudaStream_t stream) {
  return call(stream, [&](const TkContext& context, DLDevice device) {
    int64_t a_shape[] = {config.M, config.K};
    int64_t b_shape[] = {config.K, config.N};
    int64_t c_shape[] = {config.M, config.N};
    const DLTensor a = describe(A, a_shape, device);
    const DLTensor b = describe(B, b_shape, device);
    const DLTensor c = describe(C, c_shape, device);
    const TkGemmOptions options{backend, {config.block_M, config.block_N, config.block_K}};
    return tk_gemm_with_options(&context, &a, &b, &c, static_cast<double>(config.alpha),
                                static_cast<double>(config.beta), &c, &options);
  });
}

}  // namespace detail

// The Hopper kernel, on dense row-major matrices; cudaErrorNotSupported on any other GPU.
// It accumulates in float32. C must not overlap A or B.
inline cudaError_t gemm_wgmma(const __half* A, const __half* B, __half* C, const GemmConfig& config,
                              cudaStream_t stream = nullptr) {
  return detail::gemm(TK_GEMM_WGMMA, A, B, C, config, stream);
}

// The same product by cuBLASLt, which chooses its own block size, on any GPU from sm_80 on.
inline cudaError_t gemm_cublas(const __half* A, const __half* B, __half* C,
                               const GemmConfig& config, cudaStream_t stream = nullptr) {
  return detail::gemm(TK_GEMM_CUBLASLT, A, B, C, config, stream);
}

// output = GELU(input), in the erf form. The two are the same array, or do not overlap.
inline cudaError_t LaunchGeluKernel(const float* input, float* output, int64_t count,
                                    cudaStream_t stream = nullptr) {
  return detail::call(stream, [&](const TkContext& context, DLDevice device) {
    int64_t shape[] = {count};
    const DLTensor x = detail::describe(input, shape, device);
    const DLTensor out = detail::describe(output, shape, device);
    return tk_gelu(&context, &x, /*approximate=*/0, &out);
  });
}

// Launchers keep their scratch memory for later calls. This gives back, on every device, that of
// the calls which the host has waited for.
inline cudaError_t release_scratch_memory() {
  return detail::record(detail::ScratchPools::instance().trim(), "release scratch memory");
}

// The current device's compute capability, such as 90. With no usable GPU it is 0, and
// last_error() says why.
inline int get_sm_version() {
  if (const char* reason = tk_cuda_unavailable_reason()) {
    detail::fail(cudaErrorNoDevice, reason);
    return 0;
  }
  int device = 0, major = 0, minor = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  }
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  }
  return detail::record(status, "describe the GPU") == cudaSuccess ? 10 * major + minor : 0;
}

// False for newer GPUs too: only sm_90 has wgmma.
inline bool is_hopper_gpu() { return get_sm_version() == 90; }

}  // namespace torch_kernels
