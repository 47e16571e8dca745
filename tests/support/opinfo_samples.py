"""PyTorch's OpInfo samples, as models for TVM."""

import dataclasses
import functools
import math
import random
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import tvm_bridge
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.opinfo_table import PRIMITIVE

OPINFOS = {info.full_name: info for info in op_db}

_SPECIAL_FLOATS = (
    *(math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-8, -1e-8, 1e-40, 0.5, -0.5),
    *(1.0, -1.0, 2.5, -3.0, 100.0, -100.0, 1e30),
)
_SPECIAL_INTEGERS = (0, 1, -1, 2, -3, 7, 100, -128)


@dataclasses.dataclass
class Case:
    """A call whose tensors are inputs of the model. `exact` holds it to a relative error alone."""

    name: str
    label: str
    function: object
    arguments: tuple
    is_exact: bool = False

    @property
    def tensors(self):
        return [x for x in pytree.tree_leaves(self.arguments) if torch.is_tensor(x)]

    def run(self, tensors):
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(tensors), self.arguments)
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.simplefilter("ignore")  # Of deprecated spellings and degenerate sizes.
            return pytree.tree_leaves(self.function(*args, **kwargs))

    @functools.cached_property
    def expected(self):
        results = self.run(x.clone() for x in self.tensors)
        if self.name == "erf" and results[0].dtype in (torch.float16, torch.bfloat16):
            # PyTorch's kernel for these gives 0 for 1e-8.
            return [self.run(map(to_float64, self.tensors))[0].to(results[0].dtype)]
        if not any(x.isnan().any() for x in results):
            return results
        # PyTorch's vectorised kernels have NaNs of their own, as for gelu(inf) and fmod(1, 1e-40).
        exact = self.run(to_float64(x.clone()) for x in self.tensors)
        return [x.where(~x.isnan(), y.to(x.dtype)) for x, y in zip(results, exact, strict=True)]

    def assert_right(self, results):
        shown = pytree.tree_map_only(
            torch.Tensor, lambda x: f"{x.dtype}{[*x.shape]}", self.arguments
        )
        if self.name.endswith("attention"):
            # Its samples have such large scores that PyTorch's own result is outside the tolerance.
            exact = self.run(map(to_float64, self.tensors))
            assert_accurate(results[0].cpu(), self.expected[0], exact[0], self.label)
            return
        for ours, expected in zip(results, self.expected, strict=True):
            torch.testing.assert_close(
                ours.cpu(),
                expected,
                **self._tolerances(expected),
                equal_nan=True,
                msg=lambda text: f"{self.name}, {self.label}, {shown}: {text}",
            )

    def _tolerances(self, expected):
        """PyTorch's own. A sum's error follows its largest term, and a small value's is its own."""
        if not expected.is_floating_point() or not expected.numel():
            return {}
        rtol, atol = torch.testing._comparison.default_tolerances(expected)
        if self.is_exact:
            return {"rtol": rtol, "atol": torch.finfo(expected.dtype).tiny}
        if self.name in PRIMITIVE["_products"]:  # Their terms may cancel in every result.
            (expected,) = self.run(x.abs() for x in self.tensors)
        return {"rtol": rtol, "atol": max(atol, rtol * expected.nan_to_num(0, 0, 0).abs().max())}


def _case(name, label, sample, **options):
    arguments = pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, ((sample.input, *sample.args), sample.kwargs)
    )
    if name in ("sort", "argsort") and not sample.kwargs.get("stable"):
        # Otherwise the order of equal elements is not defined.
        positional = dict(zip(("dim", "descending"), sample.args, strict=False))
        arguments = arguments[0][:1], positional | sample.kwargs | {"stable": True}
    return Case(name, label, OPINFOS[name].op, arguments, **options)


def _has_mask(sample):
    return any(getattr(x, "dtype", None) == torch.bool for x in pytree.tree_leaves(sample.args))


