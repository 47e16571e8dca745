#include "kernels/attention/backward.cuh"
#include "kernels/attention/forward.cuh"

namespace tk::attention {

template void launch_forward_tiles<DType::kBFloat16>(const Queue&, int, const ForwardTile&,
                                                     const ForwardParams&);
template void launch_forward_tiles<DType::kFloat16>(const Queue&, int, const ForwardTile&,
                                                    const ForwardParams&);
template void launch_backward_tiles<DType::kBFloat16>(const Queue&, int, const BackwardParams&);
template void launch_backward_tiles<DType::kFloat16>(const Queue&, int, const BackwardParams&);

}  // namespace tk::attention
