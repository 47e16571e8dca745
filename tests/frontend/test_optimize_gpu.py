"""`optimize` with our kernels, Inductor and CUDA graphs."""

import copy
import gc
import types

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.accuracy import assert_accurate
from tests.support.optimize_models import (
    CountingBackend,
    assert_trains_accurately,
    batch,
    mlp,
    tiny,
    transformers,
    with_lora,
)
from torch_kernels import explain
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._target import Target

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*torch_kernels.optimize"),
]

SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 1000}


def on_gpu(model, **options):
    """The optimised model and the stock one in bfloat16, the oracle, and the backend."""
    stock, backend = model.to("cuda", torch.bfloat16), CountingBackend("inductor", Target.DEVICE)
    model = optimize_with(copy.deepcopy(stock), backend, **options)
    return model, stock, copy.deepcopy(stock).double(), backend


def gpu_batch():
    return {name: values.to("cuda") for name, values in batch(length=48).items()}


def test_training_with_fused_loss():
    *models, backend = on_gpu(tiny("llama", **SIZES), fused_loss=True, fullgraph=True)
    for _ in range(2):
        assert_trains_accurately(*models, gpu_batch())
    assert backend.mlps == backend.fused_losses == [1]


def test_lora_with_checkpointing():
    model = with_lora(tiny("llama", **SIZES))
    model.gradient_checkpointing_enable()
    *models, backend = on_gpu(model.train(), fused_loss=True)
    assert_trains_accurately(*models, gpu_batch())
    assert sum(backend.mlps) == sum(backend.fused_losses) == 1


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    """On transformers' loop, which over a static cache compiles the steps with CUDA graphs."""
    options = {"mode": "reduce-overhead", "dynamic": True}
    model, stock, exact, backend = on_gpu(tiny("llama", **SIZES).eval(), **options)
    counters.clear()
    graph_counts = []
    for _ in range(2):
        prompt = gpu_batch()["input_ids"]
        out = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            cache_implementation=cache,
            compile_config=transformers.CompileConfig(),
            min_new_tokens=6,
            max_new_tokens=6,
            output_logits=True,
            return_dict_in_generate=True,
        )
        # Near ties may pick other tokens, so the others are given the same ones.
        with torch.no_grad():
            pytorch, oracle = (each(out.sequences).logits[:, -7:-1] for each in (stock, exact))
        assert_accurate(torch.stack(out.logits, 1).bfloat16(), pytorch, oracle)
        graph_counts.append(len(backend.mlps))
    # The prompt, the first step, and at most one more for the ten steps after it.
    assert backend.mlps in ([[1, 1], [1, 1, 1]] if cache == "dynamic" else [[1]])
    assert graph_counts[0] == graph_counts[1]
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_reduce_overhead_replays_a_cuda_graph():
    model, stock, exact, backend = on_gpu(tiny("bert", **SIZES).eval(), mode="reduce-overhead")
    counters.clear()
    with torch.no_grad():
        for _ in range(4):
            inputs = gpu_batch()
            del inputs["labels"]
            assert_accurate(*(each(**inputs).logits.clone() for each in (model, stock, exact)))
    assert backend.mlps == [1]
    assert counters["inductor"]["cudagraph_recorded_non_static_inputs"] > 0
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_caller_of_the_backbone_trains_checkpointed_layers(reentrant):
    model = tiny("llama", **SIZES, num_hidden_layers=2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    *models, _ = on_gpu(model, mode="reduce-overhead")
    ids = gpu_batch()["input_ids"]

    def gradients(each):
        each.model(ids, use_cache=False).last_hidden_state[..., 0].sum().backward()
        return torch.cat([p.grad.flatten() for p in each.model.parameters()])

    assert_accurate(*map(gradients, models))
    history = explain(models[0])
    assert history.replaced["rms_norm"] >= 1
    assert history.eager_calls == 0


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_del_frees_the_weights_at_once(mode):
    model, *_ = on_gpu(tiny("llama", **SIZES), fused_loss=True, mode=mode)
    weights = sum(p.nbytes for p in model.parameters())
    gc.disable()
    try:
        for _ in range(3):
            model(**gpu_batch()).loss.backward()
            model.zero_grad()
        before = torch.cuda.memory_allocated()
        del model
        assert before - torch.cuda.memory_allocated() >= weights
    finally:
        gc.enable()


@torch.no_grad()
def test_a_pipeline_keeps_outputs_while_a_cuda_graph_replays():
    stock = mlp().to("cuda", torch.bfloat16)
    pipeline = types.SimpleNamespace(model=copy.deepcopy(stock))
    optimize_with(
        pipeline, CountingBackend("inductor", Target.DEVICE), False, mode="reduce-overhead"
    )
    inputs = torch.randn(4, 8, 16, device="cuda", dtype=torch.bfloat16)
    outputs = torch.stack([pipeline.model(x.clone()) for x in inputs])
    assert_accurate(outputs, stock(inputs), stock.double()(inputs.double()))


@torch.no_grad()
def test_the_replicas_of_data_parallel_run_their_own_parameters():
    """Trainer wraps a model so where it finds several GPUs."""
    stock = mlp().to("cuda", torch.bfloat16)
    model = optimize_with(copy.deepcopy(stock), CountingBackend("inductor", Target.DEVICE), False)
    x = torch.randn(8, 16, device="cuda", dtype=torch.bfloat16)
    out = torch.nn.DataParallel(model, device_ids=[0, 0])(x)
    assert_accurate(out, stock(x), stock.double()(x.double()))


def test_trainer_under_mixed_precision(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    stock, backend = tiny("llama", **SIZES).float(), CountingBackend("inductor", Target.DEVICE)
    model = optimize_with(copy.deepcopy(stock), backend, fused_loss=True)
    exact, start = copy.deepcopy(stock).double(), copy.deepcopy(stock).to("cuda")
    batches = [batch(length=48) for _ in range(2)]
    samples = [{name: each[name][row] for name in each} for each in batches for row in range(2)]

    def change_by_training(each, bf16):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=0.1,
            bf16=bf16,
            save_strategy="no",
            disable_tqdm=True,
        )
        arguments._n_gpu = 1  # or Trainer would use nn.DataParallel where there are more
        try:
            transformers.Trainer(each, arguments, train_dataset=samples).train()
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        pairs = zip(each.parameters(), start.parameters(), strict=True)
        return torch.cat([(after - before).flatten() for after, before in pairs])

    ours, pytorch = change_by_training(model, True), change_by_training(stock, True)
    assert_accurate(ours, pytorch, change_by_training(exact, False))
    assert backend.mlps == backend.fused_losses == [1]
