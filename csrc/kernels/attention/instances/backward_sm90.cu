#include "kernels/attention/backward.cuh"

namespace tk::attention {

template void launch_backward_tiles<DType::kBFloat16>(const Queue&, int, const BackwardTile&,
                                                      const BackwardParams&);
template void launch_backward_tiles<DType::kFloat16>(const Queue&, int, const BackwardTile&,
                                                     const BackwardParams&);

}  // namespace tk::attention
