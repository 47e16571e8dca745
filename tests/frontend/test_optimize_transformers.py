"""Optimised transformers models stay in one graph, by whichever way they are called."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_kernels
from tests.support.optimize_models import (
    CountingBackend,
    assert_trains_alike,
    batch,
    optimized_with,
    stock_and_optimized,
    tiny,
    transformers,
    with_lora,
)
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*torch_kernels.optimize")]


def assert_generates_alike(model, stock, tokens, **options):
    inputs = batch()
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "output_logits": True}
    ours, theirs = (
        each.eval().generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"].flip(1),
            return_dict_in_generate=True,
            **options,
        )
        for each in (model, stock)
    )
    assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))


@pytest.mark.parametrize(("name", "layers"), [("bert", 1), ("gpt2", 1), ("vit", 1), ("t5", 2)])
def test_training_is_one_graph(name, layers):
    stock, model, backend = stock_and_optimized(tiny(name))
    inputs = batch(name)
    assert_trains_alike(model, stock, inputs)
    assert backend.mlps == [layers]
    assert model(**inputs).keys() == stock(**inputs).keys()


@pytest.mark.parametrize(
    ("name", "layers", "reentrant"), [("llama", 1, False), ("llama", 1, True), ("t5", 2, False)]
)
def test_checkpointing_is_one_graph(name, layers, reentrant):
    stock, model, backend = stock_and_optimized(tiny(name), "aot_eager")
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model, stock, batch())
    assert backend.mlps == [layers]


def test_checkpointing_may_start_after_the_first_call():
    stock, model, backend = stock_and_optimized(with_lora(tiny("llama")))
    model(**batch())
    model.gradient_checkpointing_enable()
    assert_trains_alike(model, stock, batch())
    assert backend.mlps == [1, 1]


@pytest.mark.parametrize(("reentrant", "fused_losses"), [(False, [1]), (True, [0, 1])])
def test_lora_after_checkpointing_and_optimize_trains(reentrant, fused_losses):
    model = tiny("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock, model, backend = stock_and_optimized(model, fused_loss=True)
    assert_trains_alike(with_lora(model), with_lora(stock), batch())
    assert sum(backend.mlps) == 1
    assert backend.fused_losses == fused_losses


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_may_be_disabled_and_merged_after_the_first_call():
    stock, model, backend = stock_and_optimized(with_lora(tiny("gpt2"), ["c_attn"]))
    inputs = batch()
    adapted = stock(**inputs).logits
    assert_close(model(**inputs).logits, adapted)
    with model.disable_adapter(), stock.disable_adapter():
        assert_close(model(**inputs).logits, stock(**inputs).logits)
    assert_close(model.merge_and_unload()(**inputs).logits, adapted)
    assert backend.mlps == [1, 1, 1]


def test_transformers_loop_compiles_the_prompt_the_first_step_and_all_other_steps():
    stock, model, backend = stock_and_optimized(tiny("gpt2"))
    assert_generates_alike(model, stock, tokens=8, disable_compile=True)
    assert backend.mlps == [1, 1, 1]


def test_generate_compiles_the_encoder_and_records_no_cuda_graph_of_a_growing_cache():
    stock, backend = tiny("t5"), CountingBackend()
    model = optimize_with(copy.deepcopy(stock), backend, mode="reduce-overhead")
    assert_generates_alike(model, stock, tokens=2, disable_compile=True)
    assert backend.mlps == [1, 1, 1]
    assert backend.modes == [None] * 3


def test_generate_over_a_static_cache_uses_our_backend():
    stock, model, backend = stock_and_optimized(tiny("llama"))
    config = transformers.CompileConfig()
    config._compile_all_devices = True
    model.generation_config.update(cache_implementation="static", compile_config=config)
    for _ in range(2):
        assert_generates_alike(model, stock, tokens=4)
    assert (backend.mlps, backend.modes) == ([1], ["reduce-overhead"])
    assert torch_kernels.explain(model).compiled_calls >= 6


@torch.no_grad()
def test_the_steps_over_a_static_cache_keep_fp8():
    steps = Backend(compiler="eager", precision="fp8")
    model = optimize_with(tiny("llama").float(), steps)
    model.get_compiled_call(None)(torch.ones(1, 1, dtype=torch.long), use_cache=False)
    assert any(each.pattern == "scaled_gemm" and not each.reason for each in steps.graphs[0])


def test_generate_of_a_model_inside_the_optimised_one_is_compiled():
    stock, outer, backend = stock_and_optimized(nn.Sequential(tiny("gpt2")))
    assert_generates_alike(outer[0], stock[0], tokens=1)
    assert backend.mlps == [1]


def test_hidden_states_may_be_asked_for_after_the_first_call():
    stock, model, _ = stock_and_optimized(tiny("vit"))
    inputs = batch("vit")
    model(**inputs)
    ours, theirs = (each(**inputs, output_hidden_states=True) for each in (model, stock))
    assert_close(ours.hidden_states, theirs.hidden_states)


def test_what_is_saved_is_a_stock_model(tmp_path):
    stock, model, _ = stock_and_optimized(tiny("llama"), fused_loss=True)
    for name, each in ("ours", model), ("stock", stock):
        each.save_pretrained(tmp_path / name)
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("ours", "stock")
    )
    assert ours == theirs


def test_optimized_with_leaves_every_module_as_it_was():
    model = tiny("t5")
    model.gradient_checkpointing_enable()
    before = [dict(vars(module)) for module in model.modules()]
    with optimized_with(model, CountingBackend()), torch.compiler.set_stance("force_eager"):
        model(**batch())
    assert [vars(module).keys() for module in model.modules()] == [each.keys() for each in before]
    for module, attributes in zip(model.modules(), before, strict=True):
        assert all(vars(module)[name] is value for name, value in attributes.items())


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield lambda **options: accelerate.Accelerator(cpu=True, **options)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def linear_layers():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))


def test_accelerate_wraps_copies_and_unwraps_an_optimised_model(accelerator):
    accelerator, backend = (
        accelerator(mixed_precision="bf16"),
        CountingBackend(target=Target.HOPPER),
    )
    model, x = linear_layers(), torch.randn(5, 64)
    signature = inspect.signature(model.forward)
    model = accelerator.prepare(optimize_with(model, backend))
    out = model(x)
    assert torch.equal(out, out.bfloat16().float())
    assert inspect.signature(model.forward) == signature

    twin = copy.deepcopy(model)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(twin(x), out)

    out = accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x)
    assert not torch.equal(out, out.bfloat16().float())
    assert backend.mlps == [1, 0], "float32 is not served, but should reach the backend"


def test_a_model_that_accelerate_has_wrapped_can_be_optimised(accelerator):
    accelerator, backend = (
        accelerator(mixed_precision="bf16"),
        CountingBackend(target=Target.HOPPER),
    )
    stock, x = linear_layers(), torch.randn(5, 64)
    model = optimize_with(accelerator.prepare(copy.deepcopy(stock)), backend)
    assert model(x).dtype == torch.float32
    assert sum(backend.mlps) == 1
    assert torch.equal(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x), stock(x))
    assert torch_kernels.explain(model).calls == {"Sequential": (2, 0)}


@pytest.mark.parametrize("is_prepared_first", [False, True])
def test_fused_loss_works_on_either_side_of_accelerate(accelerator, is_prepared_first):
    accelerator = accelerator(mixed_precision="bf16")
    prepare = accelerator.prepare
    model, backend = tiny("gpt2").float(), CountingBackend()
    if is_prepared_first:
        model = optimize_with(prepare(model), backend, fused_loss=True)
    else:
        model = prepare(optimize_with(model, backend, fused_loss=True))
    out = model(**batch())
    assert out.logits is None
    assert out.loss.dtype == torch.float32
    assert sum(backend.mlps) == sum(backend.fused_losses) == 1
    unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    with torch.compiler.set_stance("force_eager"):
        assert unwrapped(**batch()).logits is None


@pytest.mark.usefixtures("accelerator")
def test_trainer_takes_the_same_steps_and_evaluates(tmp_path):
    stock, model, backend = stock_and_optimized(tiny("llama"), fused_loss=True)
    inputs = [batch() for _ in range(4)]
    samples = [
        {name: values[row] for name, values in each.items()} | {"unused": "text"}
        for each in inputs
        for row in range(2)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )

    def metrics(prediction):
        return {"logits": prediction.predictions.std().item()}

    results = []
    for each in (model, stock):
        trainer = transformers.Trainer(
            each, arguments, train_dataset=samples, compute_metrics=metrics
        )
        assert trainer.model_accepts_loss_kwargs
        trainer.train()
        result = trainer.evaluate(samples)
        results.append(torch.tensor([result["eval_loss"], result["eval_logits"]]))
    assert_close(model.state_dict(), stock.state_dict())
    assert_close(*results)
    assert (backend.mlps, backend.fused_losses) == ([1, 1], [1, 0])
