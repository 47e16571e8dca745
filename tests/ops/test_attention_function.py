"""`attention` as a drop-in for SDPA, and the calls that its kernels do not serve."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.attention import MASKED_SAMPLES, pytorch_masked_attention
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    RecordOps,
    assert_trains_alike,
    backward_ops,
    values_and_gradients,
    with_grad,
)
from tests.support.memory import peak_bytes
from torch_kernels import _log, attention
from torch_kernels.ops.attention import _rows

K = torch.ops.Kernels
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def _private_rows(monkeypatch):
    """Makes a CPU train through the private rows, as Hopper does."""
    monkeypatch.setattr(_rows, "why_unserved", lambda call: None)


def compiled_with_graphs(function, **options):
    """The compiled function, and a list that gets the names of each graph's ops."""
    graphs = []

    def keep(module, _inputs):
        ops = [node.target for node in module.graph.nodes]
        graphs.append([op.name() for op in ops if isinstance(op, torch._ops.OpOverload)])
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=keep)
    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


def qkv(device, dtype, queries=9, keys=11, head_size=16, batch=2):
    make = Maker(device, dtype)
    return make(batch, 2, queries, head_size), *make(2, batch, 2, keys, head_size)


# q, k, v, a mask, and enable_gqa.
SHAPES = {
    "rank_2": ((5, 8), (7, 8), (7, 16), (5, 7), False),
    "rank_3": ((3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7), False),
    "rank_3_grouped": ((4, 5, 8), (2, 7, 8), (2, 7, 8), (4, 5, 7), True),
    "rank_5": ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (3, 1, 5, 7), False),
    "mixed_ranks": ((2, 3, 5, 8), (7, 8), (3, 7, 8), (5, 7), False),
    "one_batch_of_keys": ((2, 3, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8), (2, 1, 1, 7), False),
    "one_batch_of_queries": ((1, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (2, 1, 5, 7), False),
    "one_query_head": ((2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (3, 5, 7), False),
    "one_key_head": ((2, 3, 5, 8), (2, 1, 7, 8), (2, 3, 7, 8), (1, 7), False),
    "more_values_than_scores": ((1, 1, 5, 8), (1, 1, 7, 8), (2, 3, 7, 8), (5, 7), False),
    "nested_groups": ((2, 8, 5, 8), (2, 4, 7, 8), (2, 2, 7, 8), (5, 7), True),
    "crossed_groups": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8), (5, 7), True),
    "mask_of_queries": ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (2, 1, 5, 1), False),
    "large_heads": ((1, 2, 5, 520), (1, 2, 7, 520), (1, 2, 7, 300), (5, 7), False),
    "empty_batch": ((0, 5, 8), (0, 7, 8), (0, 7, 8), (5, 7), False),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("masking", ["causal", "flags", "bias"])
def test_every_shape_that_sdpa_takes(name, masking, device):
    *shapes, enable_gqa = SHAPES[name]
    *args, bias = (Maker(device, torch.float64, seed)(*s) for seed, s in enumerate(shapes))
    args += {"causal": [], "flags": [bias > -0.5], "bias": [bias]}[masking]
    options = {"is_causal": masking == "causal", "enable_gqa": enable_gqa}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected, grads = values_and_gradients(functools.partial(sdpa, **options), args)
    actual, _ = values_and_gradients(functools.partial(attention, **options), args, grads)
    torch.testing.assert_close(actual, expected)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["rank_2", "rank_5", "mixed_ranks", "crossed_groups"])
def test_other_shapes_run_the_kernels(name):
    *shapes, enable_gqa = SHAPES[name]
    *args, bias = (Maker("cuda", torch.float16, seed)(*s) for seed, s in enumerate(shapes))
    ours, pytorch = (functools.partial(f, enable_gqa=enable_gqa) for f in (attention, sdpa))
    assert_matches(ours, pytorch, *args, bias)
    assert c_api.kernel_launched_by(lambda: ours(*args, bias)).startswith("attention_sm90")


