#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kGate>(const Queue&, int,
                                                                          const ParamsOf<kGate>&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, kGate>(const Queue&, int,
                                                                         const ParamsOf<kGate>&);

}  // namespace tk::gemm
