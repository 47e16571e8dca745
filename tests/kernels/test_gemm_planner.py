"""The choice of a configuration and its schedule, which need no GPU."""

import collections
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_kernels import _tuning

BLOCK_K = 64
TILES = sorted({candidate.config.split()[0] for candidate in _tuning.candidates(128, 4096, 4096)})
PERSISTENT_TILES = [tile for tile in TILES if not tile.startswith("skinny")]

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def best(m, n, k, **options):
    return _tuning.candidates(m, n, k, **options)[0].config


def tile_size(config):
    return tuple(map(int, re.search(r"_(\d+)x(\d+)", config).groups()))


@seeded
@given(
    extents=st.tuples(st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 5000)),
    batch=st.integers(1, 3),
    tile=st.sampled_from(PERSISTENT_TILES),
    cluster=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    swizzle=st.integers(1, 9),
    splits=st.integers(1, 9),
    remainders=st.integers(0, 5),
)
def test_a_schedule_covers_the_product_once(
    extents, batch, tile, cluster, swizzle, splits, remainders
):
    m, n, k = extents
    config = f"{tile} cluster={cluster[0]}x{cluster[1]} {swizzle=} {splits=} {remainders=}"
    pieces = collections.defaultdict(list)
    for work in _tuning.schedule(m, n, k, config, batch=batch):
        pieces[work.batch, work.row, work.column].append(work)

    rows, columns = (
        math.ceil(extent / (size * blocks))
        for extent, size, blocks in zip((m, n), tile_size(tile), cluster, strict=True)
    )
    assert set(pieces) == {
        (b, r, c) for b in range(batch) for r in range(rows) for c in range(columns)
    }
    written = []
    for works in pieces.values():
        blocks = [work.first_block + i for work in works for i in range(work.block_count)]
        assert sorted(blocks) == list(range(math.ceil(k / BLOCK_K)))
        (finisher,) = (work for work in works if not work.contributes)
        others = [work for work in works if work.contributes]
        awaited = range(finisher.first_slot, finisher.first_slot + finisher.slot_count)
        assert sorted(work.first_slot for work in others) == list(awaited)
        # Waiting only for earlier workers is what rules out a deadlock.
        assert all(work.worker < finisher.worker for work in others)
        written += awaited
    assert sorted(written) == list(range(len(written)))


@seeded
@given(st.tuples(*[st.floats(0, 17).map(lambda power: int(2**power))] * 3), st.integers(0, 9))
def test_no_prediction_beats_the_tensor_cores(extents, extra_passes):
    ranked = _tuning.candidates(*extents, extra_passes=extra_passes)
    peak_flops_per_microsecond = 1e9
    assert all(math.isfinite(candidate.microseconds) for candidate in ranked)
    assert ranked[0].microseconds > 2 * math.prod(extents) / peak_flops_per_microsecond


def test_few_rows_get_a_skinny_tile():
    assert best(3, 5120, 5120).startswith("skinny_16x")


def test_a_shallow_product_hides_its_epilogues():
    assert best(20000, 1920, 640).startswith("pingpong")


def test_a_small_deep_product_is_cut_along_k():
    assert "splits=" in best(640, 640, 30000)


def test_a_small_operand_with_straddling_rows_is_realigned():
    assert "realign_b=1" in best(60000, 1000, 1000)
    assert "realign" not in best(60000, 1024, 1024)


def test_the_largest_product_is_planned():
    assert _tuning.candidates(2**31 - 5000, 64, 2**31 - 5000)[0].microseconds > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("pingpong_7x7_1", r"'pingpong_7x7_1' is not built; these are: cooperative_128x256"),
        (f"{PERSISTENT_TILES[0]} cluster=3x1", "needs sides of 1 or 2"),
        (f"{PERSISTENT_TILES[0]} splits=0", "needs a value from 1 to 64"),
        (f"{PERSISTENT_TILES[0]} colour=3", "'colour=3' is not a setting"),
        (f"{TILES[-1]} splits=9", "at most 8 splits"),
    ],
)
def test_a_bad_configuration_is_refused(config, message):
    with pytest.raises(ValueError, match=message), _tuning.forced("gemm", config):
        pass
