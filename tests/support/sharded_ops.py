"""Checks of the ops on DTensors, each a function of a mesh that all of its ranks run."""

import collections
import contextlib
import random

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing import assert_close

import torch_kernels
from tests.op_table import GELU, NONE, OPS, SILU, Case, Maker
from tests.op_table.layers import MEAN, NO_REDUCTION, SUM
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.differentiation import as_tuple, is_floating, values_and_gradients, with_grad
from torch_kernels import _native
from torch_kernels.ops.fp8.linear import fp8_linear

ops = torch.ops.Kernels
R, P, S = Replicate(), Partial(), Shard


def spread(tensor, mesh, *placements):
    """A DTensor of the value that all ranks have in `tensor`. The terms of a sum are unequal."""
    whole = [R if placement == P else placement for placement in placements]
    shard = distribute_tensor(tensor.detach(), mesh, whole, src_data_rank=None).to_local()
    for axis, placement in enumerate(placements):
        if placement == P:
            shard = shard * (5 - mesh.size(axis) if mesh.get_local_rank(axis) == 0 else 1) / 4
    strides = torch.empty(tensor.shape, device="meta").stride()
    out = DTensor.from_local(
        shard.contiguous(), mesh, placements, shape=tensor.shape, stride=strides
    )
    return out.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def counting():
    """Yields a counter that afterwards holds the collectives by kind."""
    counts = collections.Counter()
    with CommDebugMode() as mode:
        yield counts
    for op, count in mode.get_comm_counts().items():
        counts[next(kind for kind in ("gather", "scatter", "reduce", "") if kind in str(op))] += (
            count
        )


def assert_same(sharded, whole):
    for ours, expected in zip(as_tuple(sharded), as_tuple(whole), strict=True):
        assert ours.shape == expected.shape
        assert_close(ours.full_tensor(), expected, equal_nan=True)


def _leaves(args):
    return [arg for arg in args if is_floating(arg) and arg.requires_grad]


def _gradients(outputs, args, grads, **options):
    return torch.autograd.grad(as_tuple(outputs), _leaves(args), grads, **options)


def _any_placement(tensor, mesh, draw):
    if tensor.dtype == torch.float8_e4m3fn:  # gloo cannot send it.
        return [R] * mesh.ndim
    choices = [R, *[P] * (tensor.dtype == torch.float64), *map(S, range(tensor.dim()))]
    return [draw.choice(choices) for _ in range(mesh.ndim)]


def any_placements_are_right(mesh, name, trials):
    """Whatever it takes to get there, on the samples of the table."""
    draw = random.Random(name)
    (op,) = (op for op in OPS if op.name == name)
    trains = op.differentiable and not name.startswith("_")
    for sample in op.samples:
        case = Case(op, sample)
        args = case.args("cpu", torch.float64)
        args = with_grad(args) if trains else args
        expected = as_tuple(case.ours(*args))
        grads = [torch.randn_like(out) for out in expected if trains]
        gradients = _gradients(expected, args, grads) if trains else ()
        positions = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        for trial in range(trials):
            # With one tensor in shards, all the others follow its way.
            loose = positions if trial % 2 else [draw.choice(positions)]
            sharded = list(args)
            for i in positions:
                placements = _any_placement(args[i], mesh, draw) if i in loose else [R] * mesh.ndim
                sharded[i] = spread(args[i], mesh, *placements)
            try:
                outputs = case.ours(*sharded)
                assert_same(outputs, expected)
                if trains:
                    incoming = [spread(g, mesh, *_any_placement(g, mesh, draw)) for g in grads]
                    assert_same(_gradients(outputs, sharded, incoming), gradients)
            except Exception as error:
                placements = [sharded[i].placements for i in positions]
                raise AssertionError(f"{name}, {sample}, with {placements}") from error


class Layout:
    """A call whose tensors are `(value, placement)`, and what it must give and send."""

    def __init__(self, op, make_args, outputs, forward=None, backward=None):
        self.op, self.make_args, self.outputs = op, make_args, outputs
        self.forward, self.backward = forward or {}, backward or {}

    def args(self, mesh, dtype=torch.float64):
        """The arguments for one process, and for the mesh."""
        described = self.make_args(Maker(mesh.device_type, dtype))
        whole = with_grad(arg[0] if isinstance(arg, tuple) else arg for arg in described)
        return whole, [
            spread(value, mesh, arg[1]) if isinstance(arg, tuple) else arg
            for value, arg in zip(whole, described, strict=True)
        ]


# Sequences, batches and hidden sizes are odd, so that the shards are uneven.
def _x(t, placement=R, width=16):
    return t(3, 5, width), placement


