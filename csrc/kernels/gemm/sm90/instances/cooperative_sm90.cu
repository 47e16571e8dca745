// For the widths of trimmed tiles. Those headers are slow to compile.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "kernels/gemm/sm90/forms/plain.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, PlainForm>(
    const Queue&, int, const PlainForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, PlainForm>(
    const Queue&, int, const PlainForm::Params&);

}  // namespace tk::gemm
