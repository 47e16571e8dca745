// Finds a product's form, has its parts describe it, and launches the planned tile's kernel.
#include "kernels/gemm/sm90/forms/blocks.cuh"
#include "kernels/gemm/sm90/forms/convolution.cuh"
#include "kernels/gemm/sm90/forms/expert_gate.cuh"
#include "kernels/gemm/sm90/forms/gate.cuh"
#include "kernels/gemm/sm90/forms/gradient.cuh"
#include "kernels/gemm/sm90/forms/grouped.cuh"
#include "kernels/gemm/sm90/forms/joined.cuh"
#include "kernels/gemm/sm90/forms/normed.cuh"
#include "kernels/gemm/sm90/forms/plain.cuh"
#include "kernels/gemm/sm90/forms/scaled.cuh"
#include "kernels/gemm/sm90/forms/transposed.cuh"
#include "kernels/gemm/sm90/skinny.cuh"

namespace tk::gemm {
namespace {

// Calls function(form, launch).
template <class Function>
void with_form(const Device& device, const FusedGemm& gemm, const GemmOptions& options,
               Function&& function) {
  Launch launch(device, gemm, options);
  const auto with = [&](auto form) {
    using Operands = typename decltype(form)::Operands;
    if (Operands::kMayBeCopied) launch.find_sources(Operands::kA, Operands::kB);
    function(form, launch);
  };
  switch (gemm.fusion) {
    case Fusion::kNone:
      if (launch.config().transposed) return with(TransposedForm{});
      return gemm.is_in_blocks ? with(BlockForm{}) : with(PlainForm{});
    case Fusion::kSharedInput:
    case Fusion::kSharedOutput:
      return with(JoinedForm{});
    case Fusion::kGate:
      return gemm.is_in_blocks ? with(BlockGateForm{}) : with(GateForm{});
    case Fusion::kActivationGradient:
      return with(ActivationGradientForm{});
    case Fusion::kGateGradient:
      return with(GateGradientForm{});
    case Fusion::kGroupedRows:
      return gemm.is_in_blocks ? with(BlockRowsForm{}) : with(GroupedRowsForm{});
    case Fusion::kGroupedDepth:
      return gemm.is_in_blocks ? with(BlockDepthForm{}) : with(GroupedDepthForm{});
    case Fusion::kScaled:
      return with(ScaledForm{});
    case Fusion::kConvolution:
      return with(ConvolutionForm{});
    case Fusion::kExpertGate:
      return with(ExpertGateForm{});
    case Fusion::kNorm:
      return with(NormForm{});
    case Fusion::kHidden:
      return with(BlockHiddenForm{});
  }
}

template <class Form>
void run_skinny(const Queue& queue, Launch& launch) {
  typename Form::Operands::ForSkinny params{};
  launch.describe_problem(params);
  Form::Operands::describe(params, launch);
  params.clipped_bytes = launch.clipped_bytes;
  params.order = {launch.plan.extents, launch.config()};
  params.k_blocks = ceil_div(launch.first.k, kBlockK);
  params.splits = Divisor(launch.config().splits);
  launch_skinny(queue, launch.first.a.dtype, launch.config().tile_index, params);
}

template <class Form, Kind kKind>
void run_persistent(const Queue& queue, Launch& launch) {
  typename Form::Params params{};
  launch.describe_problem(params);
  Form::Operands::describe(params, launch);
  params.clipped_bytes = launch.clipped_bytes;
  Form::Scheduler::describe(params, launch);
  Form::Epilogue::describe(params, launch);
  const int tile = launch.config().tile_index;
  if (Form::Operands::half_type(launch.first) == DType::kFloat16) {
    launch_persistent<DType::kFloat16, kKind, Form>(queue, tile, params);
  } else {
    launch_persistent<DType::kBFloat16, kKind, Form>(queue, tile, params);
  }
}

template <class Form, Kind kKind>
void run_if_planned(const Queue& queue, Launch& launch) {
  if constexpr (is_built(kKind, Form::kBit)) {
    if (launch.tile().kind != kKind) return;
    if constexpr (kKind == Kind::kSkinny) {
      run_skinny<Form>(queue, launch);
    } else {
      run_persistent<Form, kKind>(queue, launch);
    }
  }
}

size_t scratch_bytes(const Device& device, const FusedGemm& gemm, const GemmOptions& options) {
  size_t bytes = 0;
  with_form(device, gemm, options, [&](auto, Launch& launch) { bytes = launch.scratch_bytes(); });
  return bytes;
}

const char* run(const Queue& queue, const FusedGemm& gemm, const GemmOptions& options,
                void* scratch) {
  const char* name = nullptr;
  with_form(queue.device, gemm, options, [&](auto form, Launch& launch) {
    launch.start(queue, scratch);
    run_if_planned<decltype(form), Kind::kSkinny>(queue, launch);
    run_if_planned<decltype(form), Kind::kCooperative>(queue, launch);
    run_if_planned<decltype(form), Kind::kPingPong>(queue, launch);
    name = launch.plan.name;
  });
  return name;
}

}  // namespace
}  // namespace tk::gemm

const tk::GemmBackend tk::kHopperGemm{gemm::scratch_bytes, gemm::run};
