"""MiniLM is fine-tuned, exported and served without torch, and ONNX Runtime fuses it as usual."""

import collections
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import ort_bridge
from benchmarks import onnx_cpu
from examples import minilm
from tests.support.downloads import require_download
from tests.support.manual import run_shell, shell_block
from tests.support.onnx_models import optimised_operators
from tests.support.toolchain import lay_out_onnxruntime

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(script, *args):
    # The package under test, whether or not it is installed.
    search_path = [str(Path(ort_bridge.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    command = [sys.executable, EXAMPLES / script, *args]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def _downloadable():
    require_download(minilm.DEFAULT_MODEL)


@pytest.fixture(scope="module")
def finished(_downloadable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm")
    result = run_example("minilm_onnx.py", "--device", "cpu", "--steps", "2", "--output", folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, result


def test_the_command(finished):
    folder, result = finished
    assert "OK: within 1e-04, and torch was never imported" in result.stdout
    assert result.stderr.count("tensor-core kernels need") == 1
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    ours = [node for node in model.graph.node if node.domain]
    counts = collections.Counter(node.op_type for node in ours)
    assert counts == {"Linear": 36, "LayerNorm": 12, "AddLayerNorm": 1}
    assert len({node.overload for node in ours}) == 5


def test_the_manuals_cpp_commands_run_the_file(finished, tmp_path):
    path = finished[0] / "model.onnx"
    lay_out_onnxruntime(tmp_path / "ort")
    (tmp_path / "lib").symlink_to(Path(ort_bridge.library_path()).parent)
    (tmp_path / "minilm.onnx").symlink_to(path)
    commands = shell_block("docs/onnx_runtime.md", mentioning="run_model")
    result = run_shell(commands, tmp_path, ORT=str(tmp_path / "ort"))
    assert result.returncode == 0, result.stderr
    feeds = {"input_ids": [[101, 7592, 102]], "attention_mask": [[1, 1, 1]]}
    (expected,) = ort_bridge.create_session(path, "cpu").run(None, feeds)
    shape, values = (line.split() for line in result.stdout.splitlines())
    assert shape == ["1", "384"]
    assert [*map(float, values)] == pytest.approx(expected[0].tolist(), abs=1e-6)


def test_the_server_notices_a_wrong_embedding(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())
    expected[minilm.SENTENCES[-1]][0] += 1e-3
    (folder / "expected.json").write_text(json.dumps(expected))
    result = run_example("minilm_serve.py", folder, "--device", "cpu")
    assert result.returncode == 1
    assert "FAILED: the limit is" in result.stdout


@pytest.mark.usefixtures("_downloadable")
@pytest.mark.filterwarnings("ignore:This model is exported in float32")
def test_the_benchmarks_two_exports_are_fused_alike(tmp_path):
    plain, ours = onnx_cpu.export_both(tmp_path)
    fused = optimised_operators(ours)
    assert fused == optimised_operators(plain)
    assert fused["BiasGelu"] == 6
