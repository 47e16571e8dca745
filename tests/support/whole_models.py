"""Runs a transformers model stock, optimised and in float64, and compares the three."""

import copy
import re
from collections import defaultdict

import torch
import transformers

from tests.support import pattern_counts
from tests.support.accuracy import assert_accurate
from tests.support.downloads import require_download
from tests.support.pattern_counts import CHECKPOINTED, INFERENCE
from torch_kernels import explain
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

SIDES = "left", "right"
IGNORED = -100
NO_DROPOUT = {
    "bert": {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "t5": {"dropout_rate": 0.0},
}

_SAMPLED_ELEMENTS = 2**16


def load(model_class, name, dtype=torch.float32):
    """The pretrained model, with no dropout."""
    require_download(name)
    settings = NO_DROPOUT.get(model_class.config_class.model_type, {})
    return model_class.from_pretrained(name, dtype=dtype, **settings)


def load_tokenizer(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def tokenize(tokenizer, sentences, side):
    batch = tokenizer(sentences, padding=True, padding_side=side, return_tensors="pt")
    assert not batch["attention_mask"].all()
    return dict(batch)


def with_own_labels(batch):
    """Each token is a label, unless it is padding or would be predicted from padding."""
    live = batch["attention_mask"].bool()
    return batch | {"labels": batch["input_ids"].where(live & live.roll(1, 1), IGNORED)}


def on_references(compiler="eager"):
    return Backend(Target.ANY_DTYPE, compiler)


def _twin(model):
    """A copy that shares the weights, which no test changes."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _in_float64(model):
    exact = copy.deepcopy(model).double()
    # Llama's eager attention takes its softmax in float32, where float64's lowest number overflows.
    for module in exact.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("sdpa")
    return exact


def gradients_by_kind(model):
    """Takes some elements of every gradient, joined over the blocks and over weight and bias.

    The largest error among a few numbers is luck, and a key's bias gets nothing but rounding noise.
    """
    kinds = defaultdict(list)
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None, f"{name} has no gradient"
        stride = parameter.numel() // _SAMPLED_ELEMENTS | 1
        kind = re.sub(r"\.\d+(?=\.)|\.(weight|bias)$", "", name)
        kinds[f"the gradient of {kind}"].append(parameter.grad.flatten()[::stride].clone())
        parameter.grad = None
    return {kind: torch.cat(parts) for kind, parts in kinds.items()}


def _results(model, batch, is_training=True):
    batch = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in batch.items()}
    with torch.set_grad_enabled(is_training):
        output = model.train(is_training)(**batch)
    logits = output.logits.detach()
    if "attention_mask" in batch and not model.config.is_encoder_decoder:
        logits = logits[batch["attention_mask"].bool()]
    loss = output.loss.detach().to(logits.dtype)
    results = {"the logits and the loss": torch.cat([logits.flatten(), loss[None]])}
    if is_training:
        output.loss.backward()
        results |= gradients_by_kind(model)
    return results


def assert_all_accurate(ours, stock, exact):
    for name, values in ours.items():
        assert exact[name].isfinite().all()
        if values.dtype == torch.float64:
            torch.testing.assert_close({name: values}, {name: stock[name]})
        else:
            assert_accurate(values, stock[name], exact[name], what=name)


class Comparison:
    """A stock model with its results on some batches of one shape, which have labels."""

    def __init__(self, model, batches):
        self.model, self.batches = model, batches
        self._stock = self._exact = [_results(model, batch) for batch in batches]
        if model.dtype != torch.float64:
            exact = _in_float64(model)
            self._exact = [_results(exact, batch) for batch in batches]

    def check(self, mode, backend):
        """Checks the results and the counts, and returns the optimised model."""
        model = _twin(self.model)
        if mode == CHECKPOINTED:
            model.gradient_checkpointing_enable()
        optimize_with(model, backend)
        for batch, *expected in zip(self.batches, self._stock, self._exact, strict=True):
            assert_all_accurate(_results(model, batch, mode != INFERENCE), *expected)
        found, expected = pattern_counts.replaced(backend), pattern_counts.of_forward(model, mode)
        assert found == [expected], f"replaced {found}, but expected one graph with {expected}"
        return model


def _assert_generation_counts(model, backend):
    *encoder, step = pattern_counts.replaced(backend)
    layers = model.config.num_hidden_layers
    if model.config.is_encoder_decoder:
        assert encoder == [pattern_counts.t5_encoder(model.config, INFERENCE)]
        layers *= 2
    assert step["decode_attention"] == layers
    assert list(explain(model).generations) == ["our loop"]


def check_generation(model, batches, backend):
    """Checks greedy decoding against the stock model's, and returns each batch's tokens."""
    ours = optimize_with(_twin(model).eval(), backend)
    settings = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
    generated = [ours.generate(**batch, **settings) for batch in batches]
    for batch, tokens in zip(batches, generated, strict=True):
        assert tokens.tolist() == model.eval().generate(**batch, **settings).tolist()
    _assert_generation_counts(ours, backend)
    return generated


def check_decoding(model, batch, backend):
    """Checks each step's logits, for a model whose best two tokens may be within rounding."""
    settings = {"do_sample": False, "min_new_tokens": 4, "max_new_tokens": 4}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    optimized = optimize_with(_twin(model).eval(), backend)
    ours = optimized.generate(**batch, **settings)

    def same_tokens(row, so_far):
        return [ours.sequences[row, len(so_far)].item()]

    stock, exact = (
        each.eval().generate(**batch, **settings, prefix_allowed_tokens_fn=same_tokens)
        for each in (model, _in_float64(model))
    )
    assert stock.sequences.equal(ours.sequences)
    # generate() gives them in float32, whatever the model's dtype.
    ours_logits, stock_logits = (torch.stack(each.logits).to(model.dtype) for each in (ours, stock))
    assert_accurate(ours_logits, stock_logits, torch.stack(exact.logits).double())
    _assert_generation_counts(optimized, backend)
