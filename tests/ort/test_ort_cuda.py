"""Exported files on ONNX Runtime's CUDA provider."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import ort_bridge
import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.bridge_table import (
    BASIC_OPS,
    FUSED_OPS,
    NATIVE_TWIN,
    count_served,
    has_route,
    is_in_library,
)
from tests.support.onnx_models import (
    Function,
    bind_tensors,
    cpu_session,
    export_block,
    export_quietly,
    export_samples,
    kept_by_cuda_session,
    node_type_of,
    run_session,
)
from tests.support.transformer_blocks import every_block

pytestmark = [pytest.mark.ort_cuda, pytest.mark.slow]


def kernels_launched_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize(
    "op", [*BASIC_OPS, *filter(is_in_library, FUSED_OPS)], ids=lambda op: op.name
)
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("device", ["cuda"])
def test_every_sample(op, dtype, device, on_hopper, tmp_path):
    names = op.typical if op.name in NATIVE_TWIN else None
    samples = export_samples(op, dtype, tmp_path / "samples.onnx", samples=names)
    samples = samples._replace(
        feeds={name: tensor.cuda() for name, tensor in samples.feeds.items()},
        arguments=[
            [a.cuda() if torch.is_tensor(a) else a for a in args] for args in samples.arguments
        ],
    )
    session = ort_bridge.create_session(samples.path, "cuda", use_tf32=False)
    samples.assert_accurate(session)
    if not is_in_library(op) or not has_route(op, dtype, on_hopper):
        return

    served = count_served(samples.cases, samples.arguments, samples.run(session))
    ours = [name for name in kernels_launched_by(lambda: samples.run(session)) if "tk::" in name]
    assert len(ours) >= served
    # A product that goes to cuBLASLt may launch none of ours, but the core still names it.
    assert c_api.kernel_launched_by(lambda: samples.run(session))


def block(linear, x, weight, bias):
    """Our node between two of the runtime's own. The odd width makes it use scratch memory."""
    return linear(x * 2, weight, bias, x) - x


def our_block(*args):
    return block(
        lambda x, w, b, r: torch_kernels.linear(x, w, b, activation="silu", residual=r), *args
    )


def pytorch_block(*args):
    return block(lambda x, w, b, r: F.silu(F.linear(x, w, b)) + r, *args)


def block_args(rows, seed=0):
    make = Maker("cuda", torch.float16, seed)
    return make(rows, 515), make.weight(515, 515), make(515)


@pytest.fixture(scope="module")
def block_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("block") / "block.onnx"
    shapes = (({0: "rows"}, None, None),)
    export_quietly(Function(our_block), block_args(2), path, dynamic_shapes=shapes)
    return path


def bind(session, args):
    """A binding of `args` and of a new output, which is returned with it."""
    out = torch.full_like(args[0], torch.nan)
    return bind_tensors(session, args, [out]), out


def test_io_binding_at_other_batch_sizes(block_file):
    session = ort_bridge.create_session(block_file)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    for rows in (1, 7, 3000):
        binding, out = bind(session, args := block_args(rows))
        session.run_with_iobinding(binding)
        assert_matches(lambda *_, out=out: out, pytorch_block, *args)


def test_a_users_stream(block_file):
    stream = torch.cuda.Stream()
    session = ort_bridge.create_session(block_file, "cuda", user_compute_stream=stream.cuda_stream)
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    args, new_args = block_args(300), block_args(300, seed=1)
    binding, out = bind(session, args)
    session.run_with_iobinding(binding)
    # Loading the copy's kernel would wait for the GPU.
    torch._foreach_copy_(block_args(300), args)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A kernel on any other stream would overtake this wait and read the old values.
        torch.cuda._sleep(400_000_000)
        torch._foreach_copy_(args, new_args)
        session.run_with_iobinding(binding, options)
        assert not stream.query(), "the run waited for the stream"
        result = out.clone()
    stream.synchronize()
    assert_matches(lambda *_: result, pytorch_block, *new_args)


def test_a_cuda_graph_replays_with_new_values(block_file):
    session = ort_bridge.create_session(block_file, "cuda", enable_cuda_graph=True)
    binding, out = bind(session, args := block_args(300))
    for seed in range(4):
        torch._foreach_copy_(args, block_args(300, seed))
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        assert_matches(lambda *_: out, pytorch_block, *args)


def test_a_cpu_session_on_a_machine_with_a_gpu(block_file):
    args = [tensor.cpu() for tensor in block_args(5)]
    (out,) = run_session(cpu_session(block_file, with_library=True), args)
    assert_matches(lambda *_: out, pytorch_block, *args)


@every_block
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("device", ["cuda"])
def test_a_transformer_runs_our_kernels(block_type, dtype, device, on_hopper, tmp_path):
    model, path = block_type("cpu", dtype), tmp_path / "model.onnx"
    export_block(model, path)
    session, kept = kept_by_cuda_session(path)
    assert kept == list(map(node_type_of, model.rows))

    model.to(device)
    for sizes in (1, 37), (5, 131):
        inputs = model.inputs(*sizes)
        model.assert_accurate(run_session(session, inputs), inputs)
    with_products = on_hopper and dtype in HALF_DTYPES
    model.assert_our_kernels_ran(lambda: run_session(session, inputs), with_products)


@every_block
@dtypes(*HALF_DTYPES, torch.float32)
def test_a_transformer_replays_in_a_cuda_graph(block_type, dtype, tmp_path):
    model, path = block_type("cpu", dtype), tmp_path / "model.onnx"
    export_block(model, path, is_dynamic=False)
    session = ort_bridge.create_session(path, "cuda", use_tf32=False, enable_cuda_graph=True)
    model.cuda()
    inputs = model.inputs(*model.example_sizes)
    with torch.no_grad():
        outputs = [torch.full_like(out, torch.nan) for out in model(*inputs)]
    binding = bind_tensors(session, inputs, outputs)
    for seed in range(5):
        for tensor, values in zip(inputs, model.inputs(*model.example_sizes, seed), strict=True):
            tensor.copy_(values)
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        model.assert_accurate(outputs, inputs)
