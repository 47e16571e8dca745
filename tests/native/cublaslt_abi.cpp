// Compiles only if our declarations of cuBLASLt agree with NVIDIA's header.
#include "kernels/gemm/vendor/cublaslt_abi.h"

#include <cublasLt.h>

#include <type_traits>

namespace lt = tk::lt;

// NVIDIA's name for each of our types.
template <class T>
struct Real {
  using type = T;
};
template <class T>
using real_t = typename Real<T>::type;
template <class T>
struct Real<T*> {
  using type = real_t<T>*;
};
template <class T>
struct Real<const T> {
  using type = const real_t<T>;
};
template <class Result, class... Parameters>
struct Real<Result(Parameters...)> {
  using type = real_t<Result>(real_t<Parameters>...);
};

#define OPAQUE(ours, theirs) \
  template <>                \
  struct Real<lt::ours> {    \
    using type = theirs;     \
  }
OPAQUE(Handle, cublasLtContext);
OPAQUE(MatmulDesc, cublasLtMatmulDescOpaque_t);
OPAQUE(Layout, cublasLtMatrixLayoutOpaque_t);
OPAQUE(Preference, cublasLtMatmulPreferenceOpaque_t);
OPAQUE(Stream, CUstream_st);

#define TYPE(ours, theirs) \
  OPAQUE(ours, theirs);    \
  static_assert(sizeof(lt::ours) == sizeof(theirs) && alignof(lt::ours) == alignof(theirs))
TYPE(Status, cublasStatus_t);
TYPE(DataType, cudaDataType_t);
TYPE(ComputeType, cublasComputeType_t);
TYPE(Operation, cublasOperation_t);
TYPE(ReductionScheme, cublasLtReductionScheme_t);
TYPE(MatmulAttribute, cublasLtMatmulDescAttributes_t);
TYPE(LayoutAttribute, cublasLtMatrixLayoutAttribute_t);
TYPE(PreferenceAttribute, cublasLtMatmulPreferenceAttributes_t);
TYPE(Algorithm, cublasLtMatmulAlgo_t);
TYPE(Heuristic, cublasLtMatmulHeuristicResult_t);

#define FIELD(ours, theirs) \
  static_assert(offsetof(lt::Heuristic, ours) == offsetof(cublasLtMatmulHeuristicResult_t, theirs))
FIELD(algorithm, algo);
FIELD(workspace_bytes, workspaceSize);
FIELD(status, state);
FIELD(waves, wavesCount);

#define VALUE(ours, theirs) \
  static_assert(static_cast<real_t<decltype(lt::ours)>>(lt::ours) == theirs)
VALUE(Status::kSuccess, CUBLAS_STATUS_SUCCESS);
VALUE(Status::kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED);
VALUE(DataType::kFloat16, CUDA_R_16F);
VALUE(DataType::kBFloat16, CUDA_R_16BF);
VALUE(DataType::kFloat32, CUDA_R_32F);
VALUE(DataType::kFloat64, CUDA_R_64F);
VALUE(ComputeType::kFloat32, CUBLAS_COMPUTE_32F);
VALUE(ComputeType::kFloat64, CUBLAS_COMPUTE_64F);
VALUE(ComputeType::kTensorFloat32, CUBLAS_COMPUTE_32F_FAST_TF32);
VALUE(Operation::kNone, CUBLAS_OP_N);
VALUE(Operation::kTranspose, CUBLAS_OP_T);
VALUE(ReductionScheme::kComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
VALUE(MatmulAttribute::kOperationA, CUBLASLT_MATMUL_DESC_TRANSA);
VALUE(MatmulAttribute::kOperationB, CUBLASLT_MATMUL_DESC_TRANSB);
VALUE(LayoutAttribute::kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
VALUE(LayoutAttribute::kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
VALUE(PreferenceAttribute::kWorkspaceBytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
VALUE(PreferenceAttribute::kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
VALUE(PreferenceAttribute::kAlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
VALUE(PreferenceAttribute::kAlignmentB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
VALUE(PreferenceAttribute::kAlignmentC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
VALUE(PreferenceAttribute::kAlignmentD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);

#define FUNCTION(name) static_assert(std::is_same_v<real_t<lt::name>, decltype(cublasLt##name)>)
FUNCTION(Create);
FUNCTION(GetStatusString);
FUNCTION(MatmulDescCreate);
FUNCTION(MatmulDescDestroy);
FUNCTION(MatmulDescSetAttribute);
FUNCTION(MatrixLayoutCreate);
FUNCTION(MatrixLayoutDestroy);
FUNCTION(MatrixLayoutSetAttribute);
FUNCTION(MatmulPreferenceCreate);
FUNCTION(MatmulPreferenceDestroy);
FUNCTION(MatmulPreferenceSetAttribute);
FUNCTION(MatmulAlgoGetHeuristic);
FUNCTION(Matmul);
