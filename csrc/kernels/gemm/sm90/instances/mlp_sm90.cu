#include "kernels/gemm/sm90/forms/gate.cuh"
#include "kernels/gemm/sm90/forms/gradient.cuh"
#include "kernels/gemm/sm90/forms/normed.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, GateForm>(
    const Queue&, int, const GateForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, GateForm>(
    const Queue&, int, const GateForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, ActivationGradientForm>(
    const Queue&, int, const ActivationGradientForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, GateGradientForm>(
    const Queue&, int, const GateGradientForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, ActivationGradientForm>(
    const Queue&, int, const ActivationGradientForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, GateGradientForm>(
    const Queue&, int, const GateGradientForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, NormForm>(
    const Queue&, int, const NormForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, NormForm>(
    const Queue&, int, const NormForm::Params&);

}  // namespace tk::gemm
