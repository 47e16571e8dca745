"""What `explain` returns, and how it prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_kernels.rewrite._finding import Finding
from torch_kernels_common.command import as_text


class Difference(NamedTuple):
    """The largest absolute difference between two results.

    Attributes:
        value: Infinite if their shapes, NaNs or infinities differ.
        output: The tensor that has it, such as "output['logits']".
        magnitude: The largest finite absolute value in that tensor.
    """

    value: float
    output: str
    magnitude: float


class Change(NamedTuple):
    before: float
    after: float


class Calls(NamedTuple):
    """How many calls ran a compiled graph, and how many ran none."""

    compiled: int
    eager: int


class Padding(NamedTuple):
    """Of the batches whose tokens were counted.

    Attributes:
        tokens: All, the padded ones included.
        share: Of those that no result depends on, or under `skip_padding=True` would.
        flops: What leaving them out saves in the products of the forward pass.
        is_skipped: Otherwise that takes `skip_padding=True`.
    """

    tokens: int
    share: float
    flops: int
    is_skipped: bool

    def __str__(self) -> str:
        saves = "Skipping it saves" if self.is_skipped else "skip_padding=True would save"
        seen = f"Padding: {self.share:.0%} of {self.tokens:,} tokens."
        return f"{seen} {saves} {self.flops / 1e9:.3g} GFLOP."


class CompiledGraph(NamedTuple):
    """One compilation.

    Attributes:
        module: The class of the module whose call it was for.
        cause: Such as "the first call", or the guard on an earlier graph that failed.
        findings: What was replaced and left in it.
    """

    module: str
    cause: str
    findings: tuple[Finding, ...]


@dataclass(frozen=True, repr=False)
class _Findings:
    model: str
    findings: tuple[Finding, ...]
    graphs: int
    # The calls of `generate`: "our loop", or "transformers' loop: " and why.
    generations: dict[str, int] = field(default_factory=dict, kw_only=True)
    padding: Padding | None = field(default=None, kw_only=True)

    @property
    def replaced(self) -> Counter[str]:
        """How often each op was put in."""
        return Counter(each.pattern for each in self.findings if each.reason is None)

    @property
    def left(self) -> Counter[str]:
        """How often each op's computation was left as it is."""
        return Counter(each.pattern for each in self.findings if each.reason is not None)

    def _text(self, title: str, before: Sequence[list[str]], after: list[str]) -> str:
        title += f", in {self.graphs} graph{'' if self.graphs == 1 else 's'}"
        paths = [("generate", count, path) for path, count in self.generations.items()]
        loops = _table("Called", "On", paths) if paths else []
        padding = [str(self.padding)] if self.padding and self.padding.share else []
        tables = self._replaced_table(), self._left_table()
        sections = [[title], loops, *before, *tables, padding, after]
        return "\n\n".join("\n".join(map(as_text, lines)) for lines in sections if lines)

    def _replaced_table(self) -> list[str]:
        counts = Counter((f.pattern, f.detail) for f in self.findings if f.reason is None)
        rows = [(pattern, count, detail) for (pattern, detail), count in sorted(counts.items())]
        if rows:
            return _table("Replaced", "With", rows)
        if self.graphs == 0:
            return [
                "Nothing was replaced: no graph was captured. TORCH_LOGS=graph_breaks shows why."
            ]
        return ["Nothing was replaced."]

    def _left_table(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for finding in self.findings:
            if finding.reason is not None:
                groups.setdefault((finding.pattern, finding.reason), []).append(finding.module)
        rows = []
        for (pattern, reason), modules in sorted(groups.items()):
            example = next(filter(None, modules), None)
            where = f" ({'first ' if len(modules) > 1 else ''}in {example})" if example else ""
            rows.append((pattern, len(modules), reason + where))
        return _table("Left", "Why", rows) if rows else []


@dataclass(frozen=True, repr=False)
class History(_Findings):
    """What has happened in an optimised model so far.

    Attributes:
        model: The name of its class.
        findings: Those of `compilations`.
        graphs: How many graphs have been compiled.
        calls: By the class of the module that was called from eager code.
        compilations: The latest ones, oldest first.
    """

    calls: dict[str, Calls]
    compilations: tuple[CompiledGraph, ...]

    @property
    def compiled_calls(self) -> int:
        return sum(each.compiled for each in self.calls.values())

    @property
    def eager_calls(self) -> int:
        return sum(each.eager for each in self.calls.values())

    def __repr__(self) -> str:
        if not self.calls and not self.generations:
            return as_text(f"{self.model} has had no call since it was optimised.")
        calls = [
            (module, compiled + eager, f"{compiled} compiled, {eager} eager")
            for module, (compiled, eager) in self.calls.items()
        ]
        counts = Counter((each.module, each.cause) for each in self.compilations)
        causes = [(module, count, cause) for (module, cause), count in counts.items()]
        tables = ("Called", "How", calls), ("Compiled", "Cause", causes)
        return self._text(f"{self.model} so far", [_table(*each) for each in tables if each[2]], [])


@dataclass(frozen=True, repr=False)
class Report(_Findings):
    """What `optimize` does to one call of a model.

    Attributes:
        model: The name of its class, and of the method if one was given.
        findings: Each computation that an op could do, whether it was replaced or left.
        graphs: How many graphs the call was compiled as.
        difference: Between the stock and the optimised outputs; None if they hold no numbers.
        gpu: The GPU's name. Without one, the findings are those of a Hopper GPU.
        time_ms: Of the forward pass, on a GPU.
        peak_memory_bytes: What the forward pass allocates at most, on a GPU.
    """

    difference: Difference | None
    gpu: str | None = None
    time_ms: Change | None = None
    peak_memory_bytes: Change | None = None

    def __repr__(self) -> str:
        return self._text(f"{self.model} on {self.gpu or 'the CPU'}", [], [*self._measurements()])

    def _measurements(self) -> Iterator[str]:
        if self.difference is None:
            yield "The output holds no numbers to compare."
        elif self.difference.value == 0:
            yield "Largest difference: 0"
        else:
            value, output, magnitude = self.difference
            yield f"Largest difference: {value:.3g}, in {output}, which reaches {magnitude:.3g}"
        if self.time_ms is not None:
            before, after = self.time_ms
            yield f"Forward time: {before:.2f} ms -> {after:.2f} ms ({before / after:.2f}x)"
        if self.peak_memory_bytes is not None:
            before, after = (size / 2**20 for size in self.peak_memory_bytes)
            yield f"Peak memory beside the weights and inputs: {before:.1f} MiB -> {after:.1f} MiB"
        if self.gpu is None:
            yield "This is what a Hopper GPU would get. No speed-up is expected here."


def _table(title: str, remark: str, rows: Sequence[tuple[str, int, str]]) -> list[str]:
    cells = [(title, "Count", remark), *rows]
    width = max(len(name) for name, _, _ in cells)
    return [f"{name:{width}}  {count:>5}  {text}".rstrip() for name, count, text in cells]
