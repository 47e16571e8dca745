"""The results of a run, and their file."""

import dataclasses
import json
import statistics
from pathlib import Path

from benchmarks.models.rows import ROWS, VARIANTS
from torch_kernels_common.files import write_file

_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One variant of one row.

    Attributes:
        peak_gib: With the weights. None on the CPU and with CUDA graphs.
        first_result_s: Less the time spent waiting for the GPU. None if the caches were warm.
        first_result_cpu_s: Its CPU time, less that of a pool of compile threads.
        compilations: How many calls compiled anything.
        turns_ms: The time per batch, in each round.
        error_share: The largest error, as a share of what is allowed.
    """

    peak_gib: float | None
    first_result_s: float | None
    first_result_cpu_s: float | None
    compile_threads: int
    graphs: int
    compilations: int
    turns_ms: list[float] = dataclasses.field(default_factory=list)
    error_share: float | None = None

    @property
    def time_ms(self) -> float:
        return statistics.median(self.turns_ms)


@dataclasses.dataclass
class Results:
    """`rows` has each variant of each row. `shrunk` models are not those that the titles name."""

    environment: dict[str, str]
    shrunk: bool = False
    rows: dict[str, dict[str, Measurement]] = dataclasses.field(default_factory=dict)

    def save(self, path: Path) -> None:
        content = {"format": _FORMAT, **dataclasses.asdict(self)}
        write_file(path, json.dumps(content, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content["format"] != _FORMAT:
                raise ValueError(f"its format is {content['format']}, not {_FORMAT}")
            results = cls(dict(content["environment"]), content["shrunk"])
            for row, variants in content["rows"].items():
                if unknown := ({row} - ROWS.keys()) | (variants.keys() - VARIANTS.keys()):
                    raise ValueError(f"there is no row or variant {min(unknown)!r}")
                results.rows[row] = {name: Measurement(**m) for name, m in variants.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{path} is not a result of `python -m benchmarks.models`: {error!r}"
            ) from error
        return results

    def merged_with(self, run: "Results") -> "Results":
        """These results, with the rows of `run` added or replaced."""
        if run.shrunk:
            raise ValueError("its models were shrunk")
        if not run.rows:
            raise ValueError("it has no results")
        for row, variants in run.rows.items():
            if missing := [name for name in ROWS[row].variants if name not in variants]:
                raise ValueError(
                    f"its row {row} lacks {', '.join(missing)}; leave it out of --rows"
                )
        if self.rows.keys() - run.rows.keys():
            for name, recorded in self.environment.items():
                if (value := run.environment.get(name)) != recorded:
                    raise ValueError(f"its {name} is {value}, but the other rows' is {recorded}")
        rows = self.rows | run.rows
        return Results(run.environment, rows={row: rows[row] for row in ROWS if row in rows})
