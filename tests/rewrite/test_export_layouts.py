"""The steps that only exports get: no transposes around attention, and no gather of the mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from torch_kernels import attention, linear, rms_norm, rope
from torch_kernels.rewrite.export._program import rewritten

HEADS, HEAD_WIDTH = 2, 8
WIDTH = HEADS * HEAD_WIDTH
FOLDED = ["multi_head_attention"]


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.packed = torch.nn.Linear(WIDTH, 3 * WIDTH, dtype=torch.float64)

    def forward(self, x):
        return self.function(x, lambda x: linear(x, self.packed.weight, self.packed.bias))


def calls_after_rewriting(function):
    """Also asserts that the result is the same, at another batch and length."""
    model, x = Model(function), torch.randn(2, 5, WIDTH, dtype=torch.float64)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    program = rewritten(torch.export.export(model, (x,), dynamic_shapes=shapes))
    program.validate()
    x = torch.randn(3, 7, WIDTH, dtype=torch.float64)
    torch.testing.assert_close(program.module()(x), model(x))
    return [getattr(node.target, "_opname", None) for node in program.graph.nodes]


def work(calls):
    """Without what costs nothing on a contiguous tensor."""
    free = (None, "sym_size", "flatten", "unflatten", "reshape", "view", "unsqueeze")
    return [name for name in calls if name not in free]


def split(x, heads=HEADS):
    return x.view(*x.shape[:2], heads, HEAD_WIDTH).transpose(1, 2)


def merged(heads):
    return heads.transpose(1, 2).contiguous().view(heads.shape[0], heads.shape[2], -1)


def unbound(x, project):
    qkv = project(x).reshape(*x.shape[:2], 3, HEADS, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
    return merged(attention(*qkv.unbind(0), is_causal=True))


def shuffled(x, project):
    v, q, k = project(x).chunk(3, -1)
    return attention(split(q), split(k), split(v), window=(2, 1)).permute(0, 2, 1, 3).flatten(2)


def grouped(x, project):
    q, k, v = project(x).split([2 * WIDTH, HEAD_WIDTH, HEAD_WIDTH], 2)
    return merged(attention(split(q, 4), split(k, 1), split(v, 1), scale=0.3, enable_gqa=True))


@pytest.mark.parametrize("function", [unbound, shuffled, grouped])
def test_a_packed_projection_is_cut_at_its_weight(function):
    assert work(calls_after_rewriting(function)) == [*["slice"] * 6, "multi_linear_3", *FOLDED]


def test_a_packed_projection_with_another_user_stays_whole():
    def function(x, project):
        qkv = project(x)
        return merged(attention(*map(split, qkv.chunk(3, -1)))), qkv

    assert work(calls_after_rewriting(function)) == ["linear", *["slice"] * 3, *FOLDED]


def test_heads_that_are_normalised_or_pass_an_empty_cache():
    def function(x, _):
        q = rms_norm(x.unflatten(2, (HEADS, -1)), HEAD_WIDTH).transpose(1, 2)
        k = torch.cat([x.new_empty(0), split(x)], -2)
        return merged(attention(q, k, split(x))).reshape(-1, WIDTH)

    assert work(calls_after_rewriting(function)) == ["rms_norm", *FOLDED]


@pytest.mark.parametrize(
    "table",
    [lambda x: x[0], lambda x: x, lambda x: x.unsqueeze(1), lambda x: torch.stack([x, -x], 1)],
    ids=["positions", "batch", "unsqueezed", "per_head"],
)
def test_rope_is_passed(table):
    def function(x, _):
        angles = table(x[..., :4])
        return merged(attention(*rope(split(x), split(-x), angles, angles, True), split(x)))

    calls = work(calls_after_rewriting(function))
    assert calls[-2:] == ["rope", *FOLDED]
    assert calls.count("transpose") == 2 * calls.count("stack")


def test_a_result_that_stays_split_is_transposed_once():
    calls = calls_after_rewriting(lambda x, _: attention(split(x), split(x), split(x)))
    assert work(calls) == [*FOLDED, "transpose"]


def interleaved_heads(x, _):
    q = x.view(*x.shape[:2], HEAD_WIDTH, HEADS).permute(0, 3, 1, 2)
    return merged(attention(q, split(x), split(x)))


def heads_without_a_transpose(x, _):
    q = x.view(x.shape[0], HEADS, -1, HEAD_WIDTH)
    return merged(attention(q, split(x), split(x)))


def cached(x, _):
    k = torch.cat([split(-x), split(x)], 2)
    return merged(attention(split(x), k, k))


def written_after_the_copy(x, _):
    x = 2 * x
    q = split(x).contiguous()
    x[0].zero_()
    return merged(attention(q, split(x), split(x)))


@pytest.mark.parametrize(
    "function", [interleaved_heads, heads_without_a_transpose, cached, written_after_the_copy]
)
def test_other_layouts_keep_attention(function):
    assert "attention" in calls_after_rewriting(function)


def test_heads_that_are_merged_in_another_order_stay_so():
    def function(x, _):
        return attention(split(x), split(x), split(x)).permute(0, 2, 3, 1).flatten(2)

    assert work(calls_after_rewriting(function)) == [*FOLDED, "transpose", "permute"]


def ranges(x):
    return torch.arange(x.shape[0]), torch.arange(x.shape[1])


@pytest.mark.parametrize(
    ("indices", "remaining"),
    [
        (lambda rows, columns: (rows[:, None, None, None], columns), []),
        (lambda rows, columns: (rows[:1, None], columns[None]), ["index_select"]),
        (lambda rows, columns: (rows, columns[:, None]), ["index"]),
        (lambda rows, columns: (rows, rows), ["index"]),
        (lambda rows, columns: (rows[:, None], columns - 1), ["index"]),
    ],
    ids=["whole", "first_row", "transposed", "diagonal", "shifted"],
)
def test_indexing_by_ranges(indices, remaining):
    calls = calls_after_rewriting(lambda x, _: -x.sum(2)[indices(*ranges(x))])
    assert [name for name in calls if name in ("index", "index_select")] == remaining


@pytest.mark.parametrize("is_reused", [False, True])
def test_embeddings_that_every_sentence_shares_are_added_first(is_reused):
    def function(x, _):
        table, positions = x[0], torch.arange(x.shape[1])[None]
        partial = x + F.embedding((positions // 2).expand(x.shape[0], -1), table)
        total = (partial + F.embedding(positions, -table)).sin()
        return total * partial if is_reused else total

    assert ("expand" in calls_after_rewriting(function)) == is_reused
