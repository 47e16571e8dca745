"""Calls of kernels: bounds, and what the arguments may be."""

import threading

import numpy as np
import pytest
import torch

from tests.support.loop_kernels import (
    ALSO_ON_OPENCL,
    assert_as_python,
    raises_at,
    run_on,
    variant_of,
)
from tvm_bridge import kernel


@kernel
def shifted(x, shift, out):
    for i in range(len(out)):
        out[i] = 2 * x[i + shift]


@kernel
def gather(table, rows, out):
    for i in range(len(rows)):
        for j in range(out.shape[1]):
            out[i, j] = table[rows[i], j]


def verdict(compiled, *args, device="cuda"):
    shapes = [getattr(x, "shape", x) for x in args]
    return variant_of(compiled, *args).judge(device)(shapes)


@ALSO_ON_OPENCL
def test_an_index_out_of_bounds_is_an_error_before_anything_is_written(device):
    x, out = torch.ones(5, device=device), torch.zeros(5, device=device)
    for shift, index in (1, 5), (-6, -6):
        message = rf"index {index} is out of bounds for dimension 0 of x, whose shape is \[5\]"
        with raises_at(IndexError, shifted.function, "x[i + shift]", message):
            shifted(x, shift, out)
    assert not out.any()
    assert_as_python(shifted, np.arange(5, dtype=np.float32), -5, np.zeros(5, "f"), device=device)


