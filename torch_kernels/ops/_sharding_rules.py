"""The sharding rule of each row. Integers label the dimensions that count rows.

A rule sees global shapes, before the op has checked them. It must leave a bad call bad.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from torch_kernels.ops._attention import Call
from torch_kernels.ops._channels import has_inner_channels
from torch_kernels.ops._cross_entropy import MEAN, NO_REDUCTION, SUM, is_counted, wide_dtype
from torch_kernels.ops._layer import with_residual
from torch_kernels.ops._multi_head_attention import merge_heads, split_call
from torch_kernels.ops._sharding import RULES
from torch_kernels.ops._sharding_call import run_on_shards
from torch_kernels.ops._sharding_plan import Label, Labels, Rule
from torch_kernels.ops.activation import GELU, NONE, SILU, activate
from torch_kernels.ops.conv import ConvCall

_ops = torch.ops.Kernels
_MakeRule = Callable[..., Rule]


def _rule(*names: str) -> Callable[[_MakeRule], _MakeRule]:
    def record(make_rule: _MakeRule) -> _MakeRule:
        RULES.update(dict.fromkeys(names, make_rule))
        return make_rule

    return record


def _rows(x: Tensor, features: int = 1) -> Labels:
    return tuple(range(x.dim() - max(features, 0)))


def _broadcast(tensor: Tensor | None, labels: Labels) -> Labels:
    """The labels of a tensor that broadcasts to `labels`. Every rank needs a size of 1 whole."""
    pairs = zip(reversed(() if tensor is None else tensor.shape), reversed(labels), strict=False)
    return tuple(None if size == 1 else label for size, label in pairs)[::-1]


def _each(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """A pointwise `function` of DTensors that broadcast to x. Partial sums are added up first."""
    dims = _rows(x, 0)
    rule = Rule([dims, *(_broadcast(other, dims) for other in others)], [dims], dims)
    out: Tensor = run_on_shards(function, lambda *args: rule, (x, *others))
    return out


@_rule("gemm")
def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *options: Any) -> Rule:
    batch = tuple(range(max(a.dim(), b.dim()) - 2))
    m, n = ("m",) * (a.dim() > 1), ("n",) * (b.dim() > 1)
    a_batch, b_batch = (_broadcast(x, (*batch, None, None))[:-2] for x in (a, b))
    out = *batch, *m, *n
    return Rule(
        [(*a_batch, *m, "k"), (*b_batch, "k", *n), _broadcast(c, out)],
        [out],
        ways=[*n, "k", *(label for label in batch if label in a_batch + b_batch), *m],
        summed=["k"],
        addends=[2],
    )


@_rule("linear")
def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: int = NONE,
) -> Rule:
    def unfused() -> Tensor:
        out: Tensor = _ops.linear(x, weight, bias)
        if activation != NONE:
            out = _each(lambda shard: activate(shard, activation), out)
        return out if residual is None else _each(with_residual, out, residual)

    rows, n = _rows(x), ("n",) * (weight.dim() > 1)
    out = *rows, *n
    return Rule(
        [(*rows, "k"), (*n, "k"), _broadcast(bias, out), _broadcast(residual, out)],
        [out],
        # An activation needs the whole sum.
        ways=[*n, *["k"] * (activation == NONE), *rows],
        summed=["k"],
        addends=[2, 3],
        unfused=None if activation == NONE and residual is None else unfused,
    )


@_rule("_linear_forward")
def _linear_forward(*args: Any) -> Rule:
    rule = _linear(*args)
    return rule._replace(outputs=[*rule.outputs] * 2, unfused=None)


@_rule("_linear_weight_backward")
def _weight_backward(grad: Tensor, x: Tensor, transposed: bool) -> Rule:
    rows = _rows(x)
    return Rule([(*rows, "n"), (*rows, "k")], [("n", "k"), ("n",)], ["n", "k", *rows], summed=rows)


@_rule("grouped_gemm", "_grouped_gemm_forward")
def _grouped_gemm(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None = None, activation: int = NONE
) -> Rule:
    # The offsets count all the rows and all the groups, so neither is split.
    return Rule(
        [(None, "k"), ("k", "n"), (), ("n",)],
        [("n",), ("n",)],
        ways=["n", *["k"] * (activation == NONE)],
        summed=["k"],
        addends=[3],
    )


@_rule("_grouped_gemm_weight_backward")
def _grouped_weight_backward(a: Tensor, grad: Tensor, offsets: Tensor, transposed: bool) -> Rule:
    return Rule([("k",), ("n",)], [("k", "n")], ["n", "k"])


@_rule("scaled_gemm")
def _scaled_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Rule:
    rows = _rows(a)
    scales = _broadcast(scale_a, (*rows, None)), _broadcast(scale_b, ("n",))
    return Rule(
        [(*rows, "k"), ("k", "n"), *scales, ("n",)],
        [(*rows, "n")],
        ways=["n", "k", *rows],
        summed=["k"],
        addends=[4],
    )


@_rule("quantize")
def _quantize(x: Tensor, per_row: bool = True) -> Rule:
    labels = *_rows(x), None
    return Rule([labels], [labels, labels], _rows(x)) if per_row else Rule()


@_rule("conv2d")
def _conv2d(*args: Any) -> Rule:
    call = ConvCall(*args)
    out = "batch", "n", None, None
    # Blocks of channels would have to be split along with `groups`, which is not a tensor.
    channels = ["n", *["k"] * (call.activation == NONE)] if call.groups == 1 else []
    inputs: list[Labels] = [("batch", "k", None, None), ("n", "k", None, None), ("n",)]
    like = call.x if suggest_memory_format(call.x) == torch.channels_last else call.weight
    return Rule(
        [*inputs, _broadcast(call.residual, out)],
        [out],
        ways=[*channels, "batch"],
        summed=["k"],
        addends=[2, 3],
        layouts=[like if call.is_channels_last else None],
    )


def _batch_dims(x: Tensor) -> tuple[Labels, Tensor | None]:
    """The labels of a batch norm's input, and the layout of a tensor that is made from it."""
    labels = tuple("channels" if dim == 1 else dim for dim in range(x.dim()))
    return labels, x if has_inner_channels(x) else None


