#include "kernels/gemm/sm90/forms/expert_gate.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, ExpertGateForm>(
    const Queue&, int, const ExpertGateForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, ExpertGateForm>(
    const Queue&, int, const ExpertGateForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kCooperative, ExpertGateForm>(
    const Queue&, int, const ExpertGateForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, ExpertGateForm>(
    const Queue&, int, const ExpertGateForm::Params&);

}  // namespace tk::gemm
