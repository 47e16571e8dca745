"""Fails if ptxas made a kernel slow or illegal. Run it in the checkout, after a CUDA build."""

import re
import subprocess
import sys
from pathlib import Path

from triton import knobs

_FUNCTION = re.compile(r"Function properties for (\S+)")
_SPILLS = re.compile(r"(\d+) bytes spill stores, (\d+) bytes spill loads")
# Serialised wgmma and an ignored setmaxnreg each cost much of a kernel's speed, yet are only notes.
_SLOWDOWN = re.compile(r"Potential Performance Loss|setmaxnreg.*ignored", re.IGNORECASE)
# A descriptor is an aligned pair of registers. ptxas can get that wrong for a cache hint.
_ODD_DESCRIPTOR = re.compile(r"LDGSTS.*desc\[UR\d*[13579]\]")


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


def illegal_copies_in(library: Path) -> list[str]:
    command = [knobs.nvidia.cuobjdump.path, "--dump-sass", library]
    path = {"PATH": str(Path(command[0]).parent)}
    code = subprocess.run(command, capture_output=True, text=True, env=path, check=True).stdout
    return [f"{library}: {copy}" for copy in _ODD_DESCRIPTOR.findall(code)]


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
    for library in Path("build/native").glob("cuda-*/csrc/kernels/gemv/gemv.cu.o"):
        problems += illegal_copies_in(library)
    if functions == 0:
        problems.append("the ptxas reports name no function")
    print("\n".join(problems) or f"ptxas: {functions} functions, no Hopper spill and no slowdown")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
