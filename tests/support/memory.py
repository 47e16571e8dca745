"""How much memory a call saves for backward, and how much it holds at its peak."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.differentiation import tensors


def saved_bytes(function, *args):
    """The size of what `function` saves for backward, other than its arguments."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*args)
    for arg in tensors(args):
        storages.pop(arg.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def peak_bytes(function, device):
    """The most that `function()` holds at once, beyond what was allocated before it."""
    if device == "cuda":
        function()  # cuBLAS allocates its workspace once.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as record:
        function()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
