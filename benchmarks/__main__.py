"""Races torch_kernels against its peers, and records the results."""

import argparse
from pathlib import Path
from typing import Any

import torch

import torch_kernels
from benchmarks import report
from benchmarks.measure import measure, measure_host_time
from benchmarks.workloads import all_workloads
from torch_kernels import _native


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=report.GROUPS, help="run only these")
    parser.add_argument(
        "--output",
        type=Path,
        help="the results file; by default a full run on an H100 rewrites "
        "benchmarks/results/h100.json and the tables in the docs",
    )
    arguments = parser.parse_args()
    if reason := _native.cuda_unavailable_reason():
        parser.error(reason)
    if arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"--output: the folder {arguments.output.parent} does not exist")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    groups = arguments.groups or report.GROUPS
    dtypes = (torch.bfloat16, torch.float16)
    rows = []

    def record(row: dict[str, Any]) -> None:
        rows.append(row)
        print(
            f"{row['group']:12}{row['label']:26}{row['dtype']:9}{row['ours_us']:9.1f} us "
            f"{report.speedup(row):6.3f}x  {row['kernel']}",
            flush=True,
        )

    torch.manual_seed(0)
    for workload in all_workloads():
        for dtype in dtypes if workload.group in groups else ():
            record(measure(workload, dtype))
            torch.cuda.empty_cache()
    for dtype in dtypes if "host" in groups else ():
        for row in measure_host_time(dtype):
            record(row)

    gpu = torch.cuda.get_device_name()
    environment = {
        "GPU": gpu,
        "torch": torch.__version__,
        "torch_kernels": torch_kernels.__version__,
        "built with CUDA": _native.cuda_version(),
    }
    results = {"environment": environment, "rows": rows}
    print(f"\n{report.summary(results)}")
    if arguments.output:
        report.save(results, arguments.output)
    elif "H100" in gpu and not arguments.groups:
        report.save(results, report.RESULTS_PATH)
        report.update_docs()
    else:
        print("This is not a full run on an H100, so nothing was saved; see --output.")


if __name__ == "__main__":
    main()
