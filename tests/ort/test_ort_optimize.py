"""`ort_bridge.optimize`. It compares each result with its original, and raises if they differ."""

import functools
import subprocess
import sys

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import ort_bridge
import torch_kernels
from benchmarks.runtimes.onnx_decoder_peer import export_on_contrib_operators
from ort_bridge.__main__ import main
from ort_bridge.rewriting import optimizing
from tests.support import c_api
from tests.support.decoders import make_decoder
from tests.support.downloads import require_download
from tests.support.foreign_files import export_stock, write_graph
from tests.support.served_decoders import assert_greedy
from tests.support.toolchain import ROOT

pytestmark = pytest.mark.slow

_LAYERS = {"MultiLinear3": 2, "MultiHeadAttention": 2}
NODES = {
    "bert": _LAYERS | {"LayerNorm": 5, "Linear": 2, "Mlp": 2},
    "vit": _LAYERS | {"LayerNorm": 5, "Linear": 2, "Mlp": 2, "Conv2d": 1},
    "gpt2": _LAYERS | {"LayerNorm": 5, "Linear": 3, "Mlp": 2},
    "llama": _LAYERS | {"RmsNorm": 5, "Linear": 3, "GatedMlp": 2, "Rope": 2},
    "resnet": {"Conv2dNhwc": 12, "Linear": 1},
}
LINEAR = "(float[batch, 16] x) => (float[batch, 8] y) { y = MatMul(x, w) }"
_X = "(float[batch, length, 32] x{}) => (float[batch, length, 32] y) {{ {} }}"
_BYTES = np.random.default_rng(0).integers(256, size=(32, 3, 16), dtype=np.uint8)


def run(path, feeds):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)


def interface_of(path):
    model = onnx.load(path)
    return [
        (x.name, x.type) for x in (*model.graph.input, *model.graph.output)
    ], model.metadata_props


@pytest.fixture
def target(tmp_path):
    return tmp_path / "fast.onnx"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("name", NODES)
@pytest.mark.parametrize(
    ("dynamo", "opset", "attention"),
    [(False, 14, "eager"), (False, 17, "sdpa"), (True, 18, "sdpa"), (True, 23, "sdpa")],
)
def test_an_export_of_pytorch_lands_on_our_nodes(name, dynamo, opset, attention, source, target):
    export_stock(name, source, opset, dynamo=dynamo, attn_implementation=attention)
    before = source.read_bytes()
    report = ort_bridge.optimize(source, target, "float16")
    assert report.added == NODES[name]
    assert report.kept.keys().isdisjoint({"MatMul", "Gemm", "Softmax", "Conv", "Attention"})
    assert report.kept.get("Transpose", 0) <= 4
    assert source.read_bytes() == before
    assert interface_of(target) == interface_of(source)
    onnx.checker.check_model(target, full_check=True)
    if name == "bert":
        model = onnx.load(target)
        mask = next(x for x in model.graph.node if x.op_type == "MultiHeadAttention").input[3]
        model.graph.output.add(name=mask)
        ones = np.ones((2, 5), np.int64)
        feeds = {"input_ids": ones, "attention_mask": ones}
        assert run(model.SerializeToString(), feeds)[1].shape == (2, 1, 1, 5)


@pytest.mark.parametrize(
    ("exported", "dtype"), [(torch.float32, None), (torch.float32, "bfloat16"), (torch.half, None)]
)
def test_other_dtypes(exported, dtype, source, target):
    export_stock("llama", source, 17, dynamo=False, dtype=exported)
    added = ort_bridge.optimize(source, target, dtype).added
    assert added["GatedMlp"] == added["Rope"] == 2
    assert added.get("RmsNorm", 0) + added.get("AddRmsNorm", 0) == 5
    assert ("MultiHeadAttention" in added) == (exported == torch.half or dtype is not None)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
def test_norms_fold_into_the_layers_before_them(is_exported, source, target, device):
    class PostNorm(torch.nn.TransformerEncoderLayer):
        def forward(self, x):
            x = self.norm1(x + self.self_attn.out_proj(x))
            return self.norm2(x + self.linear2(self.activation(self.linear1(x))))

    model, x = PostNorm(768, 12, 64, activation="gelu").eval().half(), torch.randn(2, 9, 768).half()
    for parameter in (*model.norm1.parameters(), *model.norm2.parameters()):
        torch.nn.init.normal_(parameter)
    shapes = ({1: "length"},)
    if is_exported:
        ort_bridge.export(model, (x,), target, dynamic_shapes=shapes)
    else:
        torch.onnx.export(model, (x,), source, dynamic_shapes=shapes, verbose=False)
        ort_bridge.optimize(source, target)
    types = [node.op_type for node in onnx.load(target).graph.node]
    assert (types.count("LinearNorm"), types.count("LayerNorm")) == (2, 0)
    session = ort_bridge.create_session(target, device)
    x = torch.randn(2, 2200 if device == "cuda" else 20, 768).half()
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(found, model.float()(x.float()).detach(), rtol=0.02, atol=0.02)