def _columns(t, size=25):
    return (t.weight(size, 16), S(0)), (t(size), S(0))


def _rows(t):
    return (t.weight(16, 25), S(1)), (t(16), R)


def _whole(t, *shape):
    return t.weight(*shape), R


def _gated(t):
    return _columns(t)[0], _columns(t)[0], _rows(t)[0]


def _qkv(t, heads, key_heads, placement, key_placement=None):
    keys = [(t(3, key_heads, 7, 16), key_placement or placement) for _ in range(2)]
    return (t(3, heads, 5, 16), placement), *keys


def _mask(t, *shape, placement=R):
    return t(*shape) > -1, placement


def _loss(t, reduction):
    targets = t.targets(24, 3, 5), S(0)
    return _x(t, S(0)), _whole(t, 24, 16), targets, _whole(t, 24), -100, reduction


def _ends(t):
    return torch.tensor([2, 2, 6], device=t.device), R


_SCATTERED = {"forward": {"scatter": 1}, "backward": {"gather": 1}}

LAYOUTS = {
    "gemm by rows": Layout(ops.gemm, lambda t: (_x(t, S(1)), _whole(t, 16, 8)), [S(1)]),
    "gemm by batch": Layout(ops.gemm, lambda t: (_x(t, S(0)), (t(3, 16, 8), S(0))), [S(0)]),
    "gemm by columns": Layout(ops.gemm, lambda t: (_x(t), (t(16, 9), S(1)), (t(9), R)), [S(2)]),
    "gemm counts c once": Layout(
        ops.gemm, lambda t: (_x(t, S(2)), (t(16, 8), S(0)), (t(5, 8), R), 0.5, 2.0), [P]
    ),
    "column-wise": Layout(ops.linear, lambda t: (_x(t), *_columns(t), None, GELU), [S(2)]),
    "row-wise": Layout(ops.linear, lambda t: (_x(t, S(2), 25), *_rows(t), _x(t), NONE), [P]),
    "row-wise, partial residual": Layout(
        ops.linear, lambda t: (_x(t, S(2), 25), *_rows(t), _x(t, P)), [P]
    ),
    "row-wise, then an activation": Layout(
        ops.linear, lambda t: (_x(t, S(2), 25), *_rows(t), _x(t), GELU), [R], {"reduce": 1}
    ),
    "row-wise, into a sharded sequence": Layout(
        ops.linear, lambda t: (_x(t, S(2), 25), *_rows(t), _x(t, S(1))), [S(1)], **_SCATTERED
    ),
    "linear by sequence": Layout(
        ops.linear,
        lambda t: (_x(t, S(1)), _whole(t, 16, 16), _whole(t, 16), _x(t, S(1)), SILU),
        [S(1)],
    ),
    "the weight stays and the input moves": Layout(
        ops.linear, lambda t: (_x(t, S(1)), _columns(t)[0], None, None, GELU), [S(2)], {"gather": 1}
    ),
    "q, k and v": Layout(
        ops.multi_linear_3,
        lambda t: (_x(t), *(_columns(t, n)[0] for n in (24, 8, 9)), _columns(t, 24)[1]),
        [S(2)] * 3,
    ),
    "q and a replicated k": Layout(
        ops.multi_linear_2, lambda t: (_x(t), _columns(t)[0], _whole(t, 8, 16)), [S(2), R]
    ),
    "multi_linear by sequence": Layout(
        ops.multi_linear_4, lambda t: (_x(t, S(1)), *[_whole(t, 8, 16)] * 4), [S(1)] * 4
    ),
    "mlp": Layout(ops.mlp, lambda t: (_x(t), *_columns(t), *_rows(t), _x(t)), [P]),
    "mlp, into a sharded sequence": Layout(
        ops.mlp, lambda t: (_x(t), *_columns(t), *_rows(t), _x(t, S(1))), [S(1)], **_SCATTERED
    ),
    "mlp by sequence": Layout(
        ops.mlp, lambda t: (_x(t, S(1)), _whole(t, 24, 16), None, _whole(t, 8, 24), None), [S(1)]
    ),
    "gated_mlp": Layout(ops.gated_mlp, lambda t: (_x(t), *_gated(t), _x(t)), [P]),
    "gated_mlp by batch": Layout(
        ops.gated_mlp, lambda t: (_x(t, S(0)), *[_whole(t, 16, 16)] * 3), [S(0)]
    ),
    "experts by columns": Layout(
        ops.grouped_gemm,
        lambda t: ((t(7, 16), R), (t(3, 16, 25), S(2)), _ends(t), (t(3, 25), R), GELU),
        [S(1)],
    ),
    "experts by rows": Layout(
        ops.grouped_gemm,
        lambda t: ((t(7, 25), S(1)), (t(3, 25, 16), S(1)), _ends(t), (t(3, 16), R)),
        [P],
    ),
    "conv2d by batch": Layout(
        ops.conv2d, lambda t: ((t(3, 5, 4, 4), S(0)), (t(7, 5, 3, 3), R), (t(7), R)), [S(0)]
    ),
    "conv2d by filters": Layout(
        ops.conv2d, lambda t: ((t(3, 5, 4, 4), R), (t(7, 5, 3, 3), S(0)), (t(7), R)), [S(1)]
    ),
    "conv2d by channels": Layout(
        ops.conv2d, lambda t: ((t(3, 5, 4, 4), S(1)), (t(7, 5, 3, 3), S(1)), (t(7), R)), [P]
    ),
    "gelu": Layout(ops.gelu, lambda t: (_x(t, S(2)),), [S(2)]),
    "gelu of a sum": Layout(ops.gelu, lambda t: (_x(t, P),), [R], {"reduce": 1}),
    "layer_norm": Layout(ops.layer_norm, lambda t: (_x(t, S(1)), *[_whole(t, 16)] * 2), [S(1)]),
    "rms_norm": Layout(ops.rms_norm, lambda t: (_x(t, S(0)), _whole(t, 5, 16), 2, 1e-6), [S(0)]),
    "add_layer_norm": Layout(
        ops.add_layer_norm, lambda t: (_x(t, S(0)), (t(1, 5, 16), R), _whole(t, 16)), [S(0)] * 2
    ),
    "add_rms_norm of a sum": Layout(
        ops.add_rms_norm,
        lambda t: (_x(t, P), _x(t, S(1)), _whole(t, 16), 1, 1e-6),
        [S(1)] * 2,
        {"scatter": 1},
    ),
    "rope by heads": Layout(
        ops.rope,
        lambda t: ((t(3, 6, 5, 16), S(1)), (t(3, 3, 5, 16), S(1)), _x(t), _x(t)),
        [S(1)] * 2,
    ),
    "rope by sequence": Layout(
        ops.rope,
        lambda t: ((t(3, 6, 5, 16), S(2)), (t(3, 1, 5, 16), S(2)), *[_whole(t, 5, 16)] * 2),
        [S(2)] * 2,
    ),
    "write_cache by heads": Layout(
        ops.write_cache,
        lambda t: ((t(3, 6, 5, 16), S(1)), (t(3, 6, 2, 16), S(1)), (torch.tensor([0, 4, 2]), R)),
        [S(1)],
    ),
    "attention by heads": Layout(
        ops.attention, lambda t: (*_qkv(t, 3, 3, S(1)), _mask(t, 3, 1, 1, 7)), [S(1)]
    ),
    "attention with a bias per head": Layout(
        ops.attention, lambda t: (*_qkv(t, 3, 3, S(1)), (t(3, 5, 7), R)), [S(1)]
    ),
    "attention by groups": Layout(
        ops.attention, lambda t: (*_qkv(t, 6, 2, S(1)), None, 0.0, True, None, True), [S(1)]
    ),
    "attention with one key head": Layout(ops.attention, lambda t: _qkv(t, 3, 1, S(1), R), [S(1)]),
    "a group is never cut": Layout(
        ops.attention,
        lambda t: (*_qkv(t, 6, 3, S(1)), None, 0.0, False, None, True),
        [R],
        {"gather": 3},
    ),
    "attention by batch": Layout(
        ops.attention,
        lambda t: (
            *(*_qkv(t, 2, 2, S(0)), _mask(t, 5, 7), 0.0, True, None, False),
            (torch.tensor([7, 2, 4], device=t.device), R),
        ),
        [S(0)],
    ),
    "attention by queries": Layout(
        ops.attention, lambda t: (*_qkv(t, 2, 2, S(2), R), _mask(t, 5, 7)), [S(2)]
    ),
    "flash_attention": Layout(ops.flash_attention, lambda t: _qkv(t, 4, 2, S(1)), [S(1)]),
    "multi_head_attention": Layout(
        ops.multi_head_attention, lambda t: (*[_x(t, S(2), 32)] * 3, 2, 2), [S(2)]
    ),
    "each row's loss": Layout(ops.linear_cross_entropy, lambda t: _loss(t, NO_REDUCTION), [S(0)]),
    "summed loss": Layout(ops.linear_cross_entropy, lambda t: _loss(t, SUM), [P]),
    "mean loss": Layout(ops.linear_cross_entropy, lambda t: _loss(t, MEAN), [R], {"reduce": 2}),
}


