/* The C API of torch_kernels.
 *
 * Tensors are DLPack descriptors with any non-negative strides; NULL strides mean row-major.
 * A call checks its arguments, queues work on the context's stream and returns. It never
 * synchronises and never allocates device memory, so it can be captured in a CUDA graph.
 * Every function may be called from any thread.
 */
#ifndef TORCH_KERNELS_C_API_H_
#define TORCH_KERNELS_C_API_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TK_API __attribute__((visibility("default")))

/* Raised when a declaration below changes in a way that breaks compiled callers. */
#define TK_ABI_VERSION 1

#define TK_MAX_RANK 16
#define TK_MAX_ARGUMENTS 24
#define TK_MAX_OUTPUTS 4

typedef enum {
  TK_OK = 0,
  TK_INVALID_ARGUMENT = 1, /* nothing was launched or written */
  TK_UNSUPPORTED = 2,      /* valid, but this build has no kernel for it on this device */
  TK_OUT_OF_MEMORY = 3,    /* the context's allocator gave no scratch memory */
  TK_CUDA_ERROR = 4,
  TK_INTERNAL_ERROR = 5
} TkStatus;

typedef enum {
  TK_ACTIVATION_NONE = 0,
  TK_ACTIVATION_GELU = 1,
  TK_ACTIVATION_GELU_TANH = 2,
  TK_ACTIVATION_RELU = 3,
  TK_ACTIVATION_SILU = 4,
  TK_ACTIVATION_QUICK_GELU = 5, /* x * sigmoid(1.702 * x) */
  TK_ACTIVATION_SQUARED_RELU = 6
} TkActivation;

/* Zero-initialise it, then set what you need. */
typedef struct {
  /* A cudaStream_t of the tensors' device; NULL is the default stream. */
  void* stream;
  /* Returns 256-byte-aligned device memory, or NULL. It is called at most once per call, before
   * anything is launched, and the memory must stay valid until the queued work has run.
   * Without an allocator, calls use the best kernel that needs no scratch memory; matrix operands
   * whose rows are not 16-byte aligned always need some. So may TK_ROUTE_VENDOR when `out` is also
   * an input, or is of a half type with anything added or applied to the product. */
  void* (*allocate)(void* allocator_state, size_t bytes);
  void* allocator_state;
  /* Non-zero lets float32 matrix products round their operands to TF32. */
  int32_t allow_tf32;
} TkContext;

/* ---- Ops. `out` must not overlap an input, except that it may be `c`, `residual` or gelu's `x`
 * itself. A matrix product's `out` has a last dimension of stride 1. ---- */

/* out = alpha * (a @ b) + beta * c, with NumPy's batching. `c` is broadcast, may be NULL, and is
 * not read when beta is 0. `out` has the operands' dtype, or float32. */
TK_API TkStatus tk_gemm(const TkContext* context, const DLTensor* a, const DLTensor* b,
                        const DLTensor* c, double alpha, double beta, const DLTensor* out);

/* out = activation(x @ weight.T + bias) + residual. `bias` and `residual` may be NULL. */
TK_API TkStatus tk_linear(const TkContext* context, const DLTensor* x, const DLTensor* weight,
                          const DLTensor* bias, const DLTensor* residual, TkActivation activation,
                          const DLTensor* out);

/* out = GELU(x): the tanh form if `approximate` is non-zero, else the erf form. */
TK_API TkStatus tk_gelu(const TkContext* context, const DLTensor* x, int32_t approximate,
                        const DLTensor* out);

/* ---- Choosing how a product runs. ---- */

typedef enum {
  TK_GEMM_AUTO = 0,    /* this library's kernel where there is one, else cuBLASLt */
  TK_GEMM_WGMMA = 1,   /* the Hopper kernel, or TK_UNSUPPORTED */
  TK_GEMM_CUBLASLT = 2 /* cuBLASLt, on Hopper too */
} TkGemmBackend;

/* A thread block computes m x n outputs, in steps of k along the inner dimension. */
typedef struct {
  int32_t m, n, k;
} TkBlockSize;

/* All zero, it gives tk_gemm's choices. */
typedef struct {
  TkGemmBackend backend;
  /* The Hopper kernel runs its best configuration of this size; a side of 0 matches any. A size
   * that matches none of tk_gemm_block_sizes() is TK_INVALID_ARGUMENT on every backend. */
  TkBlockSize block;
} TkGemmOptions;

/* tk_gemm, under options that hold for this call alone. */
TK_API TkStatus tk_gemm_with_options(const TkContext* context, const DLTensor* a, const DLTensor* b,
                                     const DLTensor* c, double alpha, double beta,
                                     const DLTensor* out, const TkGemmOptions* options);