@pytest.mark.parametrize(
    ("window", "reaches"),
    [(2, (2, 2)), (0, (0, 0)), ((3, None), (3, -1)), ([None, 1], (-1, 1)), (2**63 - 1, (-1, -1))],
    ids=str,
)
def test_the_function_passes_its_options(window, reaches):
    args, lengths = qkv("cpu", torch.float64), torch.tensor([11, 6])
    ours = attention(*args, scale=0.3, key_lengths=lengths, window=window, lower_right=True)
    options = None, 0.0, False, 0.3, False, lengths, *reaches, True
    torch.testing.assert_close(ours, pytorch_masked_attention(*args, *options))


def test_key_lengths_follow_the_batch_dimensions():
    args, lengths = qkv("cpu", torch.float64, batch=6), torch.arange(6)
    expected = attention(*args, key_lengths=lengths)
    split = attention(*(x.unflatten(0, (2, 3)) for x in args), key_lengths=lengths.view(2, 3))
    torch.testing.assert_close(split.flatten(0, 1), expected)
    one_head = attention(*(x[:, 0] for x in args), key_lengths=lengths)
    torch.testing.assert_close(one_head, expected[:, 0])


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("queries", [1, 3, 7])
@pytest.mark.parametrize("head_size", [16, 136])
@dtypes(torch.bfloat16, torch.float32)
def test_causal_bias_objects(bias, queries, head_size, dtype, device):
    diagonal = 7 - queries if bias is causal_lower_right else 0
    mask = torch.ones(queries, 7, dtype=torch.bool, device=device).tril(diagonal)
    args = qkv(device, dtype, queries, 7, head_size)
    if queries == 1 and diagonal == 0:  # One key, whose weight has no gradient to judge.
        torch.testing.assert_close(attention(*args, bias(1, 7)), args[2][:, :, :1])
        return
    assert_trains_alike(
        lambda *args: attention(*args, bias(queries, 7)),
        lambda *args: pytorch_masked_attention(*args, mask),
        *args,
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])
def test_nested_tensors(layout, device):
    make = Maker(device, torch.float32)
    parts = [make(3, 2, 8), make(5, 2, 8)]
    if layout == torch.jagged:
        x = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    else:
        x = torch.nested.nested_tensor([part.transpose(0, 1).contiguous() for part in parts])
    for out, part in zip(attention(x, x, x).unbind(), parts, strict=True):
        torch.testing.assert_close(out, sdpa(*[part.transpose(0, 1)] * 3))
    with pytest.raises(ValueError, match="attention: nested tensors take only"):
        attention(x, x, x, window=1)


@pytest.mark.parametrize("hidden_by", ["flags", "bias", "lengths", "position"])
@pytest.mark.parametrize("head_size", [16, 136])
@dtypes(torch.bfloat16, torch.float32)
def test_a_row_without_keys_is_zero_and_so_are_its_gradients(hidden_by, head_size, dtype, device):
    visible = (torch.arange(12, device=device) > 0).view(12, 1).repeat(1, 11)
    options = {
        "flags": {"attn_mask": visible},
        "bias": {"attn_mask": visible.to(dtype).log()},
        "lengths": {"key_lengths": torch.tensor([0, 11], device=device)},
        "position": {"is_causal": True, "lower_right": True},
    }[hidden_by]
    args = qkv(device, dtype, 12, 11, head_size)
    results, (grad,) = values_and_gradients(functools.partial(attention, **options), args)
    assert all(x.isfinite().all() for x in results)
    assert not any(x[0, :, 0].any() for x in results[:2])
    grad[0, :, 0] *= 100
    again, _ = values_and_gradients(functools.partial(attention, **options), args, [grad])
    torch.testing.assert_close(again, results)


@dtypes(torch.bfloat16, torch.float32)
def test_the_mask_alone_may_need_a_gradient(dtype, device):
    *args, bias = MASKED_SAMPLES["bias"](Maker(device, dtype))

    def of_the_bias(function):
        return lambda bias: function(*(x.to(bias.dtype) for x in args), bias)

    def with_all_gradients(*args):
        return pytorch_masked_attention(*with_grad(args[:3]), args[3])

    assert_trains_alike(of_the_bias(attention), of_the_bias(with_all_gradients), bias)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive(scale, device):
    args = *qkv(device, torch.float32), None, 0.0, True, scale
    assert_matches(attention, pytorch_masked_attention, *args)


