"""Finds out why ONNX Runtime's CUDA provider cannot run, which it only logs."""

import ctypes
import subprocess
import sys
from pathlib import Path
from typing import Any

PROVIDER = "CUDAExecutionProvider"

# In a process of its own, because the provider crashes if it does load outside ONNX Runtime.
_LOAD_PROVIDER = """
import ctypes, os, sys, onnxruntime
onnxruntime.preload_dlls()
try:
    for name in ("shared", "cuda"):
        ctypes.CDLL(f"{sys.argv[1]}/libonnxruntime_providers_{name}.so", ctypes.RTLD_GLOBAL)
except OSError as error:
    print("cause:", error)
"""


def why_no_gpu(index: int) -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"no NVIDIA driver was found ({error})"
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"CUDA could not start (error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None if index < count.value else f"there is no GPU {index}; {count.value} are visible"


def why_no_provider(onnxruntime: Any) -> str | None:
    if PROVIDER in onnxruntime.get_available_providers():
        return None
    return (
        "this ONNX Runtime has no CUDA provider. Replace it: "
        "`pip uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
    )


def why_provider_failed(onnxruntime: Any) -> str:
    folder = Path(onnxruntime.__file__).with_name("capi")
    command = [sys.executable, "-c", _LOAD_PROVIDER, str(folder)]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    cause = output.partition("cause:")[2].strip() or "ONNX Runtime logged the cause above"
    return (
        f"its CUDA provider did not load ({cause}). It needs the CUDA and cuDNN libraries: "
        '`pip install "onnxruntime-gpu[cuda,cudnn]"`'
    )
