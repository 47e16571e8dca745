// Compiles only if our declarations of ONNX Runtime agree with its header.
#include "bindings/ort/ort_abi.h"

#include <core/providers/cuda/cuda_resource.h>
#include <onnxruntime_c_api.h>

#include <type_traits>

namespace tk::ort {

// ONNX Runtime's name for each of our types.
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
  struct Real<ours> {        \
    using type = theirs;     \
  }
OPAQUE(Allocator, OrtAllocator);
OPAQUE(Api, OrtApi);
OPAQUE(CustomOpDomain, OrtCustomOpDomain);
OPAQUE(KernelContext, OrtKernelContext);
OPAQUE(KernelInfo, OrtKernelInfo);
OPAQUE(MemoryInfo, OrtMemoryInfo);
OPAQUE(SessionOptions, OrtSessionOptions);
OPAQUE(Status, OrtStatus);
OPAQUE(SyncStream, OrtSyncStream);
OPAQUE(TypeAndShape, OrtTensorTypeAndShapeInfo);
OPAQUE(Value, OrtValue);

#define TYPE(ours, theirs) \
  OPAQUE(ours, theirs);    \
  static_assert(sizeof(ours) == sizeof(theirs))
TYPE(ErrorCode, OrtErrorCode);
TYPE(ElementType, ONNXTensorElementDataType);
TYPE(Presence, OrtCustomOpInputOutputCharacteristic);
TYPE(MemoryType, OrtMemType);
TYPE(ApiBase, OrtApiBase);
TYPE(CustomOp, OrtCustomOp);

// Convertible, not the same, because most of the real functions are noexcept.
#define FUNCTION(slot, name, ...)                                \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*)); \
  static_assert(std::is_convertible_v<decltype(OrtApi::name), real_t<__VA_ARGS__>*>);
TK_ORT_FUNCTIONS(FUNCTION)
#if ORT_API_VERSION >= 28
static_assert(kApiVersion <= ORT_API_VERSION);
TK_ORT_FUNCTIONS_OF_VERSION_28(FUNCTION)
#endif

#define FIELD(owner, name)                                      \
  static_assert(                                                \
      offsetof(owner, name) == offsetof(real_t<owner>, name) && \
      std::is_convertible_v<decltype(real_t<owner>::name), real_t<decltype(owner::name)>>)
FIELD(Allocator, Free);
FIELD(Allocator, AllocOnStream);
FIELD(ApiBase, GetApi);
FIELD(ApiBase, GetVersionString);
FIELD(CustomOp, version);
FIELD(CustomOp, GetName);
FIELD(CustomOp, GetExecutionProviderType);
FIELD(CustomOp, GetInputTypeCount);
FIELD(CustomOp, GetOutputTypeCount);
FIELD(CustomOp, GetInputType);
FIELD(CustomOp, GetOutputType);
FIELD(CustomOp, GetInputCharacteristic);
FIELD(CustomOp, GetOutputCharacteristic);
FIELD(CustomOp, GetInputMemoryType);
FIELD(CustomOp, KernelDestroy);
FIELD(CustomOp, CreateKernelV2);
FIELD(CustomOp, KernelComputeV2);
FIELD(CustomOp, GetStartVersion);
FIELD(CustomOp, GetEndVersion);

#define VALUE(ours, theirs) static_assert(static_cast<int>(ours) == theirs)
VALUE(kCudaResourceVersion, ORT_CUDA_RESOURCE_VERSION);
VALUE(kCudaUsesTf32, CudaResource::use_tf32_t);
VALUE(ErrorCode::kFail, ORT_FAIL);
VALUE(ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT);
VALUE(ErrorCode::kNotImplemented, ORT_NOT_IMPLEMENTED);
VALUE(Presence::kRequired, INPUT_OUTPUT_REQUIRED);
VALUE(MemoryType::kOfTheProvider, OrtMemTypeDefault);
VALUE(ElementType::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
VALUE(ElementType::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
VALUE(ElementType::kUInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
VALUE(ElementType::kInt16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16);
VALUE(ElementType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
VALUE(ElementType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
VALUE(ElementType::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
VALUE(ElementType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
VALUE(ElementType::kFloat64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
VALUE(ElementType::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
VALUE(ElementType::kFloat8, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN);

}  // namespace tk::ort