/* Returns the number of block sizes that are built, and writes at most `capacity` of them, in
 * ascending order. `sizes` may be NULL. It needs no GPU. */
TK_API int32_t tk_gemm_block_sizes(TkBlockSize* sizes, int32_t capacity);

/* ---- The op table, from which bindings are generated. ---- */

typedef enum {
  TK_TENSOR = 0,          /* TkValue.tensor */
  TK_OPTIONAL_TENSOR = 1, /* TkValue.tensor, NULL when absent */
  TK_FLOAT = 2,           /* TkValue.real */
  TK_INT = 3,             /* TkValue.integer */
  TK_BOOL = 4,            /* TkValue.integer */
  TK_OPTIONAL_DTYPE = 5,  /* TkValue.dtype, with bits == 0 when absent */
  TK_OPTIONAL_FLOAT = 6   /* TkValue.real; when absent, TkValue.integer is TK_ABSENT_FLOAT */
} TkKind;

/* As a double these bits are a NaN, but not one that arithmetic gives. */
#define TK_ABSENT_FLOAT INT64_C(-1)

typedef union {
  const DLTensor* tensor;
  double real;
  int64_t integer;
  DLDataType dtype;
} TkValue;

typedef struct {
  const char* name;
  TkKind kind;
  int32_t has_default;
  TkValue default_value;
} TkParameter;

/* A public op's parameters are only ever appended to, with defaults. So a TkOp may stand for the
 * first few, and a call through it gives the others their defaults. */
typedef struct {
  const char* name; /* a leading underscore marks an op that may change in any release */
  const TkParameter* parameters;
  int32_t parameter_count;
  int32_t output_count;
} TkOp;

/* An output to allocate, on the device of the op's first argument. It is dense. */
typedef struct {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[TK_MAX_RANK];
  int64_t strides[TK_MAX_RANK];
} TkOutput;

typedef enum {
  TK_ROUTE_NONE = 0,   /* tk_run would return TK_UNSUPPORTED */
  TK_ROUTE_VENDOR = 1, /* through cuBLASLt; a framework's own implementation is as good */
  TK_ROUTE_KERNEL = 2  /* one of this library's kernels */
} TkRoute;

typedef struct {
  TkOutput outputs[TK_MAX_OUTPUTS];
  TkRoute route;
  const char* reason; /* why the route is not TK_ROUTE_KERNEL; lives as long as the library */
} TkPlan;

/* These give an op with the parameters of its first release, so their callers never break. */
TK_API int32_t tk_op_count(void);
TK_API const TkOp* tk_op_at(int32_t index);      /* NULL when out of range */
TK_API const TkOp* tk_find_op(const char* name); /* NULL when unknown */

#define TK_ALL_PARAMETERS (-1)

/* The same op with its first `count` parameters. NULL if it has fewer, if that leaves out one
 * without a default, or if `op` is NULL. */
TK_API const TkOp* tk_op_with_parameters(const TkOp* op, int32_t count);

/* Checks `arguments`, one per parameter, and describes the call. It reads no tensor data, and
 * accepts tensors of any device. */
TK_API TkStatus tk_plan(const TkOp* op, const TkValue* arguments, TkPlan* plan);

/* Runs the op into `outputs`, which have the shapes and dtypes that tk_plan gave. An op that
 * updates an argument, as write_cache does, works in place when that is also its output. */
TK_API TkStatus tk_run(const TkOp* op, const TkValue* arguments, const DLTensor* outputs,
                       const TkContext* context);

/* ---- Diagnostics. A returned string is valid until this thread's next call. ---- */

/* Why this thread's last call failed. */
TK_API const char* tk_last_error(void);

/* The kernel and configuration that this thread's last successful run launched. */
TK_API const char* tk_last_kernel(void);

/* Under TORCH_KERNELS_LOG=1, records that the caller ran its own implementation of a planned
 * call. */
TK_API TkStatus tk_log_fallback(const TkOp* op, const TkValue* arguments, const TkPlan* plan);

TK_API int32_t tk_abi_version(void);

/* The CUDA version of the build as 1000 * major + 10 * minor; 0 in a CPU-only build. */
TK_API int32_t tk_cuda_version(void);

/* NULL when kernels can run; otherwise the cause (a CPU-only build, no GPU, an old driver) and
 * its fix. */
TK_API const char* tk_cuda_unavailable_reason(void);

#ifdef __cplusplus
}
#endif

#endif /* TORCH_KERNELS_C_API_H_ */
