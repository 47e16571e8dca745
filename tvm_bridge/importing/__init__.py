"""Takes PyTorch models into TVM. Running a saved one needs nothing from here."""

from tvm_bridge.importing._compile import compile, export
from tvm_bridge.importing._convert import convert_to_relax
from tvm_bridge.importing._lowering import lower
from tvm_bridge.importing._pretrained import load_pytorch_model
from tvm_bridge.importing._tune import run_auto_scheduler
from tvm_bridge.runtime._targets import resolve_target
from tvm_bridge.schedules._default import schedule_by_default

__all__ = [
    "compile",
    "convert_to_relax",
    "export",
    "load_pytorch_model",
    "lower",
    "resolve_target",
    "run_auto_scheduler",
    "schedule_by_default",
]
