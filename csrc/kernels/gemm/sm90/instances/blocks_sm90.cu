#include "kernels/gemm/sm90/forms/blocks.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, BlockForm>(
    const Queue&, int, const BlockForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, BlockForm>(
    const Queue&, int, const BlockForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kCooperative, BlockHiddenForm>(
    const Queue&, int, const BlockHiddenForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, BlockHiddenForm>(
    const Queue&, int, const BlockHiddenForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kCooperative, BlockGateForm>(
    const Queue&, int, const BlockGateForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, BlockGateForm>(
    const Queue&, int, const BlockGateForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kCooperative, BlockRowsForm>(
    const Queue&, int, const BlockRowsForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, BlockRowsForm>(
    const Queue&, int, const BlockRowsForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kCooperative, BlockDepthForm>(
    const Queue&, int, const BlockDepthForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, BlockDepthForm>(
    const Queue&, int, const BlockDepthForm::Params&);

}  // namespace tk::gemm