def _is_refused(name, sample):
    """By name, as test_tvm_import.py shows. Each of the first kind has a twin without indices."""
    options = sample.kwargs
    return bool(
        options.get("return_indices")
        or (name == "scatter" and options.get("reduce"))
        or options.get("dropout_p")
        or options.get("max_norm")  # It changes the table.
        or (name.endswith("batch_norm") and options.get("training") and sample.args[0] is not None)
        or (options.get("running_mean") is not None and options.get("use_input_stats", True))
        or (name.endswith("grid_sample") and sample.input.dim() == 5)
        or (name.endswith("one_hot") and options["num_classes"] == -1)
        # A size depends on data.
        or (name == "narrow" and torch.is_tensor(sample.args[1]))
        or (name == "repeat_interleave" and torch.is_tensor(options["repeats"]))
        or (name == "__getitem__" and _has_mask(sample))
    )


def sampled_cases(name, dtype):
    torch.manual_seed(0)
    # Not `sample_inputs`, which takes a second to inspect the stack.
    samples = enumerate(OPINFOS[name].sample_inputs_func(OPINFOS[name], "cpu", dtype, False))
    return [_case(name, f"sample {i}", x) for i, x in samples if not _is_refused(name, x)]


def _specials(dtype):
    if dtype.is_floating_point:
        return torch.tensor(_SPECIAL_FLOATS, dtype=torch.float64).to(dtype)
    return torch.tensor(_SPECIAL_INTEGERS).to(dtype)


def special_cases(name, dtype, cases):
    """Every special value or pair of them for an elementwise op. Others get some in `cases`."""
    info, values = OPINFOS[name], _specials(dtype)
    if name in ("byte", "long"):  # PyTorch's own CPU and CUDA casts of the others differ.
        values = values[values.double().abs() < 2**63]
    if isinstance(info, UnaryUfuncInfo):
        kwargs = info.sample_kwargs("cpu", dtype, values)[0]
        return [_case(name, "special", SampleInput(values, kwargs=kwargs), is_exact=True)]
    if isinstance(info, BinaryUfuncInfo):
        kwargs = info.sample_kwargs("cpu", dtype, values)[0]
        right = values if dtype.is_floating_point else values[values != 0]
        pairs = [(values[:, None], right)]
        if info.supports_rhs_python_scalar:
            pairs.append((values, 2.5 if dtype.is_floating_point else right[-2:][0].item()))
        samples = (SampleInput(a, args=(b,), kwargs=kwargs) for a, b in pairs)
        return [_case(name, "special", sample, is_exact=True) for sample in samples]
    largest = max(cases, key=lambda case: case.tensors[0].numel() if case.tensors else 0)
    if not dtype.is_floating_point or not largest.tensors:
        return []
    # PyTorch's running mean makes a NaN of an infinity.
    infinities = () if name == "var_mean" else (math.inf, -math.inf)
    return [_with_some(largest, value) for value in (math.nan, *infinities)]


def _with_some(case, value):
    """Only the first tensor changes, so PyTorch's kernels are given valid options."""
    first, generator = case.tensors[0], torch.Generator().manual_seed(0)
    if not first.is_floating_point():
        return case
    chosen = torch.randperm(first.numel(), generator=generator).view(first.shape) % 23 == 0
    changed = first.masked_fill(chosen, value)
    arguments = pytree.tree_map(lambda x: changed if x is first else x, case.arguments)
    return dataclasses.replace(case, label=f"{case.label} with {value}", arguments=arguments)


def choose(cases, count):
    """A seeded subset, of those that compute something first."""
    shuffled = random.Random(cases[0].name).sample(cases, len(cases))
    return sorted(shuffled, key=lambda case: sum(x.numel() for x in case.tensors[:1]) < 2)[:count]


class Together(torch.nn.Module):
    """Many cases as one model, because most of the time to compile a small one is overhead."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.inputs = [tensor for case in cases for tensor in case.tensors] or [torch.zeros(1)]

    def forward(self, *tensors):
        remaining = iter(tensors)
        return [case.run(remaining) for case in self.cases]

    def compile(self, target):
        return tvm_bridge.compile(self, self.inputs, target, optimize=False)

    def assert_right(self, compiled, device):
        failures = []
        results = compiled(*(tensor.to(device) for tensor in self.inputs))
        for case, outputs in zip(self.cases, results, strict=True):
            try:
                case.assert_right(outputs)
            except AssertionError as error:
                failures.append(str(error))
        assert not failures, "\n\n".join(failures)
