"""Finds out whether cuTile's compiler is installed and knows a GPU."""

import io

import cuda.tile as ct
from cuda.tile.compilation import CallingConvention, KernelSignature, export_kernel


@ct.kernel
def _nothing() -> None:
    ct.grid_dependency_control_wait()  # The newest operation that the GEMM uses.


def why_compiler_fails(arch: int) -> str | None:
    signature = KernelSignature([], CallingConvention.cutile_python_v1())
    try:
        export_kernel(
            _nothing, [signature], io.BytesIO(), gpu_code=f"sm_{arch}", output_format="cubin"
        )
    except (OSError, ct.TileError) as error:
        return f"its compiler, tileiras, is missing or too old for sm_{arch} ({str(error).strip()})"
    return None