def incoming_for(outputs, grads):
    """`grads` as the next op would send them."""
    return [
        spread(grad, out.device_mesh, R if out.placements[0] == P else out.placements[0])
        for out, grad in zip(as_tuple(outputs), grads, strict=True)
    ]


def layout_holds(mesh, name):
    layout = LAYOUTS[name]
    whole, sharded = layout.args(mesh)
    expected = as_tuple(layout.op(*whole))
    with counting() as forward:
        outputs = as_tuple(layout.op(*sharded))
    assert_same(outputs, expected)
    assert [out.placements[0] for out in outputs] == layout.outputs
    assert forward == layout.forward, forward

    grads = [torch.randn_like(out) for out in expected]
    incoming = incoming_for(outputs, grads)
    with counting() as backward:
        gradients = _gradients(outputs, sharded, incoming)
    assert_same(gradients, _gradients(expected, whole, grads))
    assert backward == layout.backward, backward

    with torch.inference_mode():
        _, sharded = layout.args(mesh)
        assert_same(layout.op(*sharded), expected)


def is_accurate_in_bfloat16(mesh, name, kernel=""):
    """As accurate as unfused PyTorch in one process, after a forward pass on `kernel`."""
    layout = LAYOUTS[name]
    (pytorch,) = (op.pytorch for op in OPS if getattr(ops, op.name) is layout.op)
    whole, sharded = layout.args(mesh, torch.bfloat16)
    theirs, grads = values_and_gradients(pytorch, whole)
    exact, _ = values_and_gradients(pytorch, map(to_float64, whole), [*map(to_float64, grads)])

    _native.record_kernel("")
    outputs = as_tuple(layout.op(*sharded))
    assert _native.last_kernel().startswith(kernel), f"{name} ran {_native.last_kernel()!r}"
    ours = *outputs, *_gradients(outputs, sharded, incoming_for(outputs, grads))
    assert_accurate([x.detach().full_tensor() for x in ours], theirs, exact, name)


