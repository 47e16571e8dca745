"""Moves an existing ONNX file onto our nodes."""

import collections
import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.rewriter
import onnxscript.version_converter
from onnx_ir.passes import common as passes
from onnxscript.rewriter.rules import common as rules

from ort_bridge._format import DOMAIN, OLDEST_OPSET
from ort_bridge._noise import without_noise
from ort_bridge._saving import save_model
from ort_bridge._session import open_session
from ort_bridge.rewriting.bodies import body_of
from ort_bridge.rewriting.channels_last import keep_channels_last
from ort_bridge.rewriting.editor import Editor
from ort_bridge.rewriting.folded_norms import fold_norm
from ort_bridge.rewriting.functions import attach, refuse_runtimes_without_overloads
from ort_bridge.rewriting.narrow_floats import widen_bfloat16
from ort_bridge.rewriting.patterns import (
    activations,
    attention,
    caches,
    contrib,
    norms,
    products,
    rope,
)
from ort_bridge.rewriting.patterns.views import gather_of_rows, needless_view, softmax_of_a_matrix
from ort_bridge.rewriting.precision import narrow_floats
from ort_bridge.rewriting.probing import Sample, probe, stock_session
from ort_bridge.rewriting.reading import read_model
from ort_bridge.rewriting.samples import made_up
from torch_kernels_common.comparison import Comparison, compare
from torch_kernels_common.files import check_writable

