"""Decoding, training, graphs and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_kernels
from tests.op_table import HALF_DTYPES, dtypes
from tests.support import c_api
from tests.support.attention_checks import (
    KERNEL,
    Problem,
    assert_hidden_parts_are_zero,
    assert_right,
    run_forward,
    run_training,
)
from tests.support.attention_problems import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    PATTERNS,
    as_mask,
    between,
    block_sparse,
    cases,
    causal_or_not,
    coin,
    integers,
    main_head_sizes,
    make,
    ours,
    positions,
    with_nans,
)
from tests.support.differentiation import values_and_gradients, with_grad
from tests.support.memory import peak_bytes
from torch_kernels._tuning import forced

pytestmark = pytest.mark.hopper


class TestDecoding:
    @cases("shape", [(1, 1, 1), (1, 8, 2), (5, 8, 2), (16, 8, 1), (11, 7, 1), (64, 2, 1)])
    @main_head_sizes
    @dtypes(*HALF_DTYPES)
    def test_heads_that_share_a_strip(self, shape, head_size, dtype, check):
        queries, heads, key_heads = shape
        problem = make(queries, 700, head_size, heads=heads, key_heads=key_heads, dtype=dtype)
        check(problem.but(causal=True, lower_right=True))

    @cases("splits", [0, 1, 3, 35])
    @cases("feature", ["plain", "lengths", "window", "padding", "rows", "per_head", "bias"])
    @main_head_sizes
    def test_splits(self, splits, feature, head_size):
        lengths = integers(8900, 0, 3000)
        options = {
            "plain": dict,
            "lengths": lambda: {"lengths": lengths, "causal": True, "lower_right": True},
            "window": lambda: {"lengths": lengths, "window": (700, 0), "lower_right": True},
            "padding": lambda: {"mask": between([8000, 0, 129], [8900, 0, 4000], 8900)},
            "rows": lambda: {"mask": coin(3, 1, 3, 8900, chance=0.01)},
            "per_head": lambda: {"mask": coin(1, 4, 1, 8900, chance=0.01)},
            "bias": lambda: {"mask": as_mask(coin(3, 1, 3, 8900), FP32, noise=3.0)},
        }[feature]()
        k, v = torch.randn(2, 3, 1, 8900, head_size, device=DEVICE, dtype=BF16)
        problem = make(3, 1, head_size, batch=3, heads=4).but(k=k, v=v, **options)
        with forced("attention", splits=splits):
            out = run_forward(problem)
        assert "decoding" in c_api.last_kernel()
        assert_right((out,), problem)
        assert_hidden_parts_are_zero((out,), problem)

    def test_more_jobs_than_sms(self, check):
        lengths = positions(40).int() * 17
        check(make(2, 640, batch=40, heads=8, key_heads=4).but(lengths=lengths))

    def test_a_part_of_a_longer_cache(self, check):
        problem = make(1, 900, 128, heads=8, key_heads=2)
        k, v = (x[:, :, :777] for x in with_nans(problem, between([777], [900], 900))[1:3])
        check(problem.but(k=k, v=v))


# Each gives the ordered backward pass other key blocks to wait for.
SPARSITIES = {
    "full": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (130, 70)},
    "lengths": lambda: {"lengths": integers(0, 300), "causal": True, "lower_right": True},
    "block_sparse": lambda: {"mask": block_sparse()},
    "left_padding": lambda: {"mask": PATTERNS["left_padding"]()},
}


class TestTraining:
    @main_head_sizes
    def test_float16_probabilities_of_a_long_row_keep_their_bits(self, head_size):
        problem = make(32, 2**18, head_size, batch=1, heads=1, dtype=FP16)
        grad = 64 * problem.incoming_gradient()
        assert_right(run_training(problem, grad), problem, grad)

    @cases("wanted", ["q", "k", "v", "qk", "qv", "kv"])
    @main_head_sizes
    def test_some_of_the_gradients(self, wanted, head_size):
        problem = make(300, 300, head_size, heads=4, key_heads=2).but(causal=True)
        grad, needs = problem.incoming_gradient(), [name in wanted for name in "qkv"]
        out, *found = run_training(problem, grad, needs)
        assert [x.shape != (0,) for x in found] == needs
        assert_right((out, *(x if x.numel() else None for x in found)), problem, grad)

    @cases("sparsity", SPARSITIES)
    @main_head_sizes
    def test_the_ordered_backward_repeats_its_bits(self, sparsity, head_size):
        problem = make(400, 600, head_size, key_heads=1).but(**sparsity())
        grad = problem.incoming_gradient()
        first, *others = (run_training(problem, grad, deterministic=True) for _ in range(3))
        assert "ordered" in c_api.last_kernel()
        assert_right(first, problem, grad)
        assert all(all(map(torch.equal, first, other)) for other in others)

    @cases("shape", {"many_heads": (600, 600, 40), "many_blocks": (130, 18000, 1)})
    @causal_or_not
    def test_the_ordered_backward_with_more_jobs_than_sms(self, shape, causal):
        problem = make(*shape[:2], heads=shape[2]).but(causal=causal, lower_right=True)
        grad = problem.incoming_gradient()
        first, second = (run_training(problem, grad, deterministic=True) for _ in range(2))
        assert_right(first, problem, grad)
        assert all(map(torch.equal, first, second))

    @cases("sparsity", SPARSITIES)
    def test_autograd_runs_the_kernels(self, sparsity):
        problem = make(400, 600).but(**sparsity())
        grad, results = problem.incoming_gradient(), []

        def train():
            results.extend(values_and_gradients(ours(problem), problem[:3], [grad])[0])

        assert c_api.kernel_launched_by(train).startswith(f"{KERNEL} backward head")
        assert_right(results, problem, grad)

    @pytest.mark.usefixtures("_deterministic")
    def test_deterministic_mode_also_under_checkpointing(self):
        problem = make(400, 900).but(mask=coin(2, 1, 1, 900))
        grad, leaves = problem.incoming_gradient(), with_grad(problem[:3])
        out = ours(problem)(*leaves)
        expected = torch.autograd.grad(out, leaves, grad, retain_graph=True)
        assert "ordered" in c_api.kernel_launched_by(lambda: out.backward(grad))
        assert all(map(torch.equal, (leaf.grad for leaf in leaves), expected))
        assert torch.equal(grad, problem.incoming_gradient())
        for reentrant in (False, True):
            leaves = with_grad(problem[:3])
            checkpoint(ours(problem), *leaves, use_reentrant=reentrant).backward(grad)
            assert all(map(torch.equal, (leaf.grad for leaf in leaves), expected))


class TestRuntime:
    @cases("queries", [2, 300])
    @cases("kind", [torch.bool, BF16])
    def test_a_graph_replays_with_new_masks_and_lengths(self, queries, kind):
        """A capture also fails if anything in it waits for the GPU."""

        def masking(first, length):
            mask = as_mask(between([first, 0], [700, 700 - first], 700), kind)
            return {"mask": mask, "lengths": integers(700, length)}

        problem = make(queries, 700).but(**masking(600, 50))
        grad, graph = problem.incoming_gradient(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results, _ = values_and_gradients(ours(problem), problem[:3], [grad])
        for first, length in (0, 700), (300, 129), (300, 129), (700, 0), (1, 699):
            for name, values in masking(first, length).items():
                getattr(problem, name).copy_(values)
            problem.q.normal_()
            graph.replay()
            assert_right([x.detach() for x in results], problem, grad)

    @pytest.mark.usefixtures("_deterministic")
    @cases("queries", [8, 512])
    def test_launches_back_to_back_in_a_graph(self, queries):
        """Each may start before the last has ended, reads its output and reuses its scratch."""
        problem = make(queries, 512, batch=8, heads=12)
        masks = [None, *(between([64 * i], [512 - 32 * i], 512) for i in range(4))]

        def chain(pause):
            def layers(x, k, v):
                for mask in masks:
                    x = torch_kernels.attention(x, k, v, mask, scale=0.5)
                    pause()
                    if x.requires_grad:
                        x.register_hook(lambda _: pause())
                return x

            with torch.no_grad():
                out = layers(*problem[:3])
            return out, *values_and_gradients(layers, problem[:3], [problem.q])[0]

        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = chain(lambda: None)
        for _ in range(3):
            graph.replay()
            assert all(map(torch.equal, results, expected))

    def test_eight_threads_on_streams_of_their_own(self):
        problems = [make(5 + 60 * i, 500, heads=24).but(mask=coin(2, 1, 1, 500)) for i in range(8)]
        start = threading.Barrier(len(problems))
        torch.cuda.synchronize()

        def call(problem):
            with torch.cuda.stream(torch.cuda.Stream()):
                start.wait()
                outputs = [ours(problem)(*problem[:3]) for _ in range(5)]
                torch.cuda.current_stream().synchronize()
            return outputs

        with ThreadPoolExecutor(len(problems)) as pool:
            results = list(pool.map(call, problems))
        for problem, (first, *others) in zip(problems, results, strict=True):
            assert_right((first,), problem)
            assert all(torch.equal(first, other) for other in others)

    @cases("tokens", [4096, 65536])
    def test_memory_is_linear_in_the_sequence(self, tokens):
        q, k, v, grad = torch.randn(4, 1, 8, tokens, 128, device=DEVICE, dtype=BF16)
        problem = Problem(q, k, v, between([100], [tokens], tokens), causal=True)
        run = ours(problem)
        # Beside the results, only q's gradient in float32 is as large as an operand.
        assert peak_bytes(lambda: run(q, k, v), DEVICE) < 1.25 * q.nbytes
        training = peak_bytes(lambda: values_and_gradients(run, (q, k, v), [grad]), DEVICE)
        assert training < 7 * q.nbytes

        (out, grad_q, *_), _ = values_and_gradients(run, (q, k, v), [grad])
        last = slice(None), slice(-1, None), slice(-64, None)
        tail = problem.but(q=q[last], k=k[:, -1:], v=v[:, -1:], lower_right=True)
        assert_right((out[last].detach(), grad_q[last], None, None), tail, grad[last])


@pytest.mark.large
class TestMoreThan2ToThe31Elements:
    @pytest.fixture(autouse=True)
    def _room(self):
        if torch.cuda.mem_get_info()[0] < 36 * 2**30:
            pytest.skip("needs 36 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()

    def test_operands(self):
        x = torch.randn(2050, 64, 128, 128, device=DEVICE, dtype=BF16)
        problem = Problem(x, x, x, scale=0.01)
        results, _ = values_and_gradients(ours(problem), (x, x, x), [x])
        last = x[-1:]
        assert_right(
            [y[-1:].detach() for y in results], Problem(last, last, last, scale=0.01), last
        )

    def test_a_mask(self):
        problem = make(47000, 47000, 8, batch=1, heads=1)
        mask = torch.zeros(47000, 47000, dtype=torch.bool, device=DEVICE)
        mask[-100:] = coin(100, 47000, chance=0.01)
        grad = problem.incoming_gradient()
        out, grad_q, grad_k, grad_v = run_training(problem.but(mask=mask), grad)
        tail = problem.but(q=problem.q[:, :, -100:], mask=mask[-100:])
        assert_right(
            (out[:, :, -100:], grad_q[:, :, -100:], grad_k, grad_v), tail, grad[:, :, -100:]
        )
