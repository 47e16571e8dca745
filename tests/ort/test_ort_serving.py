"""The library's kernels in a session, and files that do not fit them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch

import ort_bridge
from tests.op_table import GELU, HALF_DTYPES, Maker, dtypes, pytorch_gelu
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.extreme_values import by_magnitude, every_value
from tests.support.gpus import why_no_hopper
from tests.support.onnx_models import ELEMENT_TYPES, cpu_session, run_session

make = onnx.helper


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
def provider(request):
    return request.param


def one_node(op_type, inputs, dtype=torch.float32, *, outputs=("out",), **attributes):
    """A node whose function only gives it a type, so that any other result is our kernel's."""
    element_type = ELEMENT_TYPES.get(dtype, dtype)
    formal = [f"formal_{index}" for index in range(len(inputs))]
    opsets = [make.make_opsetid("", 20), make.make_opsetid("torch_kernels", 1)]
    body = [make.make_node("Identity", formal[:1], [name]) for name in outputs]
    function = make.make_function(
        "torch_kernels", op_type, formal, outputs, body, opsets, [*attributes]
    )
    node = make.make_node(op_type, inputs, outputs, "culprit", domain="torch_kernels", **attributes)
    typed = [
        [make.make_tensor_value_info(name, element_type, None) for name in names if name]
        for names in (inputs, outputs)
    ]
    graph = make.make_graph([node], "one_node", *typed)
    model = make.make_model(graph, opset_imports=opsets, functions=[function], ir_version=10)
    return model.SerializeToString()


def cpu_gelu(dtype, approximate, **options):
    model = one_node("Gelu", ["x"], dtype, approximate=int(approximate))
    session = ort_bridge.create_session(model, "cpu", **options)
    return lambda x: run_session(session, [x])[0]


@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("approximate", [False, True], ids=["erf", "tanh"])
def test_the_cpu_gelu_at_every_half_value(dtype, approximate):
    ours = cpu_gelu(dtype, approximate)
    x = every_value(dtype if dtype in HALF_DTYPES else torch.float16, "cpu").to(dtype)
    *bands, special = by_magnitude(x)
    for band in bands:
        assert_matches(ours, lambda x: pytorch_gelu(x, approximate), x[band])
    # PyTorch's vectorised float32 kernel gives NaN at infinity; its others do not.
    expected = pytorch_gelu(x[special].double(), approximate).to(dtype)
    torch.testing.assert_close(ours(x[special]), expected, equal_nan=True)


@dtypes(*HALF_DTYPES)
def test_the_cpu_gelu_rounds_half_types_to_the_nearest(dtype):
    x = every_value(dtype, "cpu")
    expected = cpu_gelu(torch.float32, False)(x.float()).to(dtype)
    torch.testing.assert_close(cpu_gelu(dtype, False)(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("approximate", [False, True], ids=["erf", "tanh"])
def test_the_cpu_gelu_in_float64(approximate):
    x = torch.linspace(-9, 9, 1001, dtype=torch.float64)
    expected = pytorch_gelu(x, approximate)
    torch.testing.assert_close(cpu_gelu(x.dtype, approximate)(x), expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 16384 + 5)], ids=str)
def test_the_cpu_gelu_on_any_size_and_number_of_threads(shape):
    x = Maker("cpu", torch.float32)(*shape, scale=2)
    alone, shared = (cpu_gelu(x.dtype, False, intra_op_num_threads=count) for count in (1, 3))
    assert c_api.kernel_launched_by(lambda: alone(x)).startswith("gelu_cpu")
    assert_matches(alone, pytorch_gelu, x)
    assert torch.equal(shared(x), alone(x))


def test_a_node_is_inlined_where_the_provider_has_no_kernel(tmp_path):
    ran = {}
    for op_type, inputs in [("Gelu", ["x"]), ("Linear", ["x", "weight"])]:
        options = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / op_type)}
        session = ort_bridge.create_session(one_node(op_type, inputs), "cpu", **options)
        run_session(session, [torch.ones(2, 2)] * len(inputs))
        events = json.loads(Path(session.end_profiling()).read_text())
        ran[op_type] = {event["args"]["op_name"] for event in events if event["cat"] == "Node"}
    assert ran == {"Gelu": {"Gelu"}, "Linear": {"Identity"}}


def test_the_library_does_not_change_later_sessions_without_it():
    model, x = one_node("Gelu", ["x"]), torch.ones(3)
    assert not torch.equal(run_session(cpu_session(model, with_library=True), [x])[0], x)
    assert torch.equal(run_session(cpu_session(model), [x])[0], x)


