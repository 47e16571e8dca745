"""Timing that stays fair on a power-limited GPU, with reports, settings and plots.

Each name is imported on first use, so that reports and settings work without PyTorch.
"""

import importlib
from typing import TYPE_CHECKING

from torch_kernels.benchmark._optional import require

_NAMES_WITHOUT_TORCH = {
    "_config": [
        "BenchmarkConfig",
        "get_module_config",
        "load_benchmark_config",
        "load_module_defaults",
    ],
    "_entry": ["BenchmarkEntry"],
    "_environment": ["format_environment_info"],
    "_plots": ["plot_roofline", "plot_speedups"],
    "_report": ["BenchmarkReport"],
    "_roofline": ["Roofline"],
    "_tables": ["generate_comparison_table"],
    "_timing": ["TimingResult", "benchmark_function"],
}
_NAMES_WITH_TORCH = {
    "_ceilings": ["measure_roofline"],
    "_check": ["WrongResultError", "make_check"],
    "_cuda_timing": ["CUDATimer", "benchmark_cuda_function"],
    "_measure": ["calls_per_graph", "make_input_sets", "measure", "measure_host_time"],
    "_models": ["ModelInfo", "load_model"],
    "_race": ["Loop", "Replay", "input_set_count", "race", "race_on_host"],
    "workloads": ["Workload"],
}
_HOMES = {
    name: module
    for module, names in (_NAMES_WITHOUT_TORCH | _NAMES_WITH_TORCH).items()
    for name in names
}

if TYPE_CHECKING:
    from torch_kernels.benchmark._ceilings import measure_roofline as measure_roofline
    from torch_kernels.benchmark._check import WrongResultError as WrongResultError
    from torch_kernels.benchmark._check import make_check as make_check
    from torch_kernels.benchmark._config import BenchmarkConfig as BenchmarkConfig
    from torch_kernels.benchmark._config import get_module_config as get_module_config
    from torch_kernels.benchmark._config import load_benchmark_config as load_benchmark_config
    from torch_kernels.benchmark._config import load_module_defaults as load_module_defaults
    from torch_kernels.benchmark._cuda_timing import CUDATimer as CUDATimer
    from torch_kernels.benchmark._cuda_timing import (
        benchmark_cuda_function as benchmark_cuda_function,
    )
    from torch_kernels.benchmark._entry import BenchmarkEntry as BenchmarkEntry
    from torch_kernels.benchmark._environment import (
        format_environment_info as format_environment_info,
    )
    from torch_kernels.benchmark._measure import calls_per_graph as calls_per_graph
    from torch_kernels.benchmark._measure import make_input_sets as make_input_sets
    from torch_kernels.benchmark._measure import measure as measure
    from torch_kernels.benchmark._measure import measure_host_time as measure_host_time
    from torch_kernels.benchmark._models import ModelInfo as ModelInfo
    from torch_kernels.benchmark._models import load_model as load_model
    from torch_kernels.benchmark._plots import plot_roofline as plot_roofline
    from torch_kernels.benchmark._plots import plot_speedups as plot_speedups
    from torch_kernels.benchmark._race import Loop as Loop
    from torch_kernels.benchmark._race import Replay as Replay
    from torch_kernels.benchmark._race import input_set_count as input_set_count
    from torch_kernels.benchmark._race import race as race
    from torch_kernels.benchmark._race import race_on_host as race_on_host
    from torch_kernels.benchmark._report import BenchmarkReport as BenchmarkReport
    from torch_kernels.benchmark._roofline import Roofline as Roofline
    from torch_kernels.benchmark._tables import (
        generate_comparison_table as generate_comparison_table,
    )
    from torch_kernels.benchmark._timing import TimingResult as TimingResult
    from torch_kernels.benchmark._timing import benchmark_function as benchmark_function
    from torch_kernels.benchmark.workloads import Workload as Workload
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _HOMES[name] in _NAMES_WITH_TORCH:
            require("torch", f"{__name__}.{name}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