def test_a_file_from_the_hub_without_torch(target):
    require_download(name := "Xenova/all-MiniLM-L6-v2")
    path = huggingface_hub.hf_hub_download(name, "onnx/model.onnx")
    script = "import sys; sys.modules['torch'] = None; import ort_bridge.__main__ as m; m.main()"
    command = [sys.executable, "-c", script, "optimize", path, target]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "13 LayerNorm, 6 MultiLinear3, 6 MultiHeadAttention, 6 Linear, 6 Mlp" in result.stdout
    assert len(result.stderr.splitlines()) == 2
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, 300))
    mask = np.int64(np.arange(300) < [[300], [70]])
    feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    np.testing.assert_allclose(*(run(each, feeds)[0] for each in (target, path)), atol=0.03)


_FUSED = {
    "attention with lengths": (
        ", int64[batch, length] mask",
        (
            "total = ReduceSum<keepdims=0>(mask, one) lengths = Cast<to=6>(total)"
            " y = com.microsoft.Attention<num_heads=4>(x, packed, packed_bias, lengths)"
        ),
        {"MultiLinear3": 1, "MultiHeadAttention": 1},
    ),
    "causal attention with a mask": (
        ", int32[batch, length] mask",
        "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, packed, packed_bias, mask)",
        {"MultiLinear3": 1, "MultiHeadAttention": 1},
    ),
    "rope and attention": (
        ", int64[batch, length] position_ids",
        (
            "q = com.microsoft.RotaryEmbedding<interleaved=1>(x, position_ids, cos, sin)"
            " z = Neg(x)"
            " k = com.microsoft.RotaryEmbedding<interleaved=1>(z, position_ids, cos, sin)"
            " y = com.microsoft.MultiHeadAttention<num_heads=4, scale=0.5>(q, k, x, packed_bias)"
        ),
        {"Rope": 1, "MultiHeadAttention": 1},
    ),
    "a block": (
        "",
        (
            "a = MatMul(x, w) b = com.microsoft.FastGelu(a, v)"
            " c = com.microsoft.FusedMatMul<transB=1>(b, w)"
            " y = com.microsoft.SkipLayerNormalization(c, x, v, v, v)"
        ),
        {"Mlp": 1, "LayerNorm": 1},
    ),
    "a norm with its sum": (
        "",
        (
            'z = Sin(x) a, "", "", b = com.microsoft.SkipSimplifiedLayerNormalization(x, z, v)'
            " c = com.microsoft.BiasGelu(a, v) y = Sub(c, b)"
        ),
        {"AddRmsNorm": 1, "Gelu": 1},
    ),
    "four bits": (
        "",
        (
            "a = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>(x, few_bytes, v)"
            " b = com.microsoft.QuickGelu<alpha=1.0>(a) c = Concat<axis=2>(b, x, b)"
            " d = com.microsoft.MatMulNBits<K=96, N=32, block_size=32>(c, bytes, scales, zeros)"
            " y = Add(d, x)"
        ),
        {"QuantizedLinear": 2},
    ),
    "near misses": (
        "",
        (
            "a = MatMul(x, w) b = com.microsoft.QuickGelu<alpha=1.1>(a)"
            " c = com.microsoft.FusedMatMul<alpha=2.0>(b, w) d = Mul(c, c) e = ReduceMean(d, one)"
            " f = Add(e, tiny) g = Sqrt(f) y = Div(c, g)"
        ),
        {"Linear": 1},
    ),
}


