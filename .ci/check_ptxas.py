"""Fails if ptxas made a Hopper kernel slow. Run it in the checkout, after a CUDA build."""

import re
import sys
from pathlib import Path

_FUNCTION = re.compile(r"Function properties for (\S+)")
_SPILLS = re.compile(r"(\d+) bytes spill stores, (\d+) bytes spill loads")
# Serialised wgmma and an ignored setmaxnreg each cost much of a kernel's speed, yet are only notes.
_SLOWDOWN = re.compile(r"Potential Performance Loss|setmaxnreg.*ignored", re.IGNORECASE)


def problems_in(report: str, *, spills_allowed: bool) -> list[str]:
    problems = []
    function = "?"
    for line in report.splitlines():
        if named := _FUNCTION.search(line):
            function = named[1]
        elif spills := _SPILLS.search(line):
            if not spills_allowed and spills.groups() != ("0", "0"):
                problems.append(f"{function}: {spills[0]}")
        elif _SLOWDOWN.search(line):
            problems.append(line.strip())
    return problems


def main() -> int:
    problems = []
    functions = 0
    for source in sorted(Path("csrc").rglob("*.cu")):
        paths = sorted(Path("build/native").glob(f"cuda-*/{source}.o.ptxas"))
        if not paths:
            problems.append(f"{source}: no ptxas report; build with FORCE_CUDA=1 first")
        for report in map(Path.read_text, paths):
            functions += len(_FUNCTION.findall(report))
            found = problems_in(report, spills_allowed=not source.stem.endswith("_sm90"))
            problems += [f"{source}: {problem}" for problem in found]
    if functions == 0:
        problems.append("the ptxas reports name no function")
    print("\n".join(problems) or f"ptxas: {functions} functions, no Hopper spill and no slowdown")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
