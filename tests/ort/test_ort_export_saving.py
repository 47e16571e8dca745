"""A graph and its external data are one export's, whatever interrupts the next."""

import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from ort_bridge._saving import save_model


def saver(version):
    """Of a model whose output has the version of its graph, and that of its weights."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20]>
        main () => (float[257] y) {{
            graph = Constant<value_floats = [{version}.0]>()
            y = Concat<axis = 0>(graph, weight)
        }}"""
    )
    weight = onnx.numpy_helper.from_array(np.full(256, version, np.float32), "weight")
    model.graph.initializer.append(weight)
    return lambda path: ir.save(ir.from_proto(model), path, external_data=f"{path.name}.data")


def version_at(path):
    sources = path, onnx.load(path).SerializeToString()
    sessions = (
        onnxruntime.InferenceSession(x, providers=["CPUExecutionProvider"]) for x in sources
    )
    (version,) = {value for session in sessions for value in session.run(None, {})[0]}
    return version


def names(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.mark.parametrize("name", ["store/model.onnx", "store/latest.onnx", "serve/model.onnx"])
def test_the_old_pair_or_the_new_at_every_step(name, tmp_path, monkeypatch):
    live, steps = tmp_path / "live", itertools.count()
    target, path = live / "store/model.onnx", live / name
    for each in target, path:
        each.parent.mkdir(parents=True, exist_ok=True)
    save_model(saver(1), target)
    if path != target:
        path.symlink_to("../store/model.onnx")
    if path.parent != target.parent:
        shutil.copy(f"{target}.data", path.parent)

    def after_a_snapshot(change):
        def run(*args, **kwargs):
            shutil.copytree(live, tmp_path / f"killed{next(steps):02}", symlinks=True)
            return change(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for change in "replace", "unlink":
            patch.setattr(Path, change, after_a_snapshot(getattr(Path, change)))
        for version in 2, 3:
            save_model(saver(version), path)

    found = []
    for folder in *sorted(tmp_path.glob("killed*")), live:
        found.append(version_at(folder / name))
        assert version_at(folder / "store/model.onnx") == found[-1]
        save_model(saver(4), folder / name)
        assert version_at(folder / name) == 4
    assert found == sorted(found)
    assert set(found) == {1, 2, 3}
    for each in target, path:
        (data,) = each.parent.glob("*.data")
        assert (data.name == "model.onnx.data") == (path.parent == target.parent)
    assert path.is_symlink() == (path != target)


def test_a_link_that_is_moved_on_leaves_each_model_its_weights(tmp_path):
    link = tmp_path / "latest.onnx"
    for version in 1, 2:
        link.unlink(missing_ok=True)
        link.symlink_to(f"v{version}.onnx")
        save_model(saver(version), link)
    assert [version_at(tmp_path / f"v{version}.onnx") for version in (1, 2)] == [1, 2]


def test_a_snapshot_of_hard_links_keeps_the_old_pair(tmp_path):
    (live := tmp_path / "live").mkdir()
    save_model(saver(1), live / "model.onnx")
    shutil.copytree(live, tmp_path / "backup", copy_function=os.link)
    save_model(saver(2), live / "model.onnx")
    assert [version_at(tmp_path / x / "model.onnx") for x in ("backup", "live")] == [1, 2]


def test_exports_at_the_same_time_leave_one_pair(tmp_path):
    path = tmp_path / "model.onnx"
    threads = [threading.Thread(target=save_model, args=(saver(x), path)) for x in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert version_at(path) in range(8)
    assert names(tmp_path) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_write_changes_no_file(failing, tmp_path):
    path, writes = tmp_path / "model.onnx", itertools.count()
    save_model(saver(1), path)

    def save(draft):
        saver(2)(draft)
        if next(writes) == failing:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match=r"cannot write .*model\.onnx: the disk is full"):
        save_model(save, path)
    assert version_at(path) == 1
    assert names(tmp_path) == ["model.onnx", "model.onnx.data"]


def test_the_weights_are_as_private_as_the_graph(tmp_path):
    path = tmp_path / "model.onnx"
    path.touch(mode=0o600)
    save_model(saver(1), path)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 2


def test_a_pipe_cannot_have_external_data(tmp_path):
    os.mkfifo(pipe := tmp_path / "model.onnx")
    with pytest.raises(OSError, match="external data needs a file"):
        save_model(saver(1), pipe)
    assert pipe.is_fifo()
