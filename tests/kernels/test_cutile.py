"""cuTile's kernel with no GPU, and the array interface."""

import io
import logging

import numpy as np
import pytest
import torch

from tests.support import c_api
from tests.support.accuracy import assert_matches
from torch_kernels.cutile import TileArray, _gemm_tiles, tile_kernel, tiled_gemm

HAS_GPU = torch.cuda.is_available()
runs_tiled_gemm = pytest.mark.cutile if HAS_GPU else lambda test: test


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "block"),
    [
        *(("bfloat16", block) for block in _gemm_tiles.HOPPER_BLOCKS),
        *(("float32", block) for block in _gemm_tiles.FLOAT32_BLOCKS),
    ],
    ids=str,
)
def test_the_kernel_compiles_for_sm_90(dtype, block):
    ct = pytest.importorskip("cuda.tile", reason="needs the extra [cutile]")
    from torch_kernels.cutile._gemm import kernel_for

    array = ct.compilation.ArrayConstraint(
        getattr(ct, dtype),
        3,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=(None, None, 1),
        stride_divisible_by=(8, 8, 1),
        base_addr_divisible_by=16,
    )
    scalar = ct.compilation.ScalarConstraint(ct.float32)
    signature = ct.compilation.KernelSignature(
        [*[array] * 4, scalar, scalar, True, False, True, True, *block],
        ct.compilation.CallingConvention.cutile_python_v1(),
    )
    cubin, kernel = io.BytesIO(), kernel_for(block, getattr(torch, dtype))
    ct.compilation.export_kernel(
        kernel, [signature], cubin, gpu_code="sm_90", output_format="cubin"
    )
    assert cubin.getvalue().startswith(b"\x7fELF")


def test_the_compiler_is_probed_for_the_gpu():
    pytest.importorskip("cuda.tile", reason="needs the extra [cutile]")
    from torch_kernels.cutile._probe import why_compiler_fails

    assert why_compiler_fails(90) is None
    assert "too old for sm_70" in why_compiler_fails(70)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros], ids=["numpy", "torch"])
def test_a_tile_array_holds_its_data_and_a_tiling(make):
    data = make((300, 20))
    assert TileArray(data).data is data
    assert TileArray(data).shape == (300, 20)
    assert TileArray(data).tile_shape == (128, 32)
    assert TileArray(data, [64, np.int64(7)]).tile_shape == (64, 7)
    for bad in [(64,), (64, 0), (64, 1.5), 64]:
        with pytest.raises(ValueError, match=r"tile_shape is .* each dimension of \(300, 20\)"):
            TileArray(data, bad)
    with pytest.raises(TypeError, match="data is a list"):
        TileArray([[1.0]])


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def test_tile_kernel_goes_to_the_gpu_and_back(kind):
    @tile_kernel
    def add(x, factor, *, others):
        """Adds."""
        assert x.data.is_cuda == others[0].data.is_cuda == HAS_GPU
        total = x.data + factor * others[0].data
        return {"array": TileArray(total, x.tile_shape), "raw": total, "factor": factor}

    data = kind([[1.0, 2.0]])
    result = add(TileArray(data, (1, 1)), 2, others=[TileArray(data)])
    assert (add.__name__, add.__doc__) == ("add", "Adds.")
    assert (result["array"].tile_shape, result["factor"]) == ((1, 1), 2)
    for out in (result["array"].data, result["raw"]):
        assert type(out) is type(data)
        assert str(out.device) == "cpu"
        assert out.tolist() == [[3.0, 6.0]]


@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda rows: np.array(rows)[:, ::-1]])
def test_tile_kernel_brings_back_what_it_writes_into_an_argument(kind):
    @tile_kernel
    def double(out, same, constant):
        out.data.mul_(constant.data)
        same.data.add_(1)

    data = kind([[3.0, 3.0]])
    double(TileArray(data), TileArray(data), TileArray(np.broadcast_to(2.0, (1, 2))))
    assert data.tolist() == [[7, 7]]


@runs_tiled_gemm
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tiled_gemm_of_numpy_arrays(dtype, caplog):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(dtype) for shape in [(131, 67), (259, 67)])
    a, b = a[::-1], np.broadcast_to(b.T, (67, 259))  # Reversed, and read-only.
    results = []
    with caplog.at_level(logging.WARNING, "torch_kernels.cutile"):
        kernel = c_api.kernel_launched_by(
            lambda: results.append(tiled_gemm(TileArray(a), TileArray(b)))
        )
    assert kernel == ("gemm_cutile 128x128x32" if HAS_GPU else "")
    assert ("reference, not cuTile: there is no GPU" in caplog.text) != HAS_GPU

    (out,) = results
    assert (out.shape, out.tile_shape, out.data.dtype) == ((131, 259), (128, 128), dtype)
    if dtype == np.float64:
        np.testing.assert_allclose(np.asarray(out), a @ b, rtol=0, atol=1e-12)
    else:
        operands = torch.tensor(a.copy()), torch.tensor(b)
        assert_matches(lambda *_: out.to_tensor(), torch.matmul, *operands)


@runs_tiled_gemm
@pytest.mark.parametrize("block_shape", [(16, 16, 16), (256, 128, 64)], ids=str)
def test_tiled_gemm_of_tensors_stays_on_their_device(block_shape, device):
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in [(2, 300, 72), (72, 40)])
    out = tiled_gemm(TileArray(a), TileArray(b), block_shape)
    assert out.tile_shape == (1, *block_shape[:2])
    assert_matches(lambda *_: out.data, torch.matmul, a, b)


@pytest.mark.parametrize("block", [(128, 128), (100, 128, 32), (256, 256, 16), (128, 128, 256), 8])
def test_a_bad_block_shape_is_refused(block):
    x = TileArray(np.ones((4, 4), np.float32))
    with pytest.raises(ValueError, match="tiled_gemm: block_shape is"):
        tiled_gemm(x, x, block)


def test_bad_operands_are_refused():
    x = np.ones((4, 5), np.float32)
    with pytest.raises(RuntimeError, match=r"tiled_gemm: b has shape \[4, 5\]"):
        tiled_gemm(TileArray(x), TileArray(x))
    with pytest.raises(TypeError, match="B is a ndarray, but needs a TileArray"):
        tiled_gemm(TileArray(x), x.T)
