"""What the op table's samples leave out of `flash_attention` and its Triton kernels."""

import pytest
import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_kernels
from tests.op_table import ATTENTION_SAMPLES, Maker, pytorch_attention
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.differentiation import assert_trains_alike, values_and_gradients, with_grad
from torch_kernels import flash_attention

ours = torch.ops.Kernels.flash_attention_triton


def test_the_function_passes_its_options(device):
    q, k, v, *_ = ATTENTION_SAMPLES["grouped"](Maker(device, torch.float16))
    assert flash_attention is torch_kernels.triton.flash_attention
    for backend, op in ("auto", torch.ops.Kernels.flash_attention), ("triton", ours):
        out = flash_attention(q, k, v, 0.3, causal=True, backend=backend)
        assert torch.equal(out, op(q, k, v, 0.3, True))
    with pytest.raises(ValueError, match="flash_attention: backend is 'cutile', but must be"):
        flash_attention(q, k, v, backend="cutile")


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "kernel"),
    [
        (300, 300, 64, "attention_sm90"),
        (1, 300, 32, "attention_sm90"),
        (300, 300, 32, "flash_attention"),
        (300, 128, 64, "flash_attention"),
        (140, 140, 256, "attention_sm90"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_faster_kernels_run(queries, keys, head_size, kernel, mode):
    make = Maker("cuda", torch.float16)
    args = with_grad([make(1, 2, rows, head_size) for rows in (queries, keys, keys)])
    call = mode()(lambda: flash_attention(*args))
    assert c_api.kernel_launched_by(call).startswith(kernel)


def test_the_kernels_run(triton_device):
    args = ATTENTION_SAMPLES["grouped"](Maker(triton_device, torch.float16))
    assert c_api.kernel_launched_by(lambda: ours(*args)).startswith("flash_attention")
    assert len(ours(*with_grad(args)).grad_fn.saved_tensors) == 5


@pytest.mark.parametrize("trained", range(3), ids=["q", "k", "v"])
def test_one_input_alone_may_need_a_gradient(trained, triton_device):
    args = ATTENTION_SAMPLES["grouped"](Maker(triton_device, torch.float16))

    def of_one(function):
        def run(x):
            others = [arg.to(x.dtype) for arg in args[:3]]
            return function(*others[:trained], x, *others[trained + 1 :], *args[3:])

        return run

    assert_trains_alike(of_one(ours), of_one(pytorch_attention), args[trained])


def test_one_key_gives_its_value_and_no_gradient_for_the_scores(triton_device):
    make = Maker(triton_device, torch.float16)
    q, k, v = make(1, 2, 5, 32), make(1, 2, 1, 32), make(1, 2, 1, 32)
    (out, grad_q, grad_k, grad_v), (grad,) = values_and_gradients(ours, (q, k, v))
    assert torch.equal(out, v.expand_as(out))
    torch.testing.assert_close(grad_v, grad.sum(2, keepdim=True))
    torch.testing.assert_close((grad_q, grad_k), (torch.zeros_like(q), torch.zeros_like(k)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero_do_not_overflow(sign, causal, triton_device):
    make = Maker(triton_device, torch.float16)
    q, k, v = make(1, 2, 70, 32) + 6, make(1, 2, 70, 32) + 6 * sign, make(1, 2, 70, 32)
    assert_matches(ours, pytorch_attention, q, k, v, None, causal)
    assert all(x.isfinite().all() for x in values_and_gradients(ours, (q, k, v, None, causal))[0])


def test_huge_scores_pick_one_value(triton_device):
    make = Maker(triton_device, torch.float16)
    q, k, v = make(1, 2, 70, 64, scale=1e4), make(1, 2, 150, 64, scale=1e4), make(1, 2, 150, 64)
    (out, *_, grad_v), (grad,) = values_and_gradients(ours, (q, k, v))
    weights = (q.double() @ k.double().mT).softmax(-1)
    assert torch.equal(out, (weights @ v.double()).half())
    # NumPy, behind the interpreter, rounds the transposed scores differently.
    if triton_device == "cuda":
        torch.testing.assert_close(grad_v, (weights.mT @ grad.double()).half())


def test_the_first_keys_may_all_score_minus_infinity(triton_device):
    make = Maker(triton_device, torch.float16)
    q, k, v = make(1, 1, 9, 32).abs() + 1, make(1, 1, 200, 32), make(1, 1, 200, 32)
    k[:, :, :128, 0] = -torch.inf
    assert_matches(lambda *_: ours(q, k, v), pytorch_attention, q, k[:, :, 128:], v[:, :, 128:])


def test_torch_func_checks_the_arguments_too():
    q, k = torch.ones(1, 1, 4, 8), torch.ones(3, 1, 4, 8)
    with pytest.raises(RuntimeError, match="flash_attention: k has shape"):
        torch.func.grad(lambda q: flash_attention(q, k, k).sum())(q)


def test_nans_around_the_tensors_are_not_read(triton_device):
    make = Maker(triton_device, torch.float16)
    fenced = torch.full((3, 1, 2, 80, 32), torch.nan, device=triton_device, dtype=torch.float16)
    q, k, v = fenced[..., :70, :24].copy_(make(3, 1, 2, 70, 24))
    assert_trains_alike(ours, pytorch_attention, q, k, v)


def test_backward_repeats_bit_for_bit_also_under_checkpointing(triton_device):
    args = ATTENTION_SAMPLES["grouped"](Maker(triton_device, torch.float16))
    expected, grads = values_and_gradients(ours, args)
    for reentrant in (False, True):
        leaves = with_grad(args)
        checkpoint(ours, *leaves, use_reentrant=reentrant).backward(*grads)
        assert all(map(torch.equal, (leaf.grad for leaf in leaves[:3]), expected[1:]))


def test_batched_gradients(triton_device):
    make = Maker(triton_device, torch.float16)
    args = with_grad(ATTENTION_SAMPLES["grouped"](make))
    out = ours(*args)
    grads = make(3, *out.shape)

    def gradients(grad):
        return torch.autograd.grad(out, args[:3], grad, retain_graph=True)

    torch.testing.assert_close([x[2] for x in torch.vmap(gradients)(grads)], gradients(grads[2]))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return outputs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["half", "float32"])
def test_the_reference_does_not_hold_the_scores(dtype):
    make = Maker("cpu", dtype)
    args = make(1, 2, 512, 13), make(1, 1, 13, 512).mT, make(1, 1, 512, 20), None, True
    with LargestTensor() as largest:
        values_and_gradients(ours, args)
    assert largest.size <= 2 * 512 * 24


def test_a_graph_traced_on_a_short_sequence_does_not_hold_the_scores_of_a_long_one():
    def args(length):
        return [torch.ones(1, 2, length, head_size) for head_size in (16, 16, 32)]

    functional = dispatch_functionalize(lambda q, k, v: ours(q, k, v, 0.25), FunctionalTensorMode())
    graph = make_fx(functional, tracing_mode="symbolic")(*args(24))
    with LargestTensor() as largest:
        graph(*args(512))
    assert largest.size <= 2 * 512 * 32


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["half", "float32"])
def test_memory_is_linear_in_the_sequence(dtype):
    q = torch.randn(1, 2, 32768, 64, device="cuda", dtype=dtype)
    args = with_grad((q, q[:, :1], q[:, 1:]))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(*args, None, True).backward(q)
    assert torch.cuda.max_memory_allocated() - before < 16 * q.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_in_several_sections_of_heads(causal):
    make = Maker("cuda", torch.bfloat16)
    args = make(3, 7, 2100, 64), make(3, 7, 2100, 64), make(3, 7, 2100, 64), None, causal
    assert_trains_alike(ours, pytorch_attention, *args)


@pytest.mark.gpu
def test_more_heads_than_a_grid_dimension():
    args = Maker("cuda", torch.bfloat16)(3, 35000, 2, 4, 16).unbind()
    results, (grad,) = values_and_gradients(ours, args)
    alone, _ = values_and_gradients(ours, [x[-2:] for x in args], [grad[-2:]])
    assert all(torch.equal(whole[-2:], part) for whole, part in zip(results, alone, strict=True))
    assert_matches(lambda *_: alone[0], pytorch_attention, *(x[-2:] for x in args))


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of free GPU memory")
    x = torch.randn(2050, 64, 128, 128, device="cuda", dtype=torch.bfloat16)
    leaves = with_grad((x, x, x))
    out = ours(*leaves, 0.01)
    results = out, *torch.autograd.grad(out, leaves, x)
    alone, _ = values_and_gradients(ours, (*[x[-2:]] * 3, 0.01), [x[-2:]])
    assert all(torch.equal(whole[-2:], part) for whole, part in zip(results, alone, strict=True))
    del x, leaves, out, results, alone
    torch.cuda.empty_cache()