_DTYPES = {None: None, "float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
_LARGEST_SINGLE_FILE = 1536 << 20

# Between two stages, equal nodes are merged.
_STAGES = (
    (needless_view, contrib.gelu_with_bias, contrib.product_with_relu, contrib.skip_norm),
    (contrib.four_bit_product, products.linear, products.convolution, products.rows_as_they_were),
    (needless_view, norms.norm_operator, norms.spelled_out_norm, norms.affine),
    (softmax_of_a_matrix, rope.spelled_out_rope, rope.rope_operator, contrib.fused_attention),
    (caches.group_query_attention,),
    (attention.attention_operator, attention.spelled_out_attention, needless_view),
    (rope.queries_with_keys, products.bias, products.columns, products.activation, products.mlp),
    (products.residual, products.activation, products.side_by_side),
    (activations.gelu, norms.norm_of_a_sum, gather_of_rows, needless_view),
)


@dataclasses.dataclass(frozen=True)
class Report:
    """Nodes by their type, and each output's largest error against the original file."""

    added: Mapping[str, int]
    removed: Mapping[str, int]
    kept: Mapping[str, int]
    comparisons: Sequence[Comparison]

    def __str__(self) -> str:
        rows = {"Our nodes": self.added, "Replaced": self.removed, "Standard nodes": self.kept}
        lines = [
            f"{title}: " + (", ".join(f"{y} {x}" for x, y in counts.items()) or "none")
            for title, counts in rows.items()
        ]
        worst = sorted(self.comparisons, key=lambda each: each.error)[-1:]
        return "\n".join([*lines, *(f"The least accurate output is {each}" for each in worst)])


def optimize(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    dtype: str | None = None,
    *,
    inputs: Sample | Sequence[Sample] | None = None,
) -> Report:
    """Writes a file that runs anywhere, and on our kernels where our library is loaded.

    Args:
        source: An ONNX file that ONNX Runtime can run on the CPU. It is never changed.
        target: The file to write. If anything fails, an existing one stays as it was.
        dtype: "float16" or "bfloat16", for what is in float32. Inputs and outputs keep theirs.
        inputs: Arrays by name, or several sets of them, where made-up ones will not do. Dynamic
            sizes should be above 1, and differ from each other and between the sets.

    Raises:
        ValueError: The source is damaged or cannot be run, or the result is not the original's.
    """
    if dtype not in _DTYPES:
        raise ValueError(f"optimize: dtype is {dtype!r}, but must be one of {[*_DTYPES]}")
    source, target = Path(source), Path(target)
    model, files = read_model(source)
    for written in target, target.resolve().with_name(f"{target.resolve().name}.data"):
        if written.exists() and any(map(written.samefile, files)):
            raise ValueError(f"optimize: writing {written} would change {source}")
    if DOMAIN in model.opset_imports:
        raise ValueError(f"optimize: {source} has {DOMAIN} nodes already")
    check_writable(target)
    samples, expected = _run_original(model, source, inputs)
    before, interface = _counts(model), [*model.graph.inputs, *model.graph.outputs]
    declared = {each.name: each.shape for each in interface}

    with without_noise():
        _simplify(model, source)
    with tempfile.TemporaryDirectory() as folder:
        probe(model, samples if inputs else samples[:2], Path(folder))
    _rewrite(model, _DTYPES[dtype])
    for value in ir.convenience.create_value_mapping(model.graph).values():
        if not value.is_initializer():
            value.shape = declared.get(value.name)

    weights = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    is_large = sum(each.nbytes for each in weights if each) > _LARGEST_SINGLE_FILE
    if not is_large:
        ir.external_data.load_to_model(model)
    comparisons: list[Comparison] = []

    def save(path: Path) -> None:
        ir.save(model, path, "protobuf", f"{path.name}.data" if is_large else None)
        comparisons[:] = comparisons or _compare(model, path, samples, expected)
        if wrong := next((each for each in comparisons if not each.is_close), None):
            raise ValueError(f"optimize: {source} would give other results. Its {wrong}")

    save_model(save, target)
    ours, kept = _counts(model, DOMAIN), _counts(model)
    tables = (dict(each.most_common()) for each in (ours, before - kept, kept))
    return Report(*tables, comparisons)  # type: ignore[call-arg, arg-type]


def _run_original(model: ir.Model, path: Path, inputs: Any) -> tuple[Any, list[Any]]:
    # Each of ONNX Runtime's errors has a class of its own, straight below Exception.
    try:
        session = stock_session(path)
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot open {path}: {error}") from error
    given = [inputs] if isinstance(inputs, Mapping) else inputs
    for samples in [given] if given else made_up(model.graph):
        try:
            return samples, [session.run(None, sample) for sample in samples]
        except Exception as error:  # noqa: BLE001 (the last is raised below)
            cause = error
    which = "those inputs" if given else "made-up inputs, so pass it `inputs` of your own"
    raise ValueError(f"{path} does not run on {which}: {cause}") from cause


def _simplify(model: ir.Model, path: Path) -> None:
    if model.ir_version < 4:  # Weights had to be inputs then.
        passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    passes.InlinePass()(model)
    if model.opset_imports.setdefault("", OLDEST_OPSET) < OLDEST_OPSET:
        _upgrade(model, path)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    onnxscript.rewriter.rewrite(model, [rules.fuse_batchnorm_into_conv_rule])
    passes.NameFixPass()(model)


def _upgrade(model: ir.Model, path: Path) -> None:
    metadata = model.graph.metadata_props
    onnxscript.version_converter.convert_version(model, OLDEST_OPSET, fallback=True)
    if model.opset_imports[""] != OLDEST_OPSET:  # The converter only logs why.
        raise ValueError(f"ONNX cannot convert {path} to opset {OLDEST_OPSET}, as our nodes need")
    model.graph.metadata_props.update(metadata)


def _rewrite(model: ir.Model, narrow: ir.DataType | None) -> None:
    for patterns in _STAGES:
        passes.CommonSubexpressionEliminationPass()(model)
        Editor(model, narrow).apply(*patterns)
        passes.DeduplicateInitializersPass()(model)
    keep_channels_last(model, narrow)
    if narrow is not None:
        narrow_floats(model, narrow)
    Editor(model).apply(fold_norm)
    if narrow is not None:
        widen_bfloat16(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    for node in model.graph:
        if node.domain == DOMAIN:
            attach(model, node, body_of(node, model.opset_imports[""]))
    passes.RemoveUnusedOpsetsPass(process_functions=False)(model)
    passes.NameFixPass()(model)
    refuse_runtimes_without_overloads(model)


def _compare(
    model: ir.Model, path: Path, samples: Sequence[Sample], expected: Sequence[Any]
) -> list[Comparison]:
    session = open_session(path, "auto", {"log_severity_level": 3})
    values = (value for node in model.graph for value in node.outputs)
    dtypes = {each.dtype.numpy().name for each in values if each.dtype is not None}
    worst: dict[str, Comparison] = {}
    for sample, originals in zip(samples, expected, strict=True):
        results = zip(model.graph.outputs, session.run(None, sample), originals, strict=True)
        for output, found, original in results:
            new = compare(name := str(output.name), np.asarray(found), np.asarray(original), dtypes)
            worst[name] = (
                new if name not in worst or not new.error <= worst[name].error else worst[name]
            )
    return list(worst.values())


def _counts(model: ir.Model, domain: str | None = None) -> collections.Counter[str]:
    """Of our nodes, or of the others."""
    nodes = (node for node in model.graph if (node.domain == DOMAIN) == (domain == DOMAIN))
    return collections.Counter(node.op_type for node in nodes if node.op_type != "Constant")