def fused_graph(name, path):
    angles = np.float32(np.arange(99)[:, None] * [1, 0.5, 0.1, 0.01])
    weights = {"packed": (32, 96), "packed_bias": (96,), "w": (32, 32), "v": (32,), "one": [1]}
    weights |= {"bytes": _BYTES, "few_bytes": _BYTES[:, :1], "zeros": _BYTES[:, 0, :2]}
    weights |= {
        "tiny": np.float32(1e-5),
        "scales": (96,),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    return write_graph(path, _X.format(*_FUSED[name][:2]), **weights)


@pytest.mark.parametrize("name", _FUSED)
def test_onnx_runtimes_own_operators(name, source, target):
    report = ort_bridge.optimize(fused_graph(name, source), target, "float16")
    assert report.added == _FUSED[name][2]
    assert max(each.error for each in report.comparisons) < 3e-3


def test_a_decoder_of_onnxruntime_genais_kind(source, target):
    model = make_decoder("llama", dtype=torch.half, hidden_size=128, intermediate_size=128)
    export_on_contrib_operators(
        torch_kernels.quantize_weights(model, "int4", progress=False), source
    )
    report = ort_bridge.optimize(source, target)
    assert (report.added["QuantizedLinear"], report.added["CachedAttention"]) == (10, 2)
    source.with_suffix(".onnx.data").unlink()
    assert_greedy(
        functools.partial(ort_bridge.generate, ort_bridge.create_session(target, "cpu")),
        model,
        (5,),
    )


_HALVES = ", ".join(f"float[batch, 4, {{1}}, 16] {{0}}_{half}" for half in ("key", "value"))
_GROUPED = (
    "sums = ReduceSum(mask, one) less = Sub(sums, one) last = Cast<to=6>(less)"
    " size = Shape<start=1>(mask) number = Squeeze(size) total = Cast<to=6>(number)"
    " q = Concat<axis=2>(x, z) packed = Concat<axis=2>(q, z, x)"
    " wide, present_key, present_value = com.microsoft.GroupQueryAttention"
    "<num_heads=8, kv_num_heads=4, {}>({}, past_key, past_value, last, total{})"
    " y = MatMul(wide, w)"
)
_CACHED = {
    "grouped, with rope": _GROUPED.format("do_rotary=1", 'packed, "", ""', ", cos, sin"),
    "grouped, in a window": _GROUPED.format(
        "local_window_size=4, softcap=2.0, scale=0.5", "q, z, x", ""
    ),
    "multi-head": (
        "y, present_key, present_value = com.microsoft.MultiHeadAttention"
        '<num_heads=4, unidirectional=1>(x, z, x, "", "", "", past_key, past_value)'
    ),
    "standard": (
        "y, present_key, present_value = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>"
        '(x, z, x, "", past_key, past_value)'
    ),
    "stacked": (
        "k = Unsqueeze(past_key, zero) v = Unsqueeze(past_value, zero) past = Concat<axis=0>(k, v)"
        ' y, both = com.microsoft.Attention<num_heads=4, unidirectional=1>(x, wqkv, b, "", past)'
        " a, c = Split<num_outputs=2>(both)"
        " present_key = Squeeze(a, zero) present_value = Squeeze(c, zero)"
    ),
}


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
@pytest.mark.parametrize("name", _CACHED)
def test_attention_with_a_cache(name, provider, source, target):
    text = (
        f"(float[batch, length, 64] x, int64[batch, total] mask, {_HALVES.format('past', 'past')})"
        f" => (float[batch, length, 64] y, {_HALVES.format('present', 'total')})"
        f" {{ z = Sin(x) {_CACHED[name]} }}"
    )
    angles = np.float32(np.arange(99)[:, None] * 0.5 ** np.arange(8))
    weights = {"w": (128, 64), "wqkv": (64, 192), "b": (192,), "one": [1], "zero": [0]}
    write_graph(source, text, 23, cos=np.cos(angles), sin=np.sin(angles), **weights)
    report = ort_bridge.optimize(source, target, "float16")
    assert report.added.keys() & {"Attention", "CachedAttention"}
    assert not [each for each in report.kept if "Attention" in each]
    session, random = ort_bridge.create_session(target, provider), np.random.default_rng(0)
    for batch, past, length in (2, 0, 9), (2, 40, 1), (1, 7, 5):
        shapes = {"x": (batch, length, 64), "past_key": (batch, 4, past, 16)}
        shapes["past_value"] = shapes["past_key"]
        feeds = {name: random.standard_normal(x, np.float32) for name, x in shapes.items()}
        feeds["mask"] = np.ones((batch, past + length), np.int64)
        is_ragged = "grouped" in name and batch > 1
        feeds["mask"][0, past + length - 3 * is_ragged :] = 0
        rows = feeds["mask"][:, None, :, None] > 0
        new = rows[:, 0, past:] | (length == 1)
        results = zip(session.run(None, feeds), run(source, feeds), strict=True)
        for pair, is_real in zip(results, (new, rows, rows), strict=True):
            np.testing.assert_allclose(*(np.where(is_real, x, 0) for x in pair), atol=0.01)


def test_what_short_samples_do_not_show_still_holds(source, target):
    """A window of 32 keys, and keys that are cut down to the last 48."""
    text = """
        n = Shape<start=1, end=2>(x) count = Squeeze(n) at = Range(zero, count, unit)
        column = Unsqueeze(at, one) gap = Sub(column, at) far = Abs(gap) near = Less(far, window)
        rows = Reshape(x, heads) q = Transpose<perm=[0, 2, 1, 3]>(rows)
        k = Slice(q, start, end, two) kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt)
        seen = Slice(near, start, end, one) masked = Where(seen, s, lowest) p = Softmax(masked)
        o = MatMul(p, k) t = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(t, merged)
    """
    numbers = {"zero": 0, "unit": 1, "one": [1], "two": [2], "window": 32, "start": [-48]}
    numbers |= {"end": [2**30], "heads": [0, 0, 4, 8], "merged": [0, 0, 32]}
    write_graph(source, _X.format("", text), lowest=np.finfo("f").min, **numbers)
    assert ort_bridge.optimize(source, target, "float16").added == {"Attention": 1}
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 70, 32), np.float32)}
    np.testing.assert_allclose(*(run(each, feeds)[0] for each in (target, source)), atol=0.02)


