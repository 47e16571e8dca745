"""The matrix product that the schedules start from."""

import numbers

from tvm import IRModule, te
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

_PRODUCT_BLOCK = "C"


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"{name} is {size!r}, but must be an integer")
        if size < 1:
            raise ValueError(f"{name} is {size}, but must be at least 1")


def create_matmul_module(m: int, n: int, k: int) -> IRModule:
    """A module whose `main(A, B, C)` writes `C[m, n] = A[m, k] @ B[k, n]`, in float32.

    It has TE's default schedule: three plain loops, with the sum innermost.
    """
    check_sizes(m=m, n=n, k=k)
    # Like TVM's own importers, use 64-bit sizes: a matrix may have more than 2^31 elements.
    m, n, k = (te.const(int(size), "int64") for size in (m, n, k))
    a = te.placeholder((m, k), "float32", name="A")
    b = te.placeholder((k, n), "float32", name="B")
    r = te.reduce_axis((0, k), name="k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name=_PRODUCT_BLOCK)
    return IRModule({"main": te.create_prim_func([a, b, c])})


def start_schedule(mod: IRModule) -> tuple[Schedule, SBlockRV]:
    """A new schedule of `mod`, and its product's block."""
    if not isinstance(mod, IRModule):
        raise TypeError(f"mod is a {type(mod).__name__}, but must be an IRModule")
    sch = Schedule(mod)
    if [name.name_hint for name in mod.get_global_vars()] == ["main"]:
        blocks = sch.get_child_blocks(sch.get_sblock("root"))
        names = [sch.get(block).name_hint for block in blocks]
        if names == [_PRODUCT_BLOCK] and len(sch.get_loops(blocks[0])) == 3:
            return sch, blocks[0]
    raise ValueError("mod must be an unscheduled product, as create_matmul_module returns")


def stage_through_padding(
    sch: Schedule, product: SBlockRV, tile: tuple[int, int, int], scopes: tuple[str, str]
) -> tuple[SBlockRV, SBlockRV, SBlockRV]:
    """Makes the product read copies of A and B, and write a local copy of C, in whole tiles.

    Only the three copying blocks, which are returned, test bounds. The inner loops do not, so
    they vectorise and unroll at any size.
    """
    sch.pad_einsum(product, list(tile))
    paddings, croppings = sch.get_producers(product), sch.get_consumers(product)
    a_copy, b_copy = (sch.cache_read(product, index, scope) for index, scope in enumerate(scopes))
    for padding in paddings:
        sch.compute_inline(padding)
    if not croppings:
        return a_copy, b_copy, sch.cache_write(product, 0, "local")
    # Not inlined into a cache_write: reverse_compute_at would drop its test, and write past C.
    sch.set_scope(product, 0, "local")
    return a_copy, b_copy, croppings[0]
