#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, kJoined>(
    const Queue&, int, const ParamsOf<kJoined>&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kJoined>(
    const Queue&, int, const ParamsOf<kJoined>&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, kJoined>(
    const Queue&, int, const ParamsOf<kJoined>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kJoined>(
    const Queue&, int, const ParamsOf<kJoined>&);

}  // namespace tk::gemm
