#include "ops/core/support.h"

namespace tk {

Support best_of(unsigned backends, DType dtype, const Device& device) {
  if (device.arch < kOldestArch) return {kNoBackend, "the kernels need an sm_80 or newer GPU"};
  const char* reason = nullptr;
  if (backends & kHopper) {
    const bool is_narrow = is_half(dtype) || dtype == DType::kFloat8;
    if (is_narrow && device.arch == 90) return {kHopper};
    reason = device.arch == 90 ? "the kernels need float16 or bfloat16"
                               : "the kernels need a Hopper GPU";
  }
  if (backends & kPortable) {
    const bool is_too_wide = backends & kOnlyHalves && dtype == DType::kFloat32;
    if (dtype != DType::kFloat64 && !is_too_wide) return {kPortable};
    reason = is_too_wide ? "the kernels need float16 or bfloat16"
                         : "the kernels do not compute in float64";
  }
  return {backends & kCublasLt ? kCublasLt : kNoBackend, reason};
}

}  // namespace tk