@_rule("batch_norm")
def _batch_norm(x: Tensor, *rest: Any) -> Rule:
    dims, like = _batch_dims(x)
    return Rule([dims, *[("channels",)] * 4], [dims], dims, layouts=[like])


@_rule("_batch_norm_training")
def _batch_norm_training(x: Tensor, running_mean: Tensor | None, *rest: Any) -> Rule:
    # Statistics are those of the whole batch, so only the channels are split.
    (dims, like), vector = _batch_dims(x), ("channels",)
    running = None if running_mean is None else vector
    outputs = [dims, vector, running, running]
    return Rule([dims, *[vector] * 4], outputs, vector, layouts=[like, None, None, None])


@_rule("_batch_norm_backward")
def _batch_norm_backward(
    grad: Tensor, x: Tensor, statistics: Tensor, weight: Any, bias: Any, *options: Any
) -> Rule:
    (dims, like), vector = _batch_dims(x), ("channels",)
    outputs = [
        dims if options[-1] else None,
        *(None if p is None else vector for p in (weight, bias)),
    ]
    return Rule([dims, dims, *[vector] * 3], outputs, vector, layouts=[like, None, None])


def _multi_linear(count: int, x: Any, *parameters: Any) -> Rule:
    def unfused() -> tuple[Tensor, ...]:
        layers = [parameters[i::count] for i in range(count)]
        kinds = {tuple(p.placements for p in layer if p is not None) for layer in layers}
        if x.device_mesh.ndim == 1 or len(kinds) == 1 or not torch.is_grad_enabled():
            return tuple(_ops.linear(x, *layer) for layer in layers)
        # DTensor cannot add gradients that are Partial and sharded along opposite dimensions of
        # the mesh. Through this, each arrives in the placements of x.
        return tuple(
            _ops.linear(x.redistribute(placements=x.placements), *layer) for layer in layers
        )

    rows, columns = _rows(x), tuple(f"n{i}" for i in range(count))
    return Rule(
        [(*rows, "k"), *((n, "k") for n in columns), *((n,) for n in columns)],
        [(*rows, n) for n in columns],
        ways=[columns, "k", *rows],
        summed=["k"],
        addends=range(1 + count, 1 + 2 * count),
        unfused=unfused,
    )


RULES.update({f"multi_linear_{n}": functools.partial(_multi_linear, n) for n in (2, 3, 4)})


