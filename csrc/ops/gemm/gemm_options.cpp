#include "ops/gemm/gemm_options.h"

#include "kernels/common/error.h"
#include "kernels/gemm/plan/block_size.h"

namespace tk {

void require_valid(const TkGemmOptions* options) {
  if (options == nullptr) reject("the options are null");
  const int64_t backend = options->backend;
  if (backend < TK_GEMM_AUTO || backend > TK_GEMM_CUBLASLT) {
    reject("the backend is ", backend, ", but needs 0 (auto), 1 (wgmma) or 2 (cuBLASLt)");
  }
  gemm::require_built(options->block);
}

Support restrict_to(TkGemmBackend backend, const Support& best) {
  if (backend == TK_GEMM_WGMMA && best.backend == kCublasLt) {
    return {kNoBackend, best.reason};
  }
  if (backend == TK_GEMM_CUBLASLT && best.backend == kHopper) {
    return {kCublasLt, "the caller asked for cuBLASLt"};
  }
  return best;
}

}  // namespace tk
