#include "kernels/attention/forward.cuh"

namespace tk::attention {

template void launch_forward_tiles<DType::kBFloat16>(const Queue&, int, const ForwardTile&,
                                                     const ForwardParams&);
template void launch_forward_tiles<DType::kFloat16>(const Queue&, int, const ForwardTile&,
                                                    const ForwardParams&);

}  // namespace tk::attention
