#include "kernels/gemm/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative>(const Queue&, int,
                                                                      const PersistentParams&);

}  // namespace tk::gemm
