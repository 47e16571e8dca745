#include "bindings/torch/stable_abi.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

// Only their type_info is used, which a handler matches by name. torch does not export its own.
namespace c10 {
struct Error : std::exception {};
struct OutOfMemoryError : Error {};
}  // namespace c10

namespace tk::torch_abi {
namespace {

#ifdef __APPLE__
constexpr char kCpuLibrary[] = "@rpath/libtorch_cpu.dylib";
#else
constexpr char kCpuLibrary[] = "libtorch_cpu.so";
#endif

template <class Function>
void look_up(Function& function, const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) {
    throw std::runtime_error(std::string(library) + " is not loaded; import torch first");
  }
  function = reinterpret_cast<Function>(dlsym(handle, name));
  dlclose(handle);
  if (function == nullptr) {
    throw std::runtime_error(std::string(library) + " lacks " + name +
                             "; install torch 2.10 or later");
  }
}

}  // namespace

#define TK_LOOK_UP(name, ...) look_up(found.name, library, #name);

const CpuFunctions& cpu() {
  static const CpuFunctions functions = [library = kCpuLibrary] {
    CpuFunctions found;
    TK_TORCH_CPU_FUNCTIONS(TK_LOOK_UP)
    return found;
  }();
  return functions;
}

const CudaFunctions& cuda() {
  static const CudaFunctions functions = [library = "libtorch_cuda.so"] {
    CudaFunctions found;
    TK_TORCH_CUDA_FUNCTIONS(TK_LOOK_UP)
    return found;
  }();
  return functions;
}

void check(Status status, const char* action) {
  if (status != 0) {
    throw std::runtime_error(std::string("torch_kernels: PyTorch failed at ") + action +
                             "; it printed the cause above");
  }
}

void throw_out_of_memory(const std::string& message) {
  // c10::OutOfMemoryError adds no member to c10::Error, which takes about 130 bytes.
  constexpr char kConstructor[] =
      "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
  constexpr size_t kAmpleBytes = 1024;
  struct SourceLocation {
    const char *function, *file;
    uint32_t line;
  };

  void* torch = dlopen(kCpuLibrary, RTLD_LAZY | RTLD_NOLOAD);
  const auto construct =
      reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(dlsym(torch, kConstructor));
  dlclose(torch);
  if (construct == nullptr) throw std::runtime_error(message);
  void* error = abi::__cxa_allocate_exception(kAmpleBytes);
  construct(error, {__func__, "torch_kernels", 0}, message);
  abi::__cxa_throw(error, const_cast<std::type_info*>(&typeid(c10::OutOfMemoryError)),
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace tk::torch_abi
