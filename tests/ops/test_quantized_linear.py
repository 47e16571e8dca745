"""What the table's tests leave of `quantized_linear`: gradients, memory and errors."""

import pytest
import torch

from tests.op_table import SILU, Maker
from tests.op_table.quantized import LINEAR_SAMPLES, pytorch_quantized_linear, stored
from tests.support.accuracy import assert_accurate, to_float64

ours = torch.ops.Kernels.quantized_linear


def gradients(function, args, positions):
    args = [x.detach().requires_grad_() if i in positions else x for i, x in enumerate(args)]
    out = function(*args)
    grad = Maker(out.device, torch.bfloat16)(*out.shape).to(out.dtype)
    return torch.autograd.grad(out, [args[i] for i in positions], grad)


@pytest.mark.parametrize(
    ("sample", "positions"),
    [
        ("int4", (0, 5, 6)),
        ("int4", (2,)),
        ("int8", (0, 5)),
        ("fp8_blocks", (0,)),
        ("wide_residual", (0, 6)),
        ("experts", (0,)),
        ("experts", (0, 5)),
    ],
)
def test_gradients(sample, positions, device):
    args = LINEAR_SAMPLES[sample](Maker(device, torch.bfloat16))
    expected = gradients(pytorch_quantized_linear, args, positions)
    exact = gradients(pytorch_quantized_linear, [*map(to_float64, args)], positions)
    assert_accurate(gradients(ours, args, positions), expected, exact)


def test_second_order():
    t = Maker("cpu", torch.float64)
    weight = stored(t, "int4", 3, 32)
    function = lambda x: ours(x, *weight, None, None, None, SILU)  # noqa: E731
    assert torch.autograd.gradgradcheck(function, [t(2, 32).requires_grad_()])


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_no_dequantised_weight_is_saved(backend):
    t, sizes = Maker("cpu", torch.float32), []
    weight = stored(t, "int4", 128, 128)

    def layers(x):
        return ours(ours(x, *weight, None, None, None, SILU), *weight)

    function = torch.compile(layers, backend=backend, fullgraph=True) if backend else layers
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        function(t(2, 128).requires_grad_())
    assert max(sizes) == weight[0].nbytes


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[..., :64], "unpacked weight has shape .40, 96., but needs size 64"),
        (1, lambda x: x.int().repeat(1, 2), "weight has dtype int32, but needs uint8"),
        (2, lambda x: x.T, "scale has shape .40, 3., .* needs 3 rows or 1, and 40 columns"),
        (2, lambda x: x.half(), "scale has dtype float16, but needs float32"),
        (3, lambda x: x[:1], "zero_point has shape .1, 40., but needs .3, 40."),
        (4, lambda x: 48, "group_size is 48"),
        (7, lambda x: torch.ones(2, dtype=torch.int32), r"need \(tokens, in\)"),
    ],
)
def test_errors(position, change, message, device):
    args = list(LINEAR_SAMPLES["int4"](Maker(device, torch.float32)))
    changed = change(args[position])
    args[position] = changed.to(device) if torch.is_tensor(changed) else changed
    with pytest.raises(RuntimeError, match=message):
        ours(*args)