@_rule("_multi_linear_backward")
def _multi_linear_backward(grad: Tensor, *rest: Any) -> Rule:
    # Every product must become a partial sum, or none.
    rows, columns = _rows(grad), tuple(f"n{i}" for i, x in enumerate(rest[::2]) if x is not None)
    inputs = [labels for i in range(4) for labels in ((*rows, f"n{i}"), (f"n{i}", "k"))]
    return Rule(inputs, [(*rows, "k")], [columns, "k", *rows], summed=columns, grouped=columns)


def _two_layers(
    x: Tensor, parameters: list[Labels], residual: Tensor | None, unfused: Callable[[], Tensor]
) -> Rule:
    rows = _rows(x)
    return Rule(
        [(*rows, None), *parameters, _broadcast(residual, (*rows, "n"))],
        [(*rows, "n"), (*rows, "hidden")],  # The second is that of the `_forward` row.
        ways=["hidden", "n", *rows],
        summed=["hidden"],
        unfused=unfused,
    )


@_rule("mlp")
def _mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    residual: Tensor | None = None,
    activation: int = GELU,
) -> Rule:
    def unfused() -> Any:
        if residual is not None:
            return _each(with_residual, _ops.mlp(x, w1, b1, w2, b2, None, activation), residual)
        return _ops.linear(_ops.linear(x, w1, b1, None, activation), w2, b2)

    parameters: list[Labels] = [("hidden", None), ("hidden",), ("n", "hidden"), ("n",)]
    return _two_layers(x, parameters, residual, unfused)._replace(addends=[4, 5])


@_rule("gated_mlp")
def _gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    residual: Tensor | None = None,
    activation: int = SILU,
) -> Rule:
    def unfused() -> Any:
        if residual is not None:
            out = _ops.gated_mlp(x, w_gate, w_up, w_down, None, activation)
            return _each(with_residual, out, residual)
        both = _ops.multi_linear_2(x, w_gate, w_up)
        return _ops.linear(_each(lambda gate, up: activate(gate, activation) * up, *both), w_down)

    parameters: list[Labels] = [("hidden", None), ("hidden", None), ("n", "hidden")]
    rule = _two_layers(x, parameters, residual, unfused)._replace(addends=[4])
    return rule if w_gate.shape == w_up.shape else Rule()


RULES["_mlp_forward"] = lambda *args: _mlp(*args)._replace(unfused=None)
RULES["_gated_mlp_forward"] = lambda *args: _gated_mlp(*args)._replace(unfused=None)


@_rule("_mlp_backward", "_gated_mlp_backward")
def _mlp_backward(
    grad: Tensor, preactivation: Tensor, weight: Tensor, activation: int, needs_hidden: bool
) -> Rule:
    rows = _rows(grad)
    hidden = *rows, "hidden"
    inputs = [(*rows, None), hidden, (None, "hidden")]
    return Rule(inputs, [hidden, hidden if needs_hidden else None], ["hidden", *rows])


@_rule("gelu", "_scale_and_round")
def _pointwise(x: Tensor, *options: Any) -> Rule:
    dims = _rows(x, 0)
    return Rule([dims], [dims], dims, layouts=[x])


@_rule("_activation_backward")
def _activation_backward(grad: Tensor, x: Tensor, activation: int) -> Rule:
    dims = _rows(x, 0)
    return Rule([dims, dims], [dims], dims, layouts=[grad])


def _norm(adds: bool, dims_position: int, *args: Any) -> Rule:
    dims = args[dims_position] if dims_position < len(args) else 1
    rows = _rows(args[0], dims)
    labels = *rows, *[None] * (args[0].dim() - len(rows))
    return Rule([labels, _broadcast(args[1], labels) if adds else ()], [labels, labels], rows)


RULES["layer_norm"] = functools.partial(_norm, False, 3)
RULES["rms_norm"] = functools.partial(_norm, False, 2)
RULES["add_layer_norm"] = functools.partial(_norm, True, 4)
RULES["add_rms_norm"] = functools.partial(_norm, True, 3)


@_rule("_norm_backward")
def _norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, grad_sum: Tensor | None, dims: int, *rest: Any
) -> Rule:
    wants_x, copy_dtype, wants_weight, bias_dtype = rest[-4:]
    rows = _rows(x, dims)
    labels = *rows, *[None] * (x.dim() - len(rows))
    outputs = [
        labels if wants_x else None,
        None if copy_dtype is None else labels,
        () if wants_weight and weight is not None else None,
        None if bias_dtype is None else (),
    ]
    return Rule([labels, labels, (), labels], outputs, rows, summed=rows)


