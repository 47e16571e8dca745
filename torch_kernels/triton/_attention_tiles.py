"""The attention kernels' tiles, by GPU and head size."""

from typing import NamedTuple

from torch_kernels._gpu import HOPPER, Gpu


class AttentionConfig(NamedTuple):
    block_q: int
    block_k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.block_q}x{self.block_k} warps={self.warps} stages={self.stages}"


class AttentionConfigs(NamedTuple):
    """One per kernel."""

    forward: AttentionConfig
    query_gradient: AttentionConfig
    key_value_gradients: AttentionConfig


def _configs(*rows: tuple[int, int, int, int]) -> AttentionConfigs:
    return AttentionConfigs(*(AttentionConfig(*row) for row in rows))


# By the largest head size served. Several small programs per SM beat one large one: while one
# computes its softmax, another uses the tensor cores.
_HOPPER = {
    64: _configs((64, 128, 4, 2), (64, 64, 4, 3), (32, 128, 4, 3)),
    128: _configs((64, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
    256: _configs((128, 64, 8, 2), (64, 64, 4, 2), (64, 64, 8, 2)),
}
# A short loop spends its time waiting for its first loads, so it gets more programs per SM.
_FEW_KEYS, _HOPPER_FORWARD_FOR_FEW_KEYS = 1024, AttentionConfig(64, 64, 4, 2)
# These fit the 99 KB of shared memory of sm_86 and sm_89.
_PLAIN = {
    64: _configs((128, 64, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3)),
    128: _configs((128, 32, 4, 3), (64, 32, 4, 3), (32, 64, 4, 3)),
    256: _configs((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
}


def choose_configs(head_size: int, keys: int, gpu: Gpu) -> AttentionConfigs:
    table = _HOPPER if gpu.arch == HOPPER else _PLAIN
    configs = next(configs for limit, configs in table.items() if head_size <= limit)
    if gpu.arch == HOPPER and head_size <= 64 and keys <= _FEW_KEYS:
        return configs._replace(forward=_HOPPER_FORWARD_FOR_FEW_KEYS)
    return configs
