"""An op that writes to an argument, in PyTorch."""

import pytest
import torch

from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.cache import CACHE_SAMPLES, pytorch_write_cache
from tests.support import c_api
from tests.support.cached_attention import Step, assert_decodes, step_inputs
from torch_kernels import optimize, write_cache, write_cache_


def sample(name, device="cpu", dtype=torch.float32):
    return CACHE_SAMPLES[name](Maker(device, dtype))


def test_the_schema_declares_the_write():
    schema = "Kernels::write_cache_(Tensor(a!) cache, Tensor values, Tensor starts) -> ()"
    assert str(torch.ops.Kernels.write_cache_.default._schema) == schema


@pytest.mark.parametrize("name", CACHE_SAMPLES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@dtypes(*HALF_DTYPES, torch.float32, torch.float64)
def test_it_writes_in_place_and_nowhere_else(name, mode, dtype, device):
    cache, values, starts = sample(name, device, dtype)
    memory = cache.new_empty(0).set_(cache.untyped_storage())
    expected = memory.clone()
    view = expected.as_strided(cache.shape, cache.stride(), cache.storage_offset())
    view.copy_(pytorch_write_cache(cache, values, starts))
    with mode():
        assert write_cache_(cache, values, starts) is cache
    assert torch.equal(memory, expected)


def test_opcheck(device):
    results = torch.library.opcheck(torch.ops.Kernels.write_cache_.default, sample("step", device))
    assert set(results.values()) == {"SUCCESS"}


def test_autograd_notices_a_saved_tensor_that_was_overwritten(device):
    cache, values, starts = sample("step", device)
    loss = (cache * torch.ones((), device=device, requires_grad=True)).sum()
    write_cache_(cache, values, starts)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_flow_through_the_write():
    cache, values, starts = sample("ring", dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda cache, values: write_cache_(cache.clone(), values, starts),
        (cache.requires_grad_(), values.requires_grad_()),
        fast_mode=True,
        check_forward_ad=True,
    )


def test_transforms():
    cache, values, starts = sample("ring")
    expected, caches = pytorch_write_cache(cache, values, starts), torch.stack([cache, cache])
    torch.vmap(write_cache_, (0, None, None))(caches, values, starts)
    torch.func.functionalize(write_cache_)(cache, values, starts)
    assert all(torch.equal(each, expected) for each in (cache, *caches))


def test_a_functionalised_step_updates_its_caches(device):
    assert_decodes(torch.compile(Step(), backend="aot_eager", fullgraph=True), device)


@pytest.mark.slow
def test_an_optimised_step_updates_its_caches(device):
    assert_decodes(optimize(Step(), fullgraph=True), device)


@pytest.mark.slow
def test_inductor_copies_no_cache(device):
    from torch._inductor.utils import run_and_get_code

    compiled = torch.compile(torch.ops.Kernels.write_cache_, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, *sample("step", device))
    assert "Kernels.write_cache_.default(arg0_1," in code
    assert "empty_strided_" + device + "(" not in code


def test_an_export_has_the_functional_op():
    program = torch.export.export(Step(), step_inputs("cpu")).run_decompositions()
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.Kernels.write_cache.default) == 2
    assert_decodes(program.module(), "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, v, s: (c[0], v, s), r"cache has shape \[2, 9, 16\]"),
        (lambda c, v, s: (c, v.half(), s), "values has dtype float16"),
        (lambda c, v, s: (c, c.repeat(1, 1, 2, 1), s), r"needs \[3, 2, at most 9, 16\]"),
        (lambda c, v, s: (c, v[:, :1], s), r"values has shape \[3, 1, 1, 16\]"),
        (lambda c, v, s: (c, v, s[:2]), r"starts has shape \[2\]"),
        (lambda c, v, s: (c, v, s.float()), "starts has dtype float32"),
    ],
)
@pytest.mark.parametrize("function", [write_cache, write_cache_])
def test_a_bad_call_writes_nothing(change, message, function, device):
    cache, values, starts = sample("step", device)
    before = cache.clone()
    with pytest.raises(RuntimeError, match=message):
        function(*change(cache, values, starts))
    assert torch.equal(cache, before)


def test_a_cache_whose_elements_share_memory_is_refused(device):
    cache, values, starts = sample("step", device)
    with pytest.raises(RuntimeError, match=r"overlap|single memory location"):
        write_cache_(cache[:1].expand_as(cache), values, starts)


@pytest.mark.gpu
def test_the_kernel_refuses_values_from_the_cache_itself():
    cache, _, starts = sample("step", "cuda")
    with pytest.raises(RuntimeError, match="values overlaps the memory"):
        write_cache_(cache, cache[:, :, :2], starts)


@pytest.mark.gpu
def test_a_graph_replays_at_the_current_starts():
    cache, values, starts = sample("step", "cuda")
    launched = c_api.kernel_launched_by(lambda: write_cache_(cache, values, starts))
    assert launched == "write_cache in place"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        write_cache_(cache, values, starts)
    expected = pytorch_write_cache(cache, values, starts.add_(1))
    graph.replay()
    assert torch.equal(cache, expected)