@_rule("rope", "_rope_backward")
def _rope(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any) -> Rule:
    table = _broadcast(cos, (*_rows(cos), None))

    def labels(name: str, x: Tensor) -> Labels:
        """Where the table broadcasts, q and k may differ in size, and are split independently."""
        shared = (table[0], None, *table[1:]) if (cos.dim(), x.dim()) == (3, 4) else table
        shared = (None,) * x.dim() + shared
        own = range(-x.dim(), -1)
        return *(f"{name}{dim}" if shared[dim] is None else shared[dim] for dim in own), None

    inputs = [labels("q", q), () if k is None else labels("k", k), table, table]
    rank = max(map(len, inputs))
    ways: list[Label] = [(f"q{dim}", f"k{dim}") for dim in range(-rank, -1)]
    ways += [label for label in table if label is not None]
    return Rule(inputs, [inputs[0], None if k is None else inputs[1]], ways, layouts=[q, k])


@_rule("attention", "_attention_forward")
def _attention(*args: Any) -> Rule:
    call = Call(*args)
    heads, key_heads = (x.shape[1] if x.dim() == 4 else 0 for x in (call.q, call.k))
    key_label, grouped = "heads", []
    if key_heads == 1 and heads != 1:
        key_label = "shared"  # Which is no way.
    elif call.enable_gqa and 0 < key_heads < heads and heads % key_heads == 0:
        # A rank's queries must find their keys on that rank.
        key_label, grouped = "key_heads", ["heads", "key_heads"]
    queries, keys = ("batch", "heads", "queries", None), ("batch", key_label, None, None)
    mask = _broadcast(call.attn_mask, queries)
    # A shard of the queries would count its positions from 0.
    has_positions = call.is_causal or call.has_window
    return Rule(
        [queries, keys, keys, mask, (), (), (), (), ("batch",)],
        [queries, queries],
        ways=[("heads", "key_heads"), "batch", *["queries"] * (not has_positions)],
        grouped=grouped,
        layouts=[call.q, None],
        random="batch" if call.dropout_p != 0 else None,
    )


@_rule("multi_head_attention")
def _multi_head_attention(
    q: Any, k: Tensor, v: Tensor, heads: int, key_heads: int, mask: Tensor | None = None, *rest: Any
) -> Rule:
    def by_head() -> Tensor:
        return merge_heads(_ops.attention(*split_call(q, k, v, heads, key_heads, mask, *rest)))

    batch = "batch", None, None
    inputs = [batch, batch, batch, (), (), _broadcast(mask, (*batch, None)), (), (), ("batch",)]
    has_whole_heads = math.gcd(heads, key_heads) % q.device_mesh.size() == 0
    return Rule(inputs, [batch], ["batch"], unfused=by_head if has_whole_heads else None)


@_rule("_attention_backward")
def _attention_backward(grad: Tensor, out: Tensor, statistics: Tensor, *args: Any) -> Rule:
    needs, call = args[:3], args[4:]
    rule = _attention(*call)
    queries = rule.inputs[0]
    return rule._replace(
        inputs=[queries, queries, queries, *[()] * 4, *rule.inputs],
        outputs=[x if need else None for x, need in zip(rule.inputs, needs, strict=False)],
        summed=["heads", "queries"],
        layouts=call[:3],
    )


@_rule("linear_cross_entropy")
def _loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = MEAN,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Rule:
    def mean_of_sums() -> Tensor:
        options = ignore_index, SUM, label_smoothing, wide_dtype(x)
        total = _ops.linear_cross_entropy(x, weight, target, bias, *options)
        count = is_counted(target, ignore_index).sum()
        return _each(torch.div, total, count).to(out_dtype or x.dtype)

    if reduction == MEAN:  # Ranks count different numbers of targets.
        return Rule(unfused=mean_of_sums)
    rows = _rows(x)
    return Rule([(*rows, None), (), rows], [rows if reduction == NO_REDUCTION else ()], rows, rows)


@_rule("_linear_cross_entropy_gradients")
def _loss_gradients(x: Tensor, *args: Any) -> Rule:
    reduction, (needs_x, needs_weight, needs_bias, _) = args[5], args[-4:]
    rows = _rows(x)
    outputs = [
        rows if reduction == NO_REDUCTION else (),
        (*rows, None) if needs_x else None,
        () if needs_weight else None,
        () if needs_bias else None,
    ]
    return Rule([(*rows, None), (), rows, (), rows], outputs, rows * (reduction != MEAN), rows)