def test_guards_triangles_and_flat_indices_are_proved_on_the_host():
    @kernel
    def guarded(x, flat, out):
        n = len(x)
        for i in range(n):
            for j in range(i + 1):
                out[i, j] = x[i - j] + flat[i * n + j] + x[(i + j) % n] + x[min(i + 1, n - 1)]
                if i > 0 and x[i - 1] > 0:
                    out[i, j] += x[i + 1] if i != n - 1 else x[(i + j) // 2]
                if not (j < 2 or j + 2 >= n):
                    out[i, j] += x[j - 2] + x[j + 2]

    for n in 0, 1, 6:
        args = np.arange(n * 1.0), np.arange(n * n * 1.0), np.zeros((n, n))
        assert verdict(guarded, *args).is_fast
        assert not verdict(guarded, *args).may_fail
        assert_as_python(guarded, *args)


def test_an_index_that_the_host_cannot_decide_still_writes_nothing():
    @kernel
    def pack(n, out):
        count = 0
        for i in range(n):
            for _ in range(i):
                out[count] = i
                count += 1

    assert_as_python(pack, 4, np.zeros(6))
    out = np.zeros(5)
    with raises_at(IndexError, pack.function, "out[count]", "index 5 is out of bounds"):
        pack(4, out)
    assert not out.any()


@ALSO_ON_OPENCL
def test_an_index_from_data_is_checked_as_the_kernel_runs(device):
    table, out = np.arange(12.0).reshape(4, 3), np.zeros((2, 3))
    assert_as_python(gather, table, np.array([3, -4]), out, device=device)
    for bad in 4, -5, 2**32, 2**62:
        message = "or beyond" if bad == 2**62 else f"index {bad} is out of bounds for dimension 0"
        with raises_at(IndexError, gather.function, "table[rows", message):
            run_on(device, gather, table, np.array([0, bad]), out)
    assert_as_python(gather, table, np.array([1, 1]), out, device=device)


@ALSO_ON_OPENCL
def test_a_bad_store_stays_inside_its_tensor(device):
    @kernel
    def count(values, divisor, bins):
        for i in range(len(values)):
            bins[values[i] // divisor[0]] += 1

    memory, one = torch.zeros(12, device=device), torch.ones(1, dtype=torch.int64, device=device)
    with pytest.raises(IndexError, match="index 4 is out"):
        count(torch.tensor([0, 4, -5, 7], device=device), one, memory[4:8])
    assert not memory[:4].any()
    assert not memory[8:].any()
    with raises_at(ZeroDivisionError, count.function, "// divisor", "division or modulo by zero"):
        count(one, 0 * one, memory)


def test_an_index_under_a_condition_on_data_fails_only_if_it_is_reached():
    @kernel
    def following(x, out):
        for i in range(len(x)):
            if x[i] > 0:
                out[i] = x[i + 1]

    assert_as_python(following, np.array([1.0, 2, 0]), np.zeros(3))
    with pytest.raises(IndexError, match="index 3"):
        following(np.ones(3), np.zeros(3))


def test_a_new_size_compiles_nothing(builds):
    fresh = kernel(shifted.function)
    for length, shift in (5, 0), (0, 0), (1, -1), (100_001, -7):
        assert_as_python(fresh, np.arange(length * 1.0), shift, np.zeros(length))
    assert len(builds) == 1


@ALSO_ON_OPENCL
def test_strided_offset_and_negated_tensors(device):
    memory = torch.arange(6000.0, device=device)
    for x in memory[1:1001], memory[::6], memory[:1].expand(1000), torch._neg_view(memory[:1000]):
        frame = torch.zeros(1002, 2, device=device)
        for out in frame[1:-1, 0], frame.view(-1)[1:1001]:
            frame.zero_()
            shifted(x, 0, out)
            assert torch.equal(out, 2 * x)
            assert frame.count_nonzero() == out.count_nonzero()


def test_numpy_views_and_mixed_libraries():
    x, out = np.arange(8, dtype=np.float32), torch.zeros(8)
    x.flags.writeable = False
    shifted(x[::-1], 0, out)
    assert out.tolist() == [14, 12, 10, 8, 6, 4, 2, 0]
    unaligned = np.zeros(33, np.uint8)[1:].view(np.float32)
    shifted(out=unaligned, shift=np.int32(0), x=x)
    np.testing.assert_array_equal(unaligned, 2 * x)


@ALSO_ON_OPENCL
def test_one_tensor_as_two_arguments_behaves_as_in_python(device):
    x = torch.ones(2000, device=device)
    shifted(x, 0, x)
    assert (x == 2).all()
    x = x[:20]
    shifted(x, -1, x)
    assert x.tolist() == [2.0 ** (i + 2) for i in range(20)]


def test_views_of_one_tensor_must_be_the_same_or_apart():
    x = torch.ones(4, 2)
    shifted(x[:, 0], 0, x[:, 1])
    assert x.tolist() == [[1, 2]] * 4
    with pytest.raises(ValueError, match="x and out overlap in memory"):
        shifted(x.view(-1)[1:], 0, x.view(-1)[:-1])


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([1.0], 0, np.zeros(1)), TypeError, "x is a list"),
        ((np.ones(1), 0, 3), TypeError, "out is 3, but needs to be a tensor"),
        ((np.ones(1), 0), TypeError, "shifted: missing a required argument: 'out'"),
        ((np.ones(1, complex), 0, np.zeros(1)), TypeError, "x has dtype complex128"),
        ((np.ones(1, ">f4"), 0, np.zeros(1)), TypeError, "x has dtype >f4"),
        ((np.ones(1), 2**63, np.zeros(1)), ValueError, "does not fit in 64 bits"),
        (
            (np.ones(2), 0, np.broadcast_to(0.0, 2)),
            ValueError,
            "out is stored to, but is read-only",
        ),
        ((np.ones(2), 0, torch.zeros(1).expand(2)), ValueError, "elements may share memory"),
        ((torch.ones(1, device="meta"), 0, np.zeros(1)), ValueError, "x is torch.strided on meta"),
        ((torch.ones(1, requires_grad=True), 0, np.zeros(1)), RuntimeError, "requires a gradient"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        shifted(*args)


def test_autograd_sees_that_a_saved_tensor_was_overwritten():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    shifted(torch.ones(3), 0, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_eight_threads_make_the_first_call_at_once(device, builds):
    fresh, start = kernel(shifted.function), threading.Barrier(8)
    x, outs = torch.arange(100.0, device=device), torch.zeros(8, 100, device=device)

    def call(out):
        start.wait()
        fresh(x, 0, out)

    threads = [threading.Thread(target=call, args=(out,)) for out in outs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(outs, 2 * x.expand(8, 100))
    assert len(builds) == 1


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit.trace)")
def test_tensors_that_a_plain_call_cannot_serve():
    def call(x):
        out = torch.zeros(3)
        shifted(x, 0, out)
        return out

    with pytest.raises(ValueError, match="x is nested on cpu"):
        call(torch.nested.nested_tensor([torch.ones(3)]))
    with pytest.raises(RuntimeError, match="cannot see a plain call"):
        torch.vmap(call)(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="cannot see a plain call"):
        torch.jit.trace(call, torch.ones(3))


def test_large_sizes_take_the_version_with_64_bit_indices():
    judge = variant_of(shifted, np.zeros(1), 0, np.zeros(1)).judge("cuda")
    assert judge([(2**29 - 1,), 0, (2**29 - 1,)]).is_fast
    for values in [(2**31 + 5,), 0, (2**31 + 5,)], [(2**31 + 5,), 2**31, (5,)]:
        assert not judge(values).is_fast
        assert not judge(values).may_fail


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 7
    out = torch.zeros_like(x)  # In place, the shift would keep the loop in one thread.
    shifted(x, 0, out)
    assert out[-3:].tolist() == [2, 2, 14]
    assert out[:-1].min() == out[:-1].max() == 2


@pytest.mark.gpu
def test_streams_graphs_and_mixed_devices():
    fresh = kernel(shifted.function)
    x, out = torch.zeros(2, 2**16, device="cuda")
    rows, table = (
        torch.zeros(1, dtype=torch.int64, device="cuda"),
        torch.ones(2, 1, 1, device="cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fresh(x, 0, out)  # The very first call.
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            gather(table[0], rows, table[1])
    x.fill_(3)
    graph.replay()
    assert (out == 6).all()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.fill_(5)
        fresh(x, 0, out)
        assert (out == 10).all()
    with pytest.raises(ValueError, match="out is on cpu, but x is on cuda:0"):
        fresh(x, 0, out.cpu())
