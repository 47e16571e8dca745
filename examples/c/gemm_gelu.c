/* Computes GELU(a @ b) in fp16 through the C API, and checks both steps on the CPU.
 * docs/c_api.md has the command that builds it. */
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <torch_kernels/c_api.h>

enum { M = 200, N = 136, K = 72 };

typedef uint16_t Half; /* C99 has no fp16, so these are its bits */

static void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  exit(EXIT_FAILURE);
}

static void check_tk(TkStatus status) {
  if (status == TK_OK) return;
  fprintf(stderr, "torch_kernels: %s\n", tk_last_error());
  exit(EXIT_FAILURE);
}

static double half_to_double(Half bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double magnitude = exponent == 31  ? NAN
                           : exponent == 0 ? ldexp(fraction, -24)
                                           : ldexp(1024 + fraction, exponent - 25);
  return bits & 0x8000 ? -magnitude : magnitude;
}

/* Any sign and fraction, with a magnitude from 1/8 to 1. */
static void fill_randomly(Half* values, int count) {
  for (int i = 0; i < count; ++i) values[i] = (Half)((rand() & 0x83ff) | (12 + rand() % 3) << 10);
}

/* A row-major fp16 matrix on device 0. It keeps a pointer to `shape`. */
static DLTensor device_matrix(int64_t shape[2]) {
  DLTensor matrix = {.device = {kDLCUDA, 0}, .ndim = 2, .dtype = {kDLFloat, 16, 1}, .shape = shape};
  check_cuda(cudaMalloc(&matrix.data, (size_t)(shape[0] * shape[1]) * sizeof(Half)));
  return matrix;
}

/* A call asks for scratch memory at most once, so one pointer can remember it. */
typedef struct {
  cudaStream_t stream;
  void* memory;
} Scratch;

static void* allocate_scratch(void* state, size_t bytes) {
  Scratch* scratch = state;
  if (cudaMallocAsync(&scratch->memory, bytes, scratch->stream) != cudaSuccess) return NULL;
  return scratch->memory;
}

static void release_scratch(Scratch* scratch) {
  if (scratch->memory) check_cuda(cudaFreeAsync(scratch->memory, scratch->stream));
  scratch->memory = NULL;
}

/* Within two of fp16's last places; false for a NaN. */
static int is_close(Half got, double exact) {
  return fabs(half_to_double(got) - exact) <= ldexp(fabs(exact), -9) + 1e-4;
}

static int count_wrong(const Half* a, const Half* b, const Half* product, const Half* activated) {
  int wrong = 0;
  for (int i = 0; i < M * N; ++i) {
    double sum = 0;
    for (int k = 0; k < K; ++k) {
      sum += half_to_double(a[i / N * K + k]) * half_to_double(b[k * N + i % N]);
    }
    const double x = half_to_double(product[i]);
    wrong += !is_close(product[i], sum) || !is_close(activated[i], x * erfc(-x / sqrt(2)) / 2);
  }
  return wrong;
}

int main(void) {
  const char* reason = tk_cuda_unavailable_reason();
  if (reason) {
    fprintf(stderr, "torch_kernels: %s\n", reason);
    return EXIT_FAILURE;
  }

  static Half host_a[M * K], host_b[K * N], host_product[M * N], host_activated[M * N];
  fill_randomly(host_a, M * K);
  fill_randomly(host_b, K * N);

  int64_t a_shape[] = {M, K}, b_shape[] = {K, N}, out_shape[] = {M, N};
  const DLTensor a = device_matrix(a_shape), b = device_matrix(b_shape);
  const DLTensor product = device_matrix(out_shape), activated = device_matrix(out_shape);

  /* A blocking stream: cudaMemcpy and its work wait for each other. */
  cudaStream_t stream;
  check_cuda(cudaStreamCreate(&stream));
  check_cuda(cudaMemcpy(a.data, host_a, sizeof host_a, cudaMemcpyHostToDevice));
  check_cuda(cudaMemcpy(b.data, host_b, sizeof host_b, cudaMemcpyHostToDevice));

  Scratch scratch = {stream, NULL};
  const TkContext context = {
      .stream = stream, .allocate = allocate_scratch, .allocator_state = &scratch};

  check_tk(tk_gemm(&context, &a, &b, /*c=*/NULL, /*alpha=*/1.0, /*beta=*/0.0, &product));
  release_scratch(&scratch);
  printf("gemm ran %s\n", tk_last_kernel());

  check_tk(tk_gelu(&context, &product, /*approximate=*/0, &activated));
  release_scratch(&scratch);
  printf("gelu ran %s\n", tk_last_kernel());

  check_cuda(cudaMemcpy(host_product, product.data, sizeof host_product, cudaMemcpyDeviceToHost));
  check_cuda(
      cudaMemcpy(host_activated, activated.data, sizeof host_activated, cudaMemcpyDeviceToHost));
  check_cuda(cudaFree(a.data));
  check_cuda(cudaFree(b.data));
  check_cuda(cudaFree(product.data));
  check_cuda(cudaFree(activated.data));
  check_cuda(cudaStreamDestroy(stream));

  const int wrong = count_wrong(host_a, host_b, host_product, host_activated);
  printf("%d of %d results are right\n", M * N - wrong, M * N);
  return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
