#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, kConvolution>(
    const Queue&, int, const ParamsOf<kConvolution>&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kConvolution>(
    const Queue&, int, const ParamsOf<kConvolution>&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, kConvolution>(
    const Queue&, int, const ParamsOf<kConvolution>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kConvolution>(
    const Queue&, int, const ParamsOf<kConvolution>&);

}  // namespace tk::gemm
