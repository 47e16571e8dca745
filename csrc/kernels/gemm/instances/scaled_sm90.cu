#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, kScaled>(
    const Queue&, int, const ParamsOf<kScaled>&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, kScaled>(
    const Queue&, int, const ParamsOf<kScaled>&);

}  // namespace tk::gemm