def test_eight_threads_share_a_session(provider):
    if provider == "cpu":
        model, ours, shapes = (
            one_node("Gelu", ["x"], torch.float16),
            None,
            lambda i: [(9 * i, 4099)],
        )
    else:
        # Unaligned, so that every run needs scratch memory.
        model = one_node("Linear", ["x", "weight"], torch.float16, activation=GELU)
        ours, shapes = torch.ops.Kernels.linear, lambda i: [(300 * i, 515), (515, 515)]
    session = ort_bridge.create_session(model, provider)
    feeds = [[Maker("cpu", torch.float16, i)(*shape) for shape in shapes(i)] for i in range(1, 9)]
    start = threading.Barrier(len(feeds))

    def serve(inputs):
        start.wait()
        return [run_session(session, inputs)[0] for _ in range(20)]

    with ThreadPoolExecutor(len(feeds)) as pool:
        results = list(pool.map(serve, feeds))
    for inputs, outputs in zip(feeds, results, strict=True):
        expected = run_session(session, inputs)[0]
        assert all(torch.equal(out, expected) for out in outputs)
        if ours and why_no_hopper() is None:  # Elsewhere PyTorch rounds before the GELU.
            on_gpu = [tensor.cuda() for tensor in inputs]
            assert torch.equal(expected, ours(*on_gpu, None, None, GELU).cpu())


ONES = torch.ones(4, 4)
BAD_GELUS = {
    "flag": (one_node("Gelu", ["x"], approximate=7), [ONES], "approximate is 7"),
    "float flag": (one_node("Gelu", ["x"], approximate=1.0), [ONES], "needs to be an INT"),
    "string flag": (one_node("Gelu", ["x"], approximate="tanh"), [ONES], "needs to be an INT"),
    "int32": (one_node("Gelu", ["x"], torch.int32), [ONES.int()], "x has dtype int32, but needs"),
    "int64": (one_node("Gelu", ["x"], torch.int64), [ONES.long()], "x has dtype int64, but needs"),
    "bool": (one_node("Gelu", ["x"], torch.bool), [ONES.bool()], "x has dtype bool, but needs"),
    "uint8": (one_node("Gelu", ["x"], torch.uint8), [ONES.byte()], "x has dtype uint8, but needs"),
    "int8": (one_node("Gelu", ["x"], torch.int8), [ONES.char()], "x has dtype int8, but needs"),
    "rank": (one_node("Gelu", ["x"]), [torch.ones([1] * 17)], "x has 17 dimensions"),
    "inputs": (one_node("Gelu", ["x", "y"]), [ONES] * 2, "2 inputs"),
    "outputs": (one_node("Gelu", ["x"], outputs=["a", "b"]), [ONES], "2 outputs"),
}
BAD_PRODUCTS = {
    "activation": (one_node("Linear", ["x", "w"], activation=9), [ONES] * 2, "activation is 9"),
    "alpha": (one_node("Gemm", ["a", "b"], alpha=2), [ONES] * 2, "alpha needs to be a FLOAT"),
    "out_dtype": (one_node("Gemm", ["a", "b"], out_dtype=8), [ONES] * 2, "element type 8"),
    "output type": (
        one_node("Gemm", ["a", "b"], torch.float16, out_dtype=1),
        [ONES.half()] * 2,
        "out has dtype",
    ),
    "shape": (one_node("Linear", ["x", "w"]), [ONES, torch.ones(4, 5)], "weight has shape"),
    "bias": (one_node("Linear", ["x", "w", "b"]), [ONES, ONES, torch.ones(3)], "bias has shape"),
    "no weight": (one_node("Linear", ["x"]), [ONES], "weight"),
}


def assert_names_the_node(model, inputs, cause, device):
    with pytest.raises(Exception, match=rf"ONNXRuntimeError(?s:.*)node 'culprit'.*{cause}"):
        run_session(ort_bridge.create_session(model, device), inputs)


@pytest.mark.parametrize("name", BAD_GELUS)
def test_a_bad_node_is_an_error_that_names_it(name, provider):
    assert_names_the_node(*BAD_GELUS[name], provider)


@pytest.mark.ort_cuda
@pytest.mark.parametrize("name", BAD_PRODUCTS)
def test_a_bad_product_is_an_error_that_names_it(name):
    assert_names_the_node(*BAD_PRODUCTS[name], "cuda")


@pytest.mark.ort_cuda
def test_float32_uses_tf32_when_the_provider_does():
    x, identity = Maker("cpu", torch.float32)(256, 256), torch.eye(256)

    def product(**options):
        session = ort_bridge.create_session(one_node("Gemm", ["a", "b"]), "cuda", **options)
        return run_session(session, [x, identity])[0]

    assert torch.equal(product(use_tf32=False), x)
    assert 0 < (product() - x).abs().max() < 0.01


@pytest.mark.ort_cuda
def test_scratch_memory_is_given_back():
    # Each run takes 32 MiB for cuBLASLt.
    model = one_node("Gemm", ["a", "b"])
    session = ort_bridge.create_session(model, "cuda", gpu_mem_limit=256 * 2**20)
    assert all(run_session(session, [ONES, ONES])[0].eq(4).all() for _ in range(50))
    starved = ort_bridge.create_session(model, "cuda", gpu_mem_limit=4 * 2**20)
    with pytest.raises(Exception, match=r"node 'culprit'.*scratch"):
        run_session(starved, [ONES, ONES])
