"""`python -m torch_kernels demo`: trains one small model on our ops and on PyTorch's."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_kernels
from torch_kernels import _native

_STEPS = 20
_BLOCKS = 2


class _Setup(NamedTuple):
    device: str
    dtype: torch.dtype
    rows: int
    width: int
    tolerance: float  # On the relative difference between two runs' losses.


class _Run(NamedTuple):
    losses: Tensor
    milliseconds: float


class _PyTorchBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(F.gelu(self.up(x))) + x
        return out


class _OurBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = torch_kernels.nn.Linear(width, 4 * width, activation="gelu")
        self.down = torch_kernels.nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.up(x), residual=x)
        return out


class _Trainer:
    """Fits a stack of blocks to a fixed nonlinear map. Weights and data are always the same."""

    def __init__(self, block: Callable[[int], nn.Module], setup: _Setup, backend: str | None):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(block(setup.width) for _ in range(_BLOCKS)))
        self.model.to(setup.device, setup.dtype)
        self.x = torch.randn(setup.rows, setup.width, device=setup.device, dtype=setup.dtype)
        self.target = self.x.roll(1, dims=1).abs()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=5e-4, fused=self.x.is_cuda)
        self.loss = (
            torch.compile(self._loss, backend=backend, fullgraph=True) if backend else self._loss
        )

    def _loss(self) -> Tensor:
        return F.mse_loss(self.model(self.x).float(), self.target.float())

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.item()  # Waits for the GPU.


def main() -> int:
    setup = _choose_setup()
    backend = _choose_backend()
    print(
        f"Training {_BLOCKS} residual GELU blocks of width {setup.width} on {setup.rows} rows "
        f"in {str(setup.dtype).removeprefix('torch.')}, for {_STEPS} steps.\n"
    )
    print(f"{'':<26}{'first loss':>12}{'last loss':>12}{'ms/step':>10}", flush=True)
    difference = 0.0
    for mode, mode_backend in (("eager", None), ("compiled", backend)):
        theirs, ours = _race(
            *(_Trainer(b, setup, mode_backend) for b in (_PyTorchBlock, _OurBlock))
        )
        for name, (losses, milliseconds) in (("PyTorch", theirs), ("torch_kernels", ours)):
            label = f"{name}, {mode}"
            print(f"{label:<26}{losses[0]:12.4f}{losses[-1]:12.4f}{milliseconds:10.2f}", flush=True)
        relative = (ours.losses / theirs.losses - 1).abs().nan_to_num(nan=torch.inf)
        difference = max(difference, relative.max().item())

    _print_kernels(_Trainer(_OurBlock, setup, None))
    matches = difference <= setup.tolerance
    print(
        f"\n{'OK' if matches else 'FAILED'}: losses differ from PyTorch's by at most "
        f"{difference:.1e} (limit {setup.tolerance:.0e})."
    )
    return 0 if matches else 1


def _choose_setup() -> _Setup:
    if not torch.cuda.is_available():
        print("No GPU found: on the CPU our ops run PyTorch's kernels, so expect no speed-up.")
        return _Setup("cpu", torch.float32, rows=256, width=128, tolerance=1e-4)
    print(f"GPU: {torch.cuda.get_device_name()}")
    if reason := _native.cuda_unavailable_reason():
        print(f"Our ops run PyTorch's kernels: {reason}")
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    return _Setup("cuda", dtype, rows=32768, width=1024, tolerance=2e-2)


def _choose_backend() -> str:
    from torch_kernels._torch_compat import InvalidCxxCompiler, get_cpp_compiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        print(
            "Inductor needs a C++ compiler and found none: install g++ or set CXX. "
            "The compiled runs use the aot_eager backend instead."
        )
        return "aot_eager"
    return "inductor"


def _race(*trainers: _Trainer) -> list[_Run]:
    """The trainers take turns, so that none gets a cooler GPU. Medians leave out compilation."""
    losses: list[list[float]] = [[] for _ in trainers]
    seconds: list[list[float]] = [[] for _ in trainers]
    for _ in range(_STEPS):
        for index, trainer in enumerate(trainers):
            start = time.perf_counter()
            losses[index].append(trainer.step())
            seconds[index].append(time.perf_counter() - start)
    return [
        _Run(torch.tensor(curve), 1e3 * statistics.median(times))
        for curve, times in zip(losses, seconds, strict=True)
    ]


def _print_kernels(trainer: _Trainer) -> None:
    on_gpu = trainer.x.is_cuda
    if not on_gpu:
        # The profiler would report the missing GPU as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    activity = torch.profiler.ProfilerActivity
    activities = [activity.CUDA if on_gpu else activity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        trainer.loss().backward()
        if on_gpu:
            torch.cuda.synchronize()

    events = profile.events()
    if on_gpu:
        print("\nCUDA kernels of one forward and backward pass (ours are in tk::):")
        names = [e.name for e in events if e.device_type.name == "CUDA"]
    else:
        print("\nNo CUDA kernel ran. Our ops called these of PyTorch's in one forward pass:")
        names = [e.name for e in events if e.cpu_parent and e.cpu_parent.name == "Kernels::linear"]
        names = [name for name in names if name.startswith("aten::")]
    for name, count in Counter(map(_without_arguments, names)).most_common():
        print(f"{count:5} x {name}")
    if not names:
        print("  none recorded: another profiler may be attached to this process")


def _without_arguments(symbol: str) -> str:
    name = symbol.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name.partition("<")[0].partition("(")[0].strip()
