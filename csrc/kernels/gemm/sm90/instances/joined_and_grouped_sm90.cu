#include "kernels/gemm/sm90/forms/grouped.cuh"
#include "kernels/gemm/sm90/forms/joined.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, JoinedForm>(
    const Queue&, int, const JoinedForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, JoinedForm>(
    const Queue&, int, const JoinedForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, JoinedForm>(
    const Queue&, int, const JoinedForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, JoinedForm>(
    const Queue&, int, const JoinedForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, GroupedRowsForm>(
    const Queue&, int, const GroupedRowsForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, GroupedDepthForm>(
    const Queue&, int, const GroupedDepthForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, GroupedRowsForm>(
    const Queue&, int, const GroupedRowsForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, GroupedDepthForm>(
    const Queue&, int, const GroupedDepthForm::Params&);

}  // namespace tk::gemm
