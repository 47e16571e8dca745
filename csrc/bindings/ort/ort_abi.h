// The part of ONNX Runtime's C API that we use, at version 28, which every later release serves.
//
// It is declared here because no wheel has the header. tests/ort/test_ort_abi.py checks it
// against the real onnxruntime_c_api.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tk::ort {

constexpr uint32_t kApiVersion = 28;
constexpr int kCudaResourceVersion = 3;
constexpr int kCudaUsesTf32 = 10011;

enum class ErrorCode : int32_t { kFail = 1, kInvalidArgument = 2, kNotImplemented = 9 };

enum class ElementType : int32_t {
  kFloat32 = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16,
  kFloat8 = 17,
};

enum class Presence : int32_t { kRequired = 0 };

enum class MemoryType : int32_t { kOfTheProvider = 0 };

struct Api;
struct CustomOpDomain;
struct KernelContext;
struct KernelInfo;
struct MemoryInfo;
struct SessionOptions;
struct Status;
struct SyncStream;
struct TypeAndShape;
struct Value;

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

// These two throw when they fail.
struct Allocator {
  uint32_t version;
  void* unused_alloc;
  void (*Free)(Allocator*, void*);
  void* unused_others[3];
  void* (*AllocOnStream)(Allocator*, size_t bytes, SyncStream*);
};

// Each `unused` is a callback that stays null.
struct CustomOp {
  uint32_t version;
  void* unused_create;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* unused_compute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  void* unused_variadic[4];
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void* unused_shape_inference;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  void* unused_aliasing[4];
};

// The API is a table of functions. X(slot, name, type)
// clang-format off
#define TK_ORT_FUNCTIONS(X) \
  X(0, CreateStatus, Status*(ErrorCode, const char*)) \
  X(2, GetErrorMessage, const char*(const Status*)) \
  X(26, CreateCustomOpDomain, Status*(const char*, CustomOpDomain**)) \
  X(27, CustomOpDomain_Add, Status*(CustomOpDomain*, const CustomOp*)) \
  X(28, AddCustomOpDomain, Status*(SessionOptions*, CustomOpDomain*)) \
  X(50, IsTensor, Status*(const Value*, int*)) \
  X(51, GetTensorMutableData, Status*(Value*, void**)) \
  X(60, GetTensorElementType, Status*(const TypeAndShape*, ElementType*)) \
  X(61, GetDimensionsCount, Status*(const TypeAndShape*, size_t*)) \
  X(62, GetDimensions, Status*(const TypeAndShape*, int64_t*, size_t)) \
  X(65, GetTensorTypeAndShape, Status*(const Value*, TypeAndShape**)) \
  X(72, MemoryInfoGetId, Status*(const MemoryInfo*, int*)) \
  X(85, KernelInfoGetAttribute_float, Status*(const KernelInfo*, const char*, float*)) \
  X(86, KernelInfoGetAttribute_int64, Status*(const KernelInfo*, const char*, int64_t*)) \
  X(88, KernelContext_GetInputCount, Status*(const KernelContext*, size_t*)) \
  X(90, KernelContext_GetInput, Status*(const KernelContext*, size_t, const Value**)) \
  X(91, KernelContext_GetOutput, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)) \
  X(93, ReleaseStatus, void(Status*)) \
  X(99, ReleaseTensorTypeAndShapeInfo, void(TypeAndShape*)) \
  X(130, AddSessionConfigEntry, Status*(SessionOptions*, const char*, const char*)) \
  X(132, ReleaseAllocator, void(Allocator*)) \
  X(193, KernelContext_GetGPUComputeStream, Status*(const KernelContext*, void**)) \
  X(194, GetTensorMemoryInfo, Status*(const Value*, const MemoryInfo**)) \
  X(230, KernelInfo_GetInputCount, Status*(const KernelInfo*, size_t*)) \
  X(231, KernelInfo_GetOutputCount, Status*(const KernelInfo*, size_t*)) \
  X(237, HasSessionConfigEntry, Status*(const SessionOptions*, const char*, int*)) \
  X(244, KernelInfo_GetNodeName, Status*(const KernelInfo*, char*, size_t*)) \
  X(253, KernelContext_GetAllocator, Status*(const KernelContext*, const MemoryInfo*, Allocator**)) \
  X(265, KernelContext_GetResource, Status*(const KernelContext*, int, int, void**)) \
  X(274, KernelContext_ParallelFor, Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

// Newer than any header that conda-forge has, so CI cannot check it; the GPU tests run it.
#define TK_ORT_FUNCTIONS_OF_VERSION_28(X) \
  X(423, KernelContext_GetSyncStream, Status*(const KernelContext*, SyncStream**))
// clang-format on

}  // namespace tk::ort
