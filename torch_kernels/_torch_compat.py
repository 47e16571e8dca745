"""Every private name of torch that the project uses, so that a release of torch breaks one file."""

import pkgutil
from typing import Any

from torch._C import DispatchKey, DispatchKeySet
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "BatchNormBase",
    "DispatchKey",
    "DispatchKeySet",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# Found at their first use, because importing the compilers takes seconds.
_PLACES = {
    "below_autograd": "torch._C._AutoDispatchBelowADInplaceOrView",
    "without_autograd": "torch._C._AutoDispatchBelowAutograd",
    "without_autocast": "torch._C._DisableAutocast",
    "without_dispatch_modes": "torch._C._DisableTorchDispatch",
    "excluding_keys": "torch._C._ExcludeDispatchKeyGuard",
    "setting_key_excluded": "torch._C._SetExcludeDispatchKeyGuard",
    "after_autograd_keyset": "torch._C._after_autograd_keyset",
    "any_requires_grad": "torch._C._any_requires_grad",
    "are_functorch_transforms_active": "torch._C._are_functorch_transforms_active",
    "top_saved_tensors_default_hooks": "torch._C._autograd._top_saved_tensors_default_hooks",
    "dispatch_has_kernel_for_dispatch_key": "torch._C._dispatch_has_kernel_for_dispatch_key",
    "dispatch_keys": "torch._C._dispatch_keys",
    "eval_frame": "torch._C._dynamo.eval_frame",
    "enter_dual_level": "torch._C._enter_dual_level",
    "functorch": "torch._C._functorch",
    "is_functorch_wrapped_tensor": "torch._C._functorch.is_functorch_wrapped_tensor",
    "is_cudnn_sdpa_enabled": "torch._C._get_cudnn_sdp_enabled",
    "is_flash_sdpa_enabled": "torch._C._get_flash_sdp_enabled",
    "is_math_sdpa_enabled": "torch._C._get_math_sdp_enabled",
    "is_efficient_sdpa_enabled": "torch._C._get_mem_efficient_sdp_enabled",
    "is_overrideable_sdpa_enabled": "torch._C._get_overrideable_sdp_enabled",
    "is_fwd_grad_enabled": "torch._C._is_fwd_grad_enabled",
    "is_jit_tracing": "torch._C._is_tracing",
    "log_api_usage_once": "torch._C._log_api_usage_once",
    "set_grad_enabled": "torch._C._set_grad_enabled",
    "InductorWrapper": "torch._TorchCompileInductorWrapper",
    "assert_async": "torch._assert_async",
    "check_size": "torch._check",
    "embedding_dense_backward": "torch._decomp.decompositions.embedding_dense_backward",
    "silu_backward": "torch._decomp.decompositions.silu_backward",
    "upsample_compute_output_size": "torch._decomp.decompositions.upsample_compute_output_size",
    "get_decompositions": "torch._decomp.get_decompositions",
    "enable_python_dispatcher": "torch._dispatch.python.enable_python_dispatcher",
    "aot_eager": "torch._dynamo.backends.debugging.aot_eager",
    "boxed_nop": "torch._dynamo.backends.debugging.boxed_nop",
    "DDPOptimizer": "torch._dynamo.backends.distributed.DDPOptimizer",
    "comptime": "torch._dynamo.comptime.comptime",
    "dynamo_config": "torch._dynamo.config",
    "skip_code": "torch._dynamo.eval_frame.skip_code",
    "dynamo_errors": "torch._dynamo.exc",
    "UserError": "torch._dynamo.exc.UserError",
    "UserErrorType": "torch._dynamo.exc.UserErrorType",
    "external_object": "torch._dynamo.graph_bytecode_inputs.get_external_object_by_index",
    "install_guard": "torch._dynamo.guards.install_guard",
    "lookup_backend": "torch._dynamo.lookup_backend",
    "maybe_mark_dynamic": "torch._dynamo.maybe_mark_dynamic",
    "ConstantSource": "torch._dynamo.source.ConstantSource",
    "GlobalStateSource": "torch._dynamo.source.GlobalStateSource",
    "get_metrics_context": "torch._dynamo.utils.get_metrics_context",
    "to_fake_tensor": "torch._dynamo.utils.to_fake_tensor",
    "foreach_copy_": "torch._foreach_copy_",
    "grouped_mm": "torch._grouped_mm",
    "CompileContext": "torch._guards.CompileContext",
    "detect_fake_mode": "torch._guards.detect_fake_mode",
    "compile_fx": "torch._inductor.compile_fx.compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx.compile_fx_inner",
    "inductor_config": "torch._inductor.config",
    "get_cpp_compiler": "torch._inductor.cpp_builder.get_cpp_compiler",
    "cuda_graph_state": "torch._inductor.cudagraph_trees.local",
    "select_decomp_table": "torch._inductor.decomposition.select_decomp_table",
    "InvalidCxxCompiler": "torch._inductor.exc.InvalidCxxCompiler",
    "view_to_reshape": "torch._inductor.fx_passes.post_grad.view_to_reshape",
    "list_mode_options": "torch._inductor.list_mode_options",
    "list_options": "torch._inductor.list_options",
    "is_builtin": "torch._library.utils.is_builtin",
    "suggest_memory_format": "torch._prims_common.suggest_memory_format",
    "maybe_get_fake_mode": "torch._subclasses.fake_tensor.maybe_get_fake_mode",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor.unset_fake_temporarily",
    "enter_autocast": "torch.amp.autocast_mode._enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode._exit_autocast",
    "is_fx_symbolic_tracing": "torch.fx._symbolic_trace.is_fx_symbolic_tracing",
    "shape_config": "torch.fx.experimental._config",
    "current_sdpa_backends": "torch.nn.attention._cur_sdpa_kernel_backends",
    "set_sdpa_backends": "torch.nn.attention._sdpa_kernel",
    "active_ddp_module": "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module",
    "onnx_capture_strategies": "torch.onnx._internal.exporter._capture_strategies",
    "onnx_dynamic_shapes": "torch.onnx._internal.exporter._dynamic_shapes",
    "onnx_flags": "torch.onnx._internal.exporter._flags",
    "onnx_call_op": "torch.onnx._internal.exporter._torchlib.ops.hop.call_op",
    "SymbolicMax": "torch.utils._sympy.functions.Max",
    "SymbolicMin": "torch.utils._sympy.functions.Min",
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, pkgutil.resolve_name(_PLACES[name]))