class TestDropout:
    @staticmethod
    def weights(function, device, dtype=torch.bfloat16, **options):
        """With equal scores and the identity as values, the output is the weights."""
        q = torch.zeros(2, 2, 32, 32, device=device, dtype=dtype)
        v = torch.eye(32, device=device, dtype=dtype).repeat(2, 2, 1, 1).requires_grad_()
        return function(q, q, v, None, 0.5, **options), v

    @pytest.mark.parametrize("options", [{}, {"window": 99}], ids=["plain", "masked"])
    def test_weights_are_dropped_and_the_rest_scaled(self, options, device):
        out, _ = self.weights(attention, device, **options)
        assert set(out.unique().tolist()) == {0, 2 / 32}
        assert 0.45 < (out == 0).float().mean() < 0.55

    @pytest.mark.parametrize("function", [attention, K.attention], ids=["function", "op"])
    @pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compiled", "both", "observed"])
    def test_the_backward_pass_drops_the_same_weights(self, function, how, device):
        def checkpointed(*args):
            return checkpoint(function, *args, use_reentrant=how == "reentrant")

        def observed(*args):
            with RecordOps():
                return function(*args)

        def plain(*args):
            return function(*args)

        run = {"compiled": plain, "observed": observed}.get(how, checkpointed)
        if how in ("compiled", "both"):
            run = torch.compile(run, backend="aot_eager", fullgraph=True)
        out, v = self.weights(run, device)
        out.sum().backward()
        assert (out == 0).any()
        assert torch.equal(v.grad[..., 0], out.sum(2))

    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
    def test_a_compiled_graph_shows_its_randomness(self, mode, device):
        compiled, graphs = compiled_with_graphs(
            lambda *args: K.attention(*args) - K.attention(*args)
        )
        with mode():
            difference, _ = self.weights(compiled, device)
        assert difference.any()
        calls, seeds = (sum(x in name for name in graphs[0]) for x in ("Kernels", "randint"))
        assert calls == seeds

    def test_vmap_follows_its_randomness(self):
        def mapped(randomness):
            return self.weights(torch.vmap(attention, (0, 0, 0, None, None), 0, randomness), "cpu")[
                0
            ]

        assert torch.equal(*mapped("same"))
        assert not torch.equal(*mapped("different"))
        with pytest.raises(RuntimeError, match="randomness"):
            mapped("error")


@pytest.mark.usefixtures("_private_rows")
class TestTrainingThroughThePrivateRows:
    @pytest.mark.parametrize("sample", MASKED_SAMPLES)
    def test_gradients(self, sample):
        q, k, v, *options = MASKED_SAMPLES[sample](Maker("cpu", torch.float64))
        expected, grads = values_and_gradients(
            lambda *args: pytorch_masked_attention(*args, *options), (q, k, v)
        )
        with RecordOps() as record:
            ours, _ = values_and_gradients(lambda *x: K.attention(*x, *options), (q, k, v), grads)
        assert record.computing() == ["Kernels::_attention_forward", "Kernels::_attention_backward"]
        torch.testing.assert_close(ours, expected)

    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
    def test_flash_attention_takes_them_too(self, mode):
        args = *with_grad(qkv("cpu", torch.float64)), 0.3, True
        compiled, graphs = compiled_with_graphs(lambda *x: 2 * K.flash_attention(*x))
        with mode():
            out = compiled(*args)
        torch.testing.assert_close(out, 2 * sdpa(*args[:3], is_causal=True, scale=0.3))
        assert f"Kernels::{'_attention_forward' if out.requires_grad else 'attention'}" in graphs[0]

    def test_second_order_and_batched_gradients(self):
        args = with_grad(MASKED_SAMPLES["lengths"](Maker("cpu", torch.float64)))
        with RecordOps():
            assert torch.autograd.gradgradcheck(K.attention, args, fast_mode=True)
            out = K.attention(*args)
        grads = Maker("cpu", torch.float64)(3, *out.shape)

        def gradients(grad):
            return torch.autograd.grad(out, args[:3], grad, retain_graph=True)

        mapped = torch.vmap(gradients)(grads)
        torch.testing.assert_close([x[2] for x in mapped], gradients(grads[2]))

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_the_flags_reach_the_backward_row(self, deterministic, monkeypatch):
        calls, op = [], _rows._backward_row.op
        monkeypatch.setattr(
            _rows._backward_row, "op", lambda *args: calls.append(args) or op(*args)
        )
        q, k, v = qkv("cpu", torch.float32)
        torch.use_deterministic_algorithms(deterministic)
        try:
            backward_ops(attention, q, k.requires_grad_(), v)
        finally:
            torch.use_deterministic_algorithms(False)
        assert calls[0][3:5] == (0b10, deterministic)


