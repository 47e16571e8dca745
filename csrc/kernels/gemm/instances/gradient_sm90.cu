#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kActivationGradient>(
    const Queue&, int, const ParamsOf<kActivationGradient>&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kGateGradient>(
    const Queue&, int, const ParamsOf<kGateGradient>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kActivationGradient>(
    const Queue&, int, const ParamsOf<kActivationGradient>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kGateGradient>(
    const Queue&, int, const ParamsOf<kGateGradient>&);

}  // namespace tk::gemm