def test_metadata_and_outputs_inside_a_pattern_stay(source, target):
    text = "(float[n, 16] x) => (float[n, 8] y, float[n, 8] z) { y = MatMul(x, w) z = Relu(y) }"
    model = onnx.load(write_graph(source, text, opset=13, w=(16, 8)))
    onnx.helper.set_model_props(model, {"license": "MIT"})
    onnx.save(model, source)
    assert ort_bridge.optimize(source, target, "float16").kept["Relu"] == 1
    assert interface_of(target) == interface_of(source)
    with pytest.warns(RuntimeWarning, match="has no torch_kernels nodes"):
        ort_bridge.create_session(source, "cpu")
    with pytest.raises(ValueError, match="nodes already"):
        ort_bridge.optimize(target, source)


def test_a_result_that_overflows_is_not_written(source, target):
    write_graph(source, LINEAR, w=np.full((16, 8), 6e4, "f"))
    target.write_text("old")
    with pytest.raises(ValueError, match=r"would give other results\. Its y"):
        ort_bridge.optimize(source, target, "float16")
    assert target.read_text() == "old"
    assert len([*target.parent.iterdir()]) == 2


def test_a_file_that_needs_special_inputs_takes_them(source, target):
    text = "(float[n] x) => (float[m, 8] y) { rows = Reshape(x, shape) y = MatMul(rows, w) }"
    write_graph(source, text, w=(16, 8), shape=[-1, 16])
    with pytest.raises(ValueError, match="pass it `inputs` of your own"):
        ort_bridge.optimize(source, target)
    assert ort_bridge.optimize(source, target, inputs={"x": np.ones(48, "f")}).added == {
        "Linear": 1
    }
    assert run(target, {"x": np.ones(80, "f")})[0].shape == (5, 8)


def with_external_data(path, location=None):
    model = onnx.load(write_graph(path, LINEAR.replace("8", "64"), w=(16, 64)))
    onnx.save(model, path, save_as_external_data=True, location="weights")
    model.graph.initializer[0].external_data[0].value = location or "weights"
    path.write_bytes(model.SerializeToString())
    return path.with_name("weights")


def test_external_data_is_read_from_a_hubs_cache_and_written(tmp_path, target, monkeypatch):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    with_external_data(blobs / "1").rename(blobs / "2")
    (snapshot / "model.onnx").symlink_to(blobs / "1")
    (snapshot / "weights").symlink_to(blobs / "2")
    monkeypatch.setattr(optimizing, "_LARGEST_SINGLE_FILE", 0)
    assert ort_bridge.optimize(snapshot / "model.onnx", target).added == {"Linear": 1}
    assert target.with_suffix(".onnx.data").stat().st_size == 16 * 64 * 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty", "is damaged"),
        ("cut", "is damaged"),
        ("text", "is damaged"),
        ("missing", "'weights', which is missing"),
        ("short", "'weights', which is cut short"),
        ("parent", "'../weights', which lies outside its folder"),
        ("absolute", "lies outside its folder"),
        ("link", "'weights', which lies outside its folder"),
        ("itself", "would change"),
        ("its data", "would change"),
    ],
)
def test_a_bad_file_is_refused_by_name(fault, message, tmp_path, target, capsys):
    (source := tmp_path / "inner" / "model.onnx").parent.mkdir()
    outside = tmp_path / "weights"
    data = with_external_data(source, {"parent": "../weights", "absolute": str(outside)}.get(fault))
    outside.write_bytes(data.read_bytes())
    contents = {"empty": b"", "cut": source.read_bytes()[:60], "text": b"version 1\noid sha256:0\n"}
    source.write_bytes(contents.get(fault, source.read_bytes()))
    if fault in ("missing", "link", "short"):
        data.unlink()
    if fault == "link":
        data.symlink_to(outside)
    if fault == "short":
        data.write_bytes(b"12")
    out = {"itself": source, "its data": data}.get(fault, target)
    assert main(["optimize", str(source), str(out)]) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert str(source) in error
    assert message in error
    assert not target.exists()


@pytest.mark.ort_cuda
@pytest.mark.parametrize("name", [*NODES, *_FUSED])
def test_our_kernels_give_the_originals_results(name, source, target):
    export_stock(name, source, 17, dynamo=False) if name in NODES else fused_graph(name, source)
    assert c_api.kernel_launched_by(lambda: ort_bridge.optimize(source, target, "float16"))
