"""What the entries from one call of `optimize` share: the backend, and a record of their work."""

import functools
import gc
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from torch_kernels._torch_compat import CompileContext, get_metrics_context, inductor_config
from torch_kernels.frontend.explain._report import CompiledGraph
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._finding import Finding

_GRAPHS_KEPT = 256
_CAUSE_LENGTH = 200


@dataclass
class Tally:
    """Of the modules of one class."""

    compiled_calls: int = 0
    eager_calls: int = 0
    graphs: int = 0
    graph_runs: int = 0


@dataclass
class Compilation:
    backend: Backend
    must_report: bool = True
    # For a caller that keeps one call's outputs while a CUDA graph replays the next.
    clones_outputs: bool = False
    has_left_garbage: bool = False

    @functools.cached_property
    def tallies(self) -> defaultdict[str, Tally]:
        return defaultdict(Tally)

    @functools.cached_property
    def latest_graphs(self) -> deque[CompiledGraph]:
        return deque(maxlen=_GRAPHS_KEPT)

    @functools.cached_property
    def generations(self) -> Counter[str]:
        """The calls of `generate`, by the path that they took."""
        return Counter()

    def record(self, name: str, cause: str, findings: Sequence[Finding]) -> None:
        self.tallies[name].graphs += 1
        self.latest_graphs.append(CompiledGraph(name, cause, tuple(findings)))
        del self.backend.graphs[:-_GRAPHS_KEPT]

    def __reduce__(self) -> tuple[Any, ...]:
        return Compilation, (self.backend, self.must_report, self.clones_outputs)

    def collect_garbage(self) -> None:
        """Dynamo leaves cycles that refer to the model, and would keep it alive after `del`."""
        self.has_left_garbage = False
        gc.collect()

    def report(self, model: nn.Module) -> None:
        """Warns if nothing has been replaced."""
        self.must_report = False
        reasons = Counter(finding.reason for graph in self.backend.graphs for finding in graph)
        if None in reasons:
            return
        if reasons:
            why = f"The main reason: {reasons.most_common(1)[0][0]}."
        elif self.backend.graphs:
            why = "It has no computation that torch_kernels has a kernel for."
        else:
            why = "torch.compile captured no graph; TORCH_LOGS=graph_breaks shows why."
        if all(parameter.is_cpu for parameter in model.parameters()):
            why += " On the CPU that is expected."
        warnings.warn(
            f"torch_kernels.optimize replaced nothing in {type(model).__name__}. {why} "
            "torch_kernels.explain gives the details.",
            stacklevel=1,
        )


class RecordingBackend:
    """Dynamo reuses no graph, even of an inner frame, that another backend object compiled."""

    __name__ = "torch_kernels"

    def __init__(
        self, compilation: Compilation, name: str, first_cause: str, *, draws_as_eager: bool
    ) -> None:
        self._compilation, self._name = compilation, name
        self._cause = first_cause
        self.compile_ids: set[Any] = set()
        self._inductor_settings = {"fallback_random": True} if draws_as_eager else {}

    def __call__(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
    ) -> Callable[..., Any]:
        backend, tally = self._compilation.backend, self._compilation.tallies[self._name]
        cause = _failed_guard() or self._cause
        with inductor_config.patch(self._inductor_settings):
            compiled = backend(module, example_inputs, **settings)
        self._cause = "a graph break"
        self.compile_ids.add(CompileContext.current_compile_id())
        self._compilation.has_left_garbage = True
        self._compilation.record(self._name, cause, backend.graphs[-1])

        def run(*args: Any) -> Any:
            tally.graph_runs += 1
            return compiled(*args)

        return run

    def reset(self) -> None:
        self._cause = "torch.compiler.reset()"
        self._compilation.backend.reset()


def _failed_guard() -> str | None:
    """Why the frame that is being compiled could not use a graph that it already has."""
    reason = get_metrics_context()._metrics.get("recompile_reason")
    if reason is None or "BACKEND_MATCH" in reason:  # That graph is another model's.
        return None
    _, _, guard = str(reason).partition(": ")  # After the graph's number.
    return (guard or reason).partition("\n")[0].partition("  #")[0].strip()[:_CAUSE_LENGTH]
