#include "kernels/gemm/sm90/forms/convolution.cuh"
#include "kernels/gemm/sm90/forms/scaled.cuh"
#include "kernels/gemm/sm90/persistent.cuh"

namespace tk::gemm {

template void launch_persistent<DType::kBFloat16, Kind::kCooperative, ConvolutionForm>(
    const Queue&, int, const ConvolutionForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kPingPong, ConvolutionForm>(
    const Queue&, int, const ConvolutionForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, ConvolutionForm>(
    const Queue&, int, const ConvolutionForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kPingPong, ConvolutionForm>(
    const Queue&, int, const ConvolutionForm::Params&);
template void launch_persistent<DType::kBFloat16, Kind::kCooperative, ScaledForm>(
    const Queue&, int, const ScaledForm::Params&);
template void launch_persistent<DType::kFloat16, Kind::kCooperative, ScaledForm>(
    const Queue&, int, const ScaledForm::Params&);

}  // namespace tk::gemm