class TestCompiled:
    @staticmethod
    def layer(function, packed, mask, lengths):
        q, k, v = packed.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return function(q, k, v, mask[:, None, None], lengths).transpose(1, 2).flatten(2)

    @staticmethod
    def ours(q, k, v, mask, lengths):
        return attention(q, k, v, mask, is_causal=True, key_lengths=lengths, window=(9, None))

    @staticmethod
    def pytorch(q, k, v, mask, lengths):
        return pytorch_masked_attention(q, k, v, mask, 0.0, True, None, False, lengths, 9)

    def check_sizes(self, compiled, device, batches):
        def check(batch):
            make, rows = Maker(device, torch.bfloat16), 3 * batch + 11
            args = make(batch, rows, 96), make(batch, rows) > -1, 5 * torch.arange(batch).to(device)
            assert_trains_alike(compiled, functools.partial(self.layer, self.pytorch), *args)

        check(batches[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch in batches[1:]:
                check(batch)

    def test_ten_sizes_make_one_graph(self, device, on_hopper):
        if device == "cuda" and not on_hopper:
            pytest.skip("SDPA ties a graph to the alignment of its mask")
        compiled, graphs = compiled_with_graphs(lambda *x: self.layer(self.ours, *x), dynamic=True)
        self.check_sizes(compiled, device, range(4, 14))
        forward, backward = graphs
        assert ("Kernels::_attention_forward" in forward) == on_hopper
        assert ("Kernels::_attention_backward" in backward) == on_hopper
        # Elsewhere SDPA's own derivative is used, with no second forward pass.
        assert sum("attention" in name for name in forward + backward) == 2

    @pytest.mark.usefixtures("_private_rows")
    def test_the_private_rows_take_dynamic_shapes(self):
        compiled, graphs = compiled_with_graphs(lambda *x: self.layer(self.ours, *x), dynamic=True)
        self.check_sizes(compiled, "cpu", (4, 7))
        assert "Kernels::_attention_backward" in graphs[1]

    @pytest.mark.hopper
    @pytest.mark.slow
    def test_inductor(self):
        compiled = torch.compile(lambda *x: self.layer(self.ours, *x), fullgraph=True, dynamic=True)
        self.check_sizes(compiled, "cuda", (4, 50))

    def test_other_ranks_and_bias_objects(self):
        def both(q, k, v, bias):
            return attention(q[0], k[0, 0], v[0], bias) + attention(q[None], k, v)[0, 0]

        args = *qkv("cpu", torch.float32), causal_lower_right(9, 11)
        compiled = torch.compile(both, backend="eager", fullgraph=True, dynamic=True)
        torch.testing.assert_close(compiled(*args), both(*args))

    def test_export_keeps_the_op_of_a_model_with_weights(self):
        class Model(torch.nn.Linear):
            def forward(self, x):
                return attention(super().forward(x), x, x)

        program = torch.export.export(Model(16, 16), qkv("cpu", torch.float32)[:1])
        assert K.attention.default in [n.target for n in program.run_decompositions().graph.nodes]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("feature", ["causal", "lengths", "lower_right"])
@dtypes(torch.bfloat16, torch.float32)
def test_the_fallback_does_not_hold_the_scores(feature, dtype, is_compiled, device):
    rows, make = 8192 if device == "cuda" else 2048, Maker(device, dtype)
    args = make(1, 2, rows, 5), make(1, 1, rows + 8, 5), make(1, 1, rows + 8, 3)
    options = {
        "causal": {"is_causal": True},
        "lengths": {"key_lengths": torch.tensor([99], device=device)},
        "lower_right": {"is_causal": True, "lower_right": True},
    }[feature]

    def run(*args):
        return attention(*args, **options)

    if is_compiled:
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    _, grads = values_and_gradients(run, args)
    # SDPA's kernel for the CPU takes about 1 MB for each thread.
    allowance = 0 if device == "cuda" else torch.get_num_threads() * 2**21
    assert peak_bytes(lambda: values_and_gradients(run, args, grads), device) < rows**2 + allowance


@pytest.mark.gpu
@pytest.mark.parametrize("feature", ["plain", "flags", "wide_bias", "lower_right"])
@dtypes(*HALF_DTYPES, torch.float32)
def test_the_fallback_on_the_gpu_takes_misaligned_rows(feature, dtype):
    make = Maker("cuda", dtype)
    args = make(2, 4, 300, 137)[..., 1:], *make(2, 2, 2, 401, 137)[..., 1:]
    bias = make(2, 1, 300, 402, dtype=torch.float32)[..., 1:]
    mask = {"flags": (make(2, 1, 300, 402) > 0)[..., 1:], "wide_bias": bias}.get(feature)
    is_banded = feature == "lower_right"

    def with_options(function):
        def run(q, k, v):
            exact_mask = to_float64(mask) if q.dtype == torch.float64 else mask
            k, v = (x.repeat_interleave(2, 1) if function is not K.attention else x for x in (k, v))
            return function(
                q, k, v, exact_mask, 0.0, is_banded, None, True, None, -1, -1, is_banded
            )

        return run

    assert_trains_alike(with_options(K.attention), with_options(pytorch_masked_attention), *args)


@dtypes(*HALF_DTYPES)
def test_autocast_casts_the_mask_as_for_sdpa(dtype, device):
    make = Maker(device, torch.float32)
    args = make(2, 9, 16), make(2, 11, 16, dtype=dtype), make(2, 11, 16), make(9, 11)
    with torch.autocast(device, dtype):
        ours, pytorch = attention(*args), sdpa(*args)
        assert torch.equal(ours, attention(*(x.to(dtype) for x in args)))
    assert_accurate(ours, pytorch, sdpa(*(x.to(dtype).double() for x in args)))


def test_the_log_says_why_pytorch_ran(monkeypatch, capsys):
    monkeypatch.setattr(_log, "ENABLED", True)
    monkeypatch.setattr(_log, "_printed", set())
    args = qkv("cpu", torch.bfloat16)
    attention(*args, dropout_p=0.1)
    attention(*args, torch.zeros(9, 11, requires_grad=True), softcap=2.0)
    attention(*with_grad(args))
    assert [line.partition(" -> ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "PyTorch (the kernels need an NVIDIA GPU)",
        "PyTorch (the kernels give a mask no gradient under a softcap)",
        "PyTorch (the kernels need an NVIDIA GPU)",
    ]


# name: (what replaces some of the arguments, what the message must mention)
BAD_CALLS = {
    "vector": (lambda t: {"q": t(16)}, "q has shape"),
    "batches": (lambda t: {"k": t(3, 2, 11, 16)}, "k has shape"),
    "key_head_size": (lambda t: {"k": t(2, 2, 11, 8)}, "k has shape"),
    "values": (lambda t: {"v": t(2, 2, 12, 16)}, "v has shape"),
    "groups_not_enabled": (lambda t: {"q": t(2, 4, 9, 16)}, "k has .*enable_gqa"),
    "groups": (lambda t: {"q": t(2, 3, 9, 16), "enable_gqa": True}, "k has"),
    "value_groups": (lambda t: {"v": t(2, 3, 11, 16), "enable_gqa": True}, "v has 3 heads"),
    "dtypes": (lambda t: {"v": t(2, 2, 11, 16).float()}, "v has dtype .*float32"),
    "mask_shape": (lambda t: {"attn_mask": t(9, 12)}, "attn_mask has shape"),
    "mask_rank": (lambda t: {"attn_mask": t(2, 2, 2, 9, 11)}, "attn_mask has"),
    "mask_batch": (lambda t: {"k": t(11, 16), "attn_mask": t(3, 1, 9, 11)}, "attn_mask has shape"),
    "mask_dtype": (lambda t: {"attn_mask": t(9, 11).long()}, "attn_mask has dtype .*int64"),
    "lengths_shape": (lambda t: {"key_lengths": t(3).long()}, "key_lengths has shape"),
    "lengths_dtype": (lambda t: {"key_lengths": t(2)}, "key_lengths has dtype"),
    "dropout": (lambda t: {"dropout_p": 1.5}, r"dropout_p is 1\.5"),
    "nan_dropout": (lambda t: {"dropout_p": math.nan}, "dropout_p is nan"),
    "negative_window": (lambda t: {"window": (-1, 2)}, r"window is \(-1, 2\)"),
    "window_sides": (lambda t: {"window": (1, 2, 3)}, "window is"),
    "causal_twice": (
        lambda t: {"attn_mask": causal_upper_left(9, 11), "is_causal": True},
        "is_causal",
    ),
}


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize("is_trained", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bad_call_is_explained(name, is_trained, where):
    changes, message = BAD_CALLS[name]
    arguments = dict(zip("qkv", qkv(where, torch.bfloat16), strict=True))
    arguments |= changes(Maker(where, torch.bfloat16))
    arguments["q"].requires_grad_(is_trained)
    with pytest.raises((RuntimeError, ValueError), match=f"attention(_forward)?: .*{message}"):
        attention(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attn_mask", "key_lengths"])
@pytest.mark.parametrize("is_trained", [False, True], ids=["inference", "training"])
def test_mixed_devices_are_an_error(name, is_trained):
    q, k, v = qkv("cuda", torch.bfloat16)
    on_cpu = {"attn_mask": torch.ones(9, 11).bool(), "key_lengths": torch.tensor([1, 2])}[name]
    with pytest.raises(RuntimeError, match=f"attention.*{name}"):
        attention(q.requires_grad_(is_trained), k, v, **{name: on_cpu})


def test_packed_sequences_in_flash_attentions_layout(device):
    q, k, v = (torch.randn(9, heads, 16, device=device) for heads in (4, 2, 2))
    options = {"is_causal": True, "enable_gqa": True}
    out = attention(q, k, v, offsets=torch.tensor([0, 2, 9], device=device), **options)
    for rows in slice(0, 2), slice(2, 9):
        alone = F.scaled_dot_product_attention(
            *(x[rows].transpose(0, 1) for x in (q, k, v)), **options
        )
        torch.testing.assert_close(out[rows], alone.transpose(0, 1))


@pytest.mark.parametrize(
    ("batch", "keys", "options", "message"),
    [
        (2, 9, {}, "a batch of 1 with offsets"),
        (1, 7, {}, "without key_offsets"),
        (1, 9, {"offsets": torch.zeros(0, dtype=torch.int32)}, "needs .sequences \\+ 1,."),
        (1, 9, {"offsets": torch.tensor([0.0, 9])}, "offsets has dtype"),
        (1, 9, {"key_offsets": torch.tensor([0, 4, 9])}, "key_offsets has shape"),
        (1, 9, {"offsets": None, "key_offsets": torch.tensor([0, 9])}, "key_offsets needs offsets"),
        (1, 9, {"key_lengths": torch.tensor([3])}, "cannot be given with offsets"),
        (1, 9, {"attn_mask": torch.ones(9, 9, dtype=torch.bool)}, "attn_mask is"),
    ],
)
def test_bad_packing(batch, keys, options, message):
    q, k = torch.randn(batch, 2, 9, 16), torch.randn(batch, 2, keys, 16)
    with pytest.raises(RuntimeError, match=message):
        attention(q, k, k, **{"offsets": torch.tensor([0, 9])} | options)
