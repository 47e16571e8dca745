"""`fused_loss` gives the stock loss: without the logits, or else with them and a warning."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_kernels
from tests.support.optimize_models import (
    VOCABULARY,
    CountingBackend,
    assert_trains_accurately,
    assert_trains_alike,
    batch,
    loss_and_gradients,
    optimized_with,
    stock_and_optimized,
    tiny,
    with_lora,
)
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._target import Target

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*torch_kernels.optimize")]


@contextlib.contextmanager
def uncompiled(model):
    """As past a graph break or the recompile limit. It is also much quicker."""
    with (
        optimized_with(model, CountingBackend(), fused_loss=True),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_the_loss_is_in_the_graph_of_the_decoder_for_every_length(name):
    stock, model, backend = stock_and_optimized(tiny(name), fused_loss=True, dynamic=True)
    for length in (7, 9, 12):
        inputs = batch(length=length) | {"num_items_in_batch": torch.tensor(length)}
        assert_trains_alike(model, stock, inputs)
    ours, theirs = model(**inputs), stock(**inputs)
    assert type(ours) is type(theirs)
    assert ours.logits is None
    assert list(ours) == [key for key in theirs if key != "logits"]
    assert backend.mlps == backend.fused_losses == [1]


def test_a_tuple_keeps_its_places_and_without_labels_nothing_changes():
    stock, model, backend = stock_and_optimized(tiny("gpt2"), fused_loss=True)
    inputs = batch()
    ours, theirs = (each(**inputs, return_dict=False) for each in (model, stock))
    assert_close(ours[0], theirs[0])
    assert ours[1] is None
    assert [type(value) for value in ours[2:]] == [type(value) for value in theirs[2:]]
    inputs["labels"] = None
    with pytest.warns(UserWarning, match="trained without labels"):
        assert_close(model(**inputs).logits, stock(**inputs).logits)
    assert backend.fused_losses == [1, 0]


def test_no_op_returns_the_logits():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            widths.add(out.shape[-1:] if isinstance(out, torch.Tensor) else None)
            return out

    model, widths = tiny("llama"), set()
    with uncompiled(model), Shapes():
        model(**batch())
    assert (16,) in widths
    assert (VOCABULARY,) not in widths


def test_under_autocast_it_is_as_accurate_as_the_stock_loss():
    exact, inputs = tiny("llama"), batch()
    stock, backend = copy.deepcopy(exact).float(), CountingBackend("aot_eager", Target.HOPPER)
    model = optimize_with(copy.deepcopy(stock), backend, fused_loss=True)
    for each in (model, stock):
        each.forward = torch.autocast("cpu", torch.bfloat16)(each.forward)
    assert_trains_accurately(model, stock, exact, inputs)
    assert backend.fused_losses == [1]


def smoothed_loss(logits, labels, **_):
    logits, labels = logits[..., :-1, :].contiguous(), labels[..., 1:]
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.flatten(), label_smoothing=0.1)


def capped_loss_with_z_loss(logits, labels, **_):
    logits = 0.1 * (logits * 30).tanh()
    return smoothed_loss(logits, labels) + torch.logsumexp(logits, -1).square().mean()


def with_loss(function):
    model = tiny("llama")
    model.loss_function = function
    return model


def with_head_bias():
    model = tiny("phi")
    torch.nn.init.normal_(model.lm_head.bias)
    return model


@pytest.mark.parametrize(
    ("make", "extra"),
    [
        pytest.param(lambda: tiny("llama"), {"num_items_in_batch": 31}, id="count"),
        pytest.param(lambda: tiny("llama"), {"shift_labels": torch.full((2, 7), 5)}, id="shifted"),
        pytest.param(
            lambda: tiny("llama"),
            {"labels": torch.arange(14).view(2, 7) % 3, "ignore_index": 1},
            id="ignore_index",
        ),
        pytest.param(
            lambda: tiny("llama"),
            {"labels": torch.ones(2, 3, dtype=torch.int64), "logits_to_keep": 3},
            id="logits_to_keep",
        ),
        pytest.param(lambda: tiny("llama", tie_word_embeddings=True), {}, id="tied"),
        pytest.param(with_head_bias, {}, id="bias"),
        pytest.param(lambda: tiny("mixtral", router_aux_loss_coef=1.0), {}, id="auxiliary"),
        pytest.param(lambda: tiny("gemma2", final_logit_softcapping=None), {}, id="uncapped"),
        pytest.param(lambda: tiny("gemma2"), {}, id="capped"),
        pytest.param(lambda: tiny("cohere"), {}, id="multiplied"),
        pytest.param(lambda: tiny("granite"), {}, id="divided"),
        pytest.param(lambda: with_loss(capped_loss_with_z_loss), {}, id="z_loss"),
        pytest.param(lambda: tiny("bamba"), {}, id="bamba"),
        pytest.param(lambda: tiny("t5"), {}, id="t5"),
        pytest.param(lambda: with_lora(tiny("llama")), {}, id="lora"),
        pytest.param(lambda: with_loss(smoothed_loss), {}, id="custom"),
    ],
)
def test_it_is_the_stock_loss(make, extra):
    model, inputs = make(), batch() | extra
    expected = loss_and_gradients(model, inputs)
    with uncompiled(model):
        assert_close(loss_and_gradients(model, inputs), expected)
        assert model(**inputs).logits is None


def test_in_evaluation_mode_the_logits_are_there():
    model, inputs = tiny("llama").eval(), batch()
    expected = model(**inputs)
    with uncompiled(model):
        out = model(**inputs)
        assert_close((out.loss, out.logits), (expected.loss, expected.logits))
        assert model.train()(**inputs).logits is None


def test_training_without_labels_warns():
    model = tiny("llama").train()
    with uncompiled(model), pytest.warns(UserWarning, match="trained without labels"):
        assert model(batch()["input_ids"]).logits is not None


def test_labels_may_be_positional():
    model, ids = tiny("llama"), batch()["input_ids"]
    expected = model(ids, labels=ids).loss
    with uncompiled(model):
        out = model(ids, None, None, None, None, ids)
    assert out.logits is None
    assert_close(out.loss, expected)


def plain_loss(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, VOCABULARY), labels.view(-1), **options)


def loss_with_a_second_term(logits, labels, **_):
    return plain_loss(logits, labels) + torch.logsumexp(logits, 0).square().mean()


def loss_that_writes_through_a_view(logits, labels, **_):
    flat = logits.view(-1, VOCABULARY)
    flat *= 3
    flat[:, 0] = -9
    return plain_loss(logits, labels)


def loss_that_peeks_without_gradients(logits, labels, **_):
    with torch.no_grad():
        largest = logits.max()
    return plain_loss(logits, labels) * largest


def loss_with_class_weights(logits, labels, **_):
    return plain_loss(logits, labels, weight=torch.arange(VOCABULARY).double())


def with_head_hook():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda module, args, out: 3 * out)
    return model


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (
            lambda: with_loss(lambda logits, **rest: plain_loss(-logits, rest["labels"])),
            "more than",
        ),
        (lambda: with_lora(tiny("llama"), ["lm_head"]), "is a peft.*, not an nn.Linear"),
        (with_head_hook, "has hooks"),
        (lambda: with_loss(loss_with_a_second_term), "more than a plain cross entropy"),
        (lambda: with_loss(loss_that_writes_through_a_view), "more than a plain"),
        (lambda: with_loss(loss_that_peeks_without_gradients), "more than a plain"),
        (lambda: with_loss(loss_with_class_weights), "more than a plain"),
    ],
)
def test_a_model_that_needs_its_logits_gets_them_and_one_warning(make, why):
    model, inputs = make(), batch()
    expected, logits = loss_and_gradients(model, inputs), model(**inputs).logits
    with uncompiled(model):
        with pytest.warns(UserWarning, match=f"fused_loss saves nothing.*{why}"):
            assert_close(loss_and_gradients(model, inputs), expected)
        assert_close(model(**inputs).logits, logits)


@pytest.mark.parametrize("loss", [loss_with_a_second_term, loss_that_writes_through_a_view])
def test_the_logits_are_formed_in_a_compiled_graph_too(loss):
    stock, model, backend = stock_and_optimized(with_loss(loss), fused_loss=True)
    with pytest.warns(UserWarning, match="fused_loss saves nothing"):
        assert_trains_alike(model, stock, batch())
    assert sum(backend.mlps) == 1
    assert sum(backend.fused_losses) == (loss is loss_with_a_second_term)


def test_it_survives_a_copy_and_torch_compile():
    stock, model, _ = stock_and_optimized(tiny("gpt2"), fused_loss=True)
    twin, inputs = copy.deepcopy(model), batch()
    torch.nn.init.zeros_(model.lm_head.weight)
    out = torch.compile(twin, backend="eager")(**inputs)
    assert out.logits is None
    assert_close(out.loss, stock(**inputs).loss)
    assert twin.forward.runner.compilation.backend.fused_losses == [1]


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_a_model_without_such_a_head_is_refused(name):
    model = tiny(name)
    with pytest.raises(ValueError, match=f"fused_loss needs.*{type(model).__name__}"):
        torch_kernels.optimize(model, fused_loss=True)
    assert "forward" not in vars(model)
