"""What the op table does not check of the rotary embedding."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.rope import projected, pytorch_rope, pytorch_rope_backward, tables
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import RecordOps, assert_trains_alike, our_backward, with_grad
from torch_kernels.nn._rope import RotaryEmbedding
from torch_kernels.ops.rope import rope


def llama_args(device, dtype=torch.bfloat16, batch=2, seq=7, table_dtype=None):
    make = Maker(device, dtype)
    return *projected(make, batch, 6, 2, seq, 32), *tables(make, 1, seq, 32, dtype=table_dtype)


@pytest.mark.parametrize(
    ("interleaved", "expected"),
    [(False, [-14, -20, 16, 32, 5]), (True, [-9, 10, -19, 40, 5])],
)
def test_a_row_worked_out_by_hand(interleaved, expected, device):
    x = torch.arange(1.0, 6.0, device=device).view(1, 1, 1, 5)
    cos, sin = torch.arange(1.0, 9.0, device=device).view(2, 1, 4)
    q, k = rope(x, -x, cos, sin, interleaved)
    assert q.flatten().tolist() == (-k).flatten().tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "head_size", "rotated", "kernel"),
    [
        (torch.bfloat16, torch.bfloat16, 128, 128, "vectorised"),
        (torch.float16, torch.float32, 88, 48, "vectorised"),
        (torch.float32, torch.float32, 20, 8, "vectorised"),
        (torch.bfloat16, torch.float32, 80, 20, "paired"),
        (torch.float16, torch.float16, 30, 24, "paired"),
        (torch.bfloat16, torch.bfloat16, 13, 6, "scalar"),
        (torch.float32, torch.bfloat16, 16, 16, "scalar"),
        (torch.float16, torch.float64, 16, 16, "scalar"),
    ],
    ids=str,
)
def test_every_kernel_with_any_number_of_heads(dtype, table_dtype, head_size, rotated, kernel):
    make = Maker("cuda", dtype)
    cos, sin = tables(make, 2, 37, rotated, dtype=table_dtype)
    for heads, interleaved in itertools.product([(32, 8), (7, 1), (5, 3), (2, 13)], [False, True]):
        args = *projected(make, 2, *heads, 37, head_size), cos, sin, interleaved
        for name, pytorch in (("rope", pytorch_rope), ("_rope_backward", pytorch_rope_backward)):
            assert_matches(lambda *args, name=name: c_api.run(name, *args), pytorch, *args)
        assert c_api.kernel_launched_by(lambda args=args: rope(*args)) == f"rope {kernel}"


def test_outputs_keep_any_order_of_dimensions(device):
    make = Maker(device, torch.float32)
    cos, sin = tables(make, 4, 2)
    for order in itertools.permutations(range(4)):
        dense = make(4, 4, 4, 4).permute(order)
        args = dense, make(8, 8, 8, 8).permute(order)[::2, :4, 4:, 1:5], cos, sin
        assert_matches(rope, pytorch_rope, *args)
        for outputs in (rope(*args), rope(*(arg.to("meta") for arg in args))):
            assert [out.stride() for out in outputs] == [dense.stride()] * 2


@pytest.mark.parametrize("rotated", [0, 16])
def test_other_features_pass_through_whatever_they_hold(rotated, device):
    make = Maker(device, torch.bfloat16)
    q, k = projected(make, 1, 4, 2, 3, 24)
    q[..., 16], k[..., 23], q[0, 1, 2, 3] = float("inf"), float("nan"), float("nan")
    args = q, k, *tables(make, 3, rotated)
    assert_matches(rope, pytorch_rope, *args)
    for out, x in zip(rope(*args), (q, k), strict=True):
        torch.testing.assert_close(
            out[..., rotated:], x[..., rotated:], rtol=0, atol=0, equal_nan=True
        )


def test_more_rows_than_a_grid_dimension(device):
    make = Maker(device, torch.bfloat16)
    assert_matches(rope, pytorch_rope, *projected(make, 70000, 2, 1, 1, 2), *tables(make, 1, 2))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("heads", "seq", "head_size"),
    [(32, 2**19 + 3, 128), (1, 2**24 + 3, 129)],
    ids=["vectorised", "more_threads_than_one_launch"],
)
def test_more_than_2_to_the_31_elements(heads, seq, head_size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    options = {"device": "cuda", "dtype": torch.bfloat16}
    q, k = (torch.randn(1, seq, n, head_size, **options).transpose(1, 2) for n in (heads, 1))
    cos, sin = torch.randn(2, seq, 16, **options)
    outputs = rope(q, k, cos, sin)
    for rows in (slice(8), slice(seq // 2 - 4, seq // 2 + 4), slice(-8, None)):
        args = q[:, :, rows], k[:, :, rows], cos[rows], sin[rows]
        exact = pytorch_rope(*map(to_float64, args))
        assert_accurate([out[:, :, rows] for out in outputs], pytorch_rope(*args), exact)


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("autocast_dtype", HALF_DTYPES, ids=str)
def test_autocast_changes_no_dtype(dtype, autocast_dtype, device):
    args = llama_args(device, dtype, table_dtype=torch.float32)
    under_autocast = torch.autocast(device, autocast_dtype)(rope)
    assert [out.dtype for out in under_autocast(*args)] == [dtype] * 2
    with our_backward(device):
        assert_trains_alike(under_autocast, pytorch_rope, *args)


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)], ids=str)
def test_backward_is_one_call_that_needs_only_the_tables(trained, device):
    q, k, cos, sin = llama_args(device)
    leaves = [x.requires_grad_() for x, train in zip((q, k), trained, strict=True) if train]
    with RecordOps():
        outputs = rope(q, k, cos, sin)
    assert tuple(out.requires_grad for out in outputs) == trained
    outputs = [out for out in outputs if out.requires_grad]
    assert [saved.shape for saved in outputs[0].grad_fn.saved_tensors] == [cos.shape] * 2
    grads = [torch.randn_like(out) for out in outputs]
    with RecordOps() as record:
        found = torch.autograd.grad(outputs, leaves, grads)
    assert record.computing() == ["Kernels::_rope_backward"]
    for gradient, grad, leaf in zip(found, grads, leaves, strict=True):
        args = grad, grad, cos, sin
        exact = pytorch_rope_backward(*map(to_float64, args))[0]
        assert_accurate(gradient, pytorch_rope_backward(*args)[0], exact)
        assert gradient.stride() == leaf.stride()


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_adds_nothing_to_the_gradients(used, device):
    def one_output(function):
        return lambda x, cos, sin: function(x, 2 * x, cos, sin)[used]

    with our_backward(device):
        assert_trains_alike(one_output(rope), one_output(pytorch_rope), *llama_args(device)[1:])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_and_repeated_backward_give_the_same_bits(use_reentrant, device):
    def block(q, k, cos, sin):
        new_q, new_k = rope(q, k, cos, sin)
        return torch.cat((new_q + q, new_k + k), 1)

    plain, checkpointed = with_grad(llama_args(device)), with_grad(llama_args(device))
    with our_backward(device):
        out = block(*plain)
        grad = torch.randn_like(out)
        first = torch.autograd.grad(out, plain, grad, retain_graph=True)
        second = torch.autograd.grad(out, plain, grad)
        checkpoint(block, *checkpointed, use_reentrant=use_reentrant).backward(grad)
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, first, (arg.grad for arg in checkpointed)))


def test_ten_sizes_make_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(rope, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_trains_alike(compiled, pytorch_rope, *llama_args(device, batch=3, seq=9))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in range(4, 13):
            args = llama_args(device, batch=size, seq=size + 3)
            assert_trains_alike(compiled, pytorch_rope, *args)


X = (2, 4, 5, 8)
BAD_SHAPES = {
    "odd size": ((X, X, (5, 3), (5, 3)), "cos has 3 features"),
    "too wide": ((X, X, (5, 10), (5, 10)), "cos has 10 features.* at most 8"),
    "other length": ((X, X, (6, 8), (6, 8)), r"cos has shape \[6, 8\].* q,"),
    "heads for batch": ((X, X, (4, 5, 8), (4, 5, 8)), r"cos has shape \[4, 5, 8\]"),
    "widens k": ((X, (2, 4, 1, 8), (5, 8), (5, 8)), r"cos has shape \[5, 8\].* k,"),
    "sin": ((X, X, (5, 8), (1, 8)), r"sin has shape \[1, 8\]"),
    "scalar table": ((X, X, (), ()), r"cos has shape \[\]"),
    "narrow k": ((X, (2, 4, 5, 6), (5, 8), (5, 8)), "k has shape .* 8 features"),
}


@pytest.mark.parametrize("name", BAD_SHAPES)
def test_bad_shapes_are_explained(name, device):
    shapes, message = BAD_SHAPES[name]
    for place, words in ((device, message), ("meta", "cos and sin have shapes")):
        with pytest.raises(RuntimeError, match=f"rope: {words}"):
            rope(*(torch.ones(shape, device=place) for shape in shapes))


def test_bad_dtypes_and_sizes_are_explained(device):
    q, k, cos, sin = llama_args(device)
    with pytest.raises(RuntimeError, match="rope: k has dtype float32, but needs bfloat16"):
        rope(q, k.float(), cos, sin)
    with pytest.raises(RuntimeError, match="rope: sin has dtype float32, but needs bfloat16"):
        rope(q, k, cos, sin.float())
    wide = q.new_ones(1).expand(2**30 + 2)
    with pytest.raises(RuntimeError, match=r"rope: q has 1073741826 features.* 2\^30"):
        rope(wide, wide, cos[0, 0], sin[0, 0])


@pytest.mark.gpu
def test_tables_on_the_cpu_are_an_error():
    q, k, cos, sin = llama_args("cuda")
    with pytest.raises(RuntimeError, match=r"(?i)rope.*(device|cpu)"):
        rope(q, k, cos.cpu(), sin.cpu())


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_module_multiplies_pairs_by_complex_phases(interleaved, device):
    module = RotaryEmbedding(8, 500.0, interleaved=interleaved).half()
    q, k = projected(Maker(device, torch.float32), 2, 3, 1, 5, 12)
    positions = torch.tensor([[0, 1, 2, 3, 4], [9, 3, 3, 0, 7]], device=device)
    angles = positions[:, None, :, None] * 500.0 ** -(torch.arange(4, device=device) / 4)

    def as_complex(x):
        real, imaginary = (x[..., 0:8:2], x[..., 1:8:2]) if interleaved else x[..., :8].chunk(2, -1)
        return torch.complex(real, imaginary)

    for out, by_default, x in zip(module(q, k, positions), module(q, k), (q, k), strict=True):
        torch.testing.assert_close(as_complex(out), as_complex(x) * (1j * angles).exp())
        assert torch.equal(out[0], by_default[0])
    assert not module.state_dict()
    with pytest.raises(ValueError, match="RotaryEmbedding: dim is 7"):
        RotaryEmbedding(7)
