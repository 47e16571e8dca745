#include "kernels/gemm/sm90/forms/gate.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, GateForm>(
    const Queue&, int, const GateForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, GateForm>(
    const Queue&, int, const GateForm::Params&);

}  // namespace tk::gemm
