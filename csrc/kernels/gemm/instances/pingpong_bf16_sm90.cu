#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kPingPong, kPlain>(const Queue&, int,
                                                                           const ParamsOf<kPlain>&);

}  // namespace tk::gemm