def second_order_is_right(mesh, name):
    def penalty_gradients(args):
        squares = sum(out.square().sum() for out in as_tuple(LAYOUTS[name].op(*args)))
        gradients = _gradients(squares, args, None, create_graph=True)
        return _gradients(sum(g.square().sum() for g in gradients), args, None)

    whole, sharded = LAYOUTS[name].args(mesh)
    assert_same(penalty_gradients(sharded), penalty_gradients(whole))


def compiles(mesh, name):
    layout = LAYOUTS[name]
    whole, sharded = layout.args(mesh)
    expected = as_tuple(layout.op(*whole))
    compiled = torch.compile(layout.op, backend="aot_eager", fullgraph=True)
    outputs = compiled(*sharded)
    assert_same(outputs, expected)
    grads = [torch.randn_like(out) for out in expected]
    gradients = _gradients(outputs, sharded, incoming_for(outputs, grads))
    assert_same(gradients, _gradients(expected, whole, grads))
    with torch.inference_mode():
        assert_same(compiled(*sharded), expected)


def autocast_gives_the_unsharded_dtypes(mesh):
    whole, sharded = LAYOUTS["column-wise"].args(mesh, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        expected, out = ops.linear(*whole), ops.linear(*sharded)
    assert expected.dtype == torch.bfloat16
    assert_same(out, expected)
    out.sum().backward()
    assert [leaf.grad.dtype for leaf in _leaves(sharded)] == [torch.float32] * 3


def dropout_keeps_replicas_equal(mesh):
    q = torch.randn(3, 2, 32, 8, dtype=torch.float64)
    torch.manual_seed(mesh.get_local_rank())
    for placement, collectives in ((S(1), {}), (R, {"gather": 1})):
        x, v = spread(q, mesh, placement), spread(torch.ones_like(q), mesh, placement)
        with counting() as counts:
            out = torch_kernels.attention(x * 0, x, v.requires_grad_(), dropout_p=0.5)
        assert (out.placements, counts) == ((placement,), collectives)
        kept = out.full_tensor()
        assert kept.std() > 0.1
        # The output is linear in v, so this holds only if both passes dropped the same weights.
        (grad,) = torch.autograd.grad(out.sum(), v)
        assert_close(grad.full_tensor().sum(), kept.sum())
        first, second = DTensor.from_local(kept.detach()[None], mesh, [S(0)]).full_tensor()
        assert torch.equal(first, second)


def heads_merge_as_a_view(mesh):
    """With one head per rank, a shard's strides do not tell where the heads lie."""
    x = torch.randn(3, 5, 32, dtype=torch.float64)

    def attend(x):
        heads = x.view(3, 5, 2, 16).transpose(1, 2)
        return torch_kernels.attention(heads, heads, heads).transpose(1, 2).view(3, 5, 32)

    assert_same(attend(spread(x, mesh, S(2))), attend(x))


def batch_norm_sees_the_whole_batch(mesh):
    make = Maker("cpu", torch.float64)
    x, weight = with_grad((make(3, 5, 4), make(5)))
    for training, dim, sent in ((True, 0, {"gather": 1}), (True, 1, {}), (False, 0, {})):
        whole = x, make(5), make(5).abs(), weight
        sharded = spread(x, mesh, S(dim)), *(spread(v, mesh, S(0) if dim else R) for v in whole[1:])
        sharded = sharded[0], sharded[1].clone(), sharded[2].clone(), sharded[3]
        with counting() as counts:
            out = torch_kernels.batch_norm(*sharded, training=training)
        assert counts == sent
        expected = torch.nn.functional.batch_norm(*whole, training=training)
        assert_same((out, *sharded[1:3]), (expected, *whole[1:3]))
        grads = [make.like(x)]
        gradients = _gradients(out, sharded, incoming_for(out, grads))
        assert_same(gradients, _gradients(expected, whole, grads))


def fp8_products_send_nothing(mesh):
    make = Maker("cpu", torch.float32)
    x, weight, bias = make(3, 5, 16), make(9, 16), make(9)
    for placements, expected in (((S(1), R, R), S(1)), ((R, S(0), S(0)), S(2))):
        sharded = [spread(t, mesh, p) for t, p in zip((x, weight, bias), placements, strict=True)]
        with counting() as counts:
            out = fp8_linear(*sharded)
        assert (out.placements, counts) == ((expected,), {})
        assert_same(out, fp8_linear(x, weight, bias))

    # One scale is that of all ranks' values.
    (a, scale_a), (b, scale_b) = (ops.quantize(t, False) for t in (x, weight))
    assert_same(ops.quantize(spread(x, mesh, S(0)), False)[1], scale_a)
    rest = [spread(t, mesh, R) for t in (scale_a, scale_b, bias)]
    operands = spread(a, mesh, S(2)), spread(b.T, mesh, S(0))
    out = ops.scaled_gemm(*operands, *rest, torch.float32)
    assert out.placements == (P,)
    assert_same(out, ops.scaled_gemm(a, b.T, scale_a, scale_b, bias, torch.float32))


def unused_outputs_leave_no_gradient(mesh):
    _, (x, used, unused) = LAYOUTS["q and a replicated k"].args(mesh)
    torch_kernels.multi_linear(x, [used, unused])[0].sum().backward()
    assert used.grad.placements == used.placements
    assert unused.grad is None


def modified_saved_tensors_are_noticed(mesh):
    def run(activation):
        _, (x, weight, *_) = LAYOUTS["column-wise"].args(mesh)
        x = x.clone()
        return x, torch_kernels.linear(x, weight, activation=activation)

    for activation, modified in ((None, 0), ("relu", 1)):
        tensors = run(activation)
        tensors[modified].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            tensors[1].sum().backward()
    run(None)[1].mul_(2).sum().backward()  # This output is not saved.


def bad_calls_fail_on_every_rank(mesh):
    def ones(*shape, placement=R):
        return spread(torch.ones(shape), mesh, placement)

    # In each of these, the first rank's shards would fit together.
    with pytest.raises(RuntimeError, match="linear: weight has shape"):
        torch_kernels.linear(ones(4, 5, placement=S(1)), ones(3, 6, placement=S(1)))
    with pytest.raises(RuntimeError, match="gemm: c has shape"):
        torch_kernels.gemm(ones(1, 4, 5), ones(1, 5, 3), ones(2, 4, 3, placement=S(0)))
    keys = ones(1, 2, 3, 8, placement=S(1))
    with pytest.raises(RuntimeError, match="attention: k has"):
        torch_kernels.attention(ones(1, 4, 3, 8, placement=S(1)), keys, keys)

    with pytest.raises(RuntimeError, match="linear: x is a plain tensor"):
        torch_kernels.linear(torch.ones(4, 5), ones(3, 5, placement=S(0)))
    with implicit_replication():
        out = torch_kernels.linear(torch.ones(4, 5), ones(3, 5, placement=S(0)))
    assert_same(out, torch.full((4, 3), 5.0))
