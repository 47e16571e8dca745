#include "bindings/torch/stable_abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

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

}  // namespace tk::torch_abi
