// For the widths of trimmed tiles. Those headers are slow to compile.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "kernels/gemm/sm90/forms/transposed.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, TransposedForm>(
    const Queue&, int, const TransposedForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, TransposedForm>(
    const Queue&, int, const TransposedForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, TransposedForm>(
    const Queue&, int, const TransposedForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, TransposedForm>(
    const Queue&, int, const TransposedForm::Params&);

}  // namespace tk::gemm
