"""Sessions with the library registered, on the device that was asked for."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_bridge import _cuda
from ort_bridge._every_token import with_every_token
from ort_bridge._format import DOMAIN, has_our_nodes
from ort_bridge._library import register_custom_ops, why_no_gpu_kernels
from ort_bridge._optional import require
from ort_bridge._user_kernels import Libraries, explaining_missing_kernels

Model = str | os.PathLike[str] | bytes

_CPU_PROVIDER = "CPUExecutionProvider"


def create_session(
    path: Model, device: str = "auto", *, kernels: Libraries = (), **options: Any
) -> Any:
    """An `onnxruntime.InferenceSession` in which our nodes run our kernels.

    Args:
        path: An ONNX file, or a serialised model.
        device: "cpu", "cuda", "cuda:1", or "auto": CUDA if there is a GPU. If there is one and
            ONNX Runtime cannot use it, "auto" warns and takes the CPU, and "cuda" is an error.
        kernels: The library that `export` wrote for a model's own kernels, or several. It is
            native code, so none is loaded unless it is named here.
        **options: `sess_options`, a `SessionOptions` to build on; any of its attributes, such as
            `intra_op_num_threads`; and the CUDA provider's options, such as `enable_cuda_graph`.
    """
    with explaining_missing_kernels(kernels):
        session = open_session(path, device, options, kernels)
    if not kernels and not has_our_nodes(path):
        message = (
            f"the model has no {DOMAIN} nodes, so it runs on ONNX Runtime's own kernels. "
            "ort_bridge.optimize moves a file onto ours."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return session


def open_session(
    path: Model, device: str, options: Mapping[str, Any], kernels: Libraries = ()
) -> Any:
    onnxruntime = require("onnxruntime", "ort_bridge.create_session")
    named = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if named is None:
        raise ValueError(f"device is {device!r}, but must be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    if not isinstance(path, bytes):
        path = os.fspath(path)
        if not os.path.isfile(path):  # noqa: PTH113 (a Path would refuse a name that is too long)
            raise FileNotFoundError(f"there is no ONNX file at {path}")
    session_options, cuda_options = _sort_options(onnxruntime, options)
    register_custom_ops(session_options, kernels)

    if named[0] != "cpu":
        if named[1] is not None:
            cuda_options["device_id"] = named[1]
        no_gpu = _cuda.why_no_gpu(int(cuda_options.get("device_id", 0)))
        reason = no_gpu or _cuda.why_no_provider(onnxruntime)
        if reason is None:
            if cuda_options.get("enable_cuda_graph", "0") not in ("0", "false", "False"):
                path = with_every_token(path, session_options)
            if session := _on_cuda(onnxruntime, path, session_options, cuda_options):
                return session
            reason = _cuda.why_provider_failed(onnxruntime)
        if named[0] != "auto" or cuda_options:
            asked = f"device={device!r}" if named[0] != "auto" else f"options {[*cuda_options]}"
            raise RuntimeError(f"the {asked} can only be served on CUDA, but {reason}")
        if no_gpu is None:
            warnings.warn(f"the session runs on the CPU: {reason}", RuntimeWarning, stacklevel=3)
    elif cuda_options:
        raise TypeError(f"{[*cuda_options]} are not options of a session on the CPU")
    return onnxruntime.InferenceSession(path, session_options, providers=[_CPU_PROVIDER])


def run_inference(
    model_path: Model, input_data: NDArray[Any], use_cuda: bool = True
) -> NDArray[Any]:
    """Runs a model of one input once, and returns its first output."""
    session = create_session(model_path, "cuda" if use_cuda else "cpu")
    names = [each.name for each in session.get_inputs()]
    if len(names) != 1:
        raise ValueError(f"run_inference needs a model of one input, but this one has {names}")
    array = np.asarray(input_data)
    # ONNX Runtime would read the bytes of another byte order as they are.
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return np.asarray(session.run(None, {names[0]: array})[0])


def _sort_options(onnxruntime: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, str]]:
    session_options = options.get("sess_options") or onnxruntime.SessionOptions()
    cuda_options = {}
    for name, value in options.items():
        if isinstance(getattr(onnxruntime.SessionOptions, name, None), property):
            setattr(session_options, name, value)
        elif name != "sess_options":
            cuda_options[name] = str(int(value) if isinstance(value, bool) else value)
    return session_options, cuda_options


def _on_cuda(
    onnxruntime: Any, path: str | bytes, session_options: Any, cuda_options: Mapping[str, str]
) -> Any:
    """The session, or None if the provider does not load."""
    onnxruntime.preload_dlls()
    providers = [(_cuda.PROVIDER, cuda_options), _CPU_PROVIDER]
    # With the fallback, any error in creating or running the session would move it to the CPU.
    session = onnxruntime.InferenceSession(path, session_options, providers, enable_fallback=0)
    if _cuda.PROVIDER not in session.get_providers():
        return None
    if reason := why_no_gpu_kernels():
        message = f"torch_kernels nodes run on ONNX Runtime's own kernels: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return session
