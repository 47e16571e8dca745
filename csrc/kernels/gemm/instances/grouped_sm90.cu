#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kGroupedRows>(
    const Queue&, int, const ParamsOf<kGroupedRows>&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kGroupedDepth>(
    const Queue&, int, const ParamsOf<kGroupedDepth>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kGroupedRows>(
    const Queue&, int, const ParamsOf<kGroupedRows>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kGroupedDepth>(
    const Queue&, int, const ParamsOf<kGroupedDepth>&);

}  // namespace tk::gemm
