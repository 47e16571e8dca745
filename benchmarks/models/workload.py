"""A row's model and batches, the same in every process."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor
from transformers import (
    BertForSequenceClassification,
    BertModel,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    ResNetModel,
)

from benchmarks.models.check import Sample
from benchmarks.models.rows import Row

Batch = dict[str, Tensor]

_IGNORED = -100
_SAMPLED_ELEMENTS = 16384
_ORACLE_CHUNKS = 4
_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 128256,
}
_TINY = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 512}


def _architecture(row: Row, tiny: bool) -> tuple[type, dict[str, Any]]:
    """The class, and where its configuration is not the default."""
    if row.model == "resnet":
        return ResNetModel, {"depths": [1, 1], "hidden_sizes": [64, 128]} if tiny else {}
    shrunk = _TINY if tiny else {}
    if row.model == "gpt2":
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        no_special_tokens = dict.fromkeys(["bos_token_id", "eos_token_id"])
        return GPT2LMHeadModel, no_dropout | no_special_tokens | shrunk
    if tiny:
        shrunk = shrunk | {"intermediate_size": 256}
    if row.model == "llama":
        return LlamaForCausalLM, _LLAMA | shrunk | ({"num_key_value_heads": 1} if tiny else {})
    if row.task == "inference":
        return BertModel, shrunk
    # Otherwise the first call sets it, and the second compiles again.
    return BertForSequenceClassification, shrunk | {"problem_type": "single_label_classification"}


def _build_model(row: Row, device: str, layers: int | None, tiny: bool) -> torch.nn.Module:
    model_class, settings = _architecture(row, tiny)
    if layers:
        settings = settings | {"num_hidden_layers": layers}
    config = model_class.config_class(use_cache=False, **settings)
    torch.manual_seed(0)
    # Not a cast afterwards, which would round the rotary frequencies too.
    torch.set_default_dtype(
        torch.float32 if row.on_cpu or row.task == "fine-tuning" else torch.bfloat16
    )
    try:
        with torch.device(device):
            model = model_class(config)
    finally:
        torch.set_default_dtype(torch.float32)
    if row.task == "fine-tuning" and row.is_causal:
        lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    # As initialised, biases, norms' weights and adapters could be dropped unnoticed.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "lora_B" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    if row.model == "resnet":
        model = model.to(memory_format=torch.channels_last)
    return model.train(row.task != "inference")


def _make_batch(row: Row, size: int, length: int, config: Any) -> Batch:
    generator = torch.Generator().manual_seed(length)
    if row.model == "resnet":
        pixels = torch.randn(size, length, length, 3, generator=generator, dtype=torch.bfloat16)
        return {"pixel_values": pixels.permute(0, 3, 1, 2)}
    tokens = torch.randint(1, config.vocab_size, (size, length), generator=generator)
    if row.task == "inference":
        return {"input_ids": tokens}
    if row.task == "training":
        return {"input_ids": tokens, "labels": tokens.clone()}
    lengths = torch.randint(length // 4, length + 1, (size, 1), generator=generator)
    lengths[0] = length
    live = torch.arange(length) < lengths
    # One class for all: with random ones the gradients cancel, and only dropout's noise is left.
    labels = tokens.where(live, _IGNORED) if row.is_causal else torch.zeros(size, dtype=torch.long)
    return {"input_ids": tokens * live, "attention_mask": live.long(), "labels": labels}


def _some_elements(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().flatten()
    if len(flat) > _SAMPLED_ELEMENTS:
        generator = torch.Generator().manual_seed(0)
        flat = flat[torch.randint(len(flat), (_SAMPLED_ELEMENTS,), generator=generator)]
    return flat.double().cpu().numpy()


class Workload:
    """`forward` is what is timed: the model, until a variant replaces it."""

    def __init__(self, row: Row, device: str, layers: int | None, tiny: bool) -> None:
        transformers.logging.disable_progress_bar()
        self.row, self.device = row, device
        self.model = _build_model(row, device, layers, tiny)
        self.forward: Callable[..., Any] = self.model
        self._trained = [p for p in self.model.parameters() if p.requires_grad]
        size = min(row.batch, 4) if tiny else row.batch
        self.batches = []
        for length in row.lengths:
            batch = _make_batch(row, size, length // 8 if tiny else length, self.model.config)
            self.batches.append({name: tensor.to(device) for name, tensor in batch.items()})
        # This skips the graph for the first length alone, which the second graph would replace.
        for tensor in self.batches[0].values():
            if len(row.lengths) > 1 and tensor.ndim == 2:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)

    def step(self, batch: Batch) -> Tensor:
        """Returns the output, or the loss after its backward pass."""
        if self.row.task == "inference":
            with torch.no_grad():
                return self.forward(**batch).last_hidden_state
        self.drop_gradients()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.row.task == "fine-tuning"):
            loss = self.forward(**batch).loss
        loss.backward()
        return loss.detach()

    def drop_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def sample(self) -> Sample:
        """What a step on the last batch gives."""
        return self._sample(self.model, self.step(self.batches[-1]))

    def exact_sample(self) -> Sample:
        """The same at a higher precision and with no dropout, in chunks to save memory."""
        self.drop_gradients()
        dtype = torch.float64 if self.row.on_cpu else torch.float32
        model, batch = copy.deepcopy(self.model).to(dtype).eval(), self.batches[-1]
        if self.row.task == "inference":
            batch = {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return self._sample(model, model(**batch).last_hidden_state)
        losses = []
        for tensors in zip(*(t.chunk(_ORACLE_CHUNKS) for t in batch.values()), strict=True):
            chunk = dict(zip(batch, tensors, strict=True))
            loss = model(**chunk).loss * self._target_count(chunk) / self._target_count(batch)
            loss.backward()
            losses.append(loss.detach())
        return self._sample(model, torch.stack(losses).sum())

    def _target_count(self, batch: Batch) -> int:
        targets = batch["labels"][:, 1:] if self.row.is_causal else batch["labels"]
        return int((targets != _IGNORED).sum())

    def _sample(self, model: torch.nn.Module, result: Tensor) -> Sample:
        if self.row.task == "inference":
            return {"the output": _some_elements(result)}
        sample = {
            f"the gradient of {name}": _some_elements(parameter.grad)
            for name, parameter in model.named_parameters()
            # Softmax ignores the keys' bias, so that gradient is rounding noise alone.
            if parameter.grad is not None and not name.endswith("key.bias")
        }
        if self.row.is_causal:
            return sample | {"the loss": _some_elements(result)}
        # Under dropout, the errors of a few numbers are a matter of luck.
        return {name: values for name, values in sample.items() if "classifier.bias" not in name}
