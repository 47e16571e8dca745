"""`python -m torch_kernels optimize`: `explain` for a Hugging Face model, on made-up inputs."""

import torch

from torch_kernels.frontend.explain._explain import explain
from torch_kernels.frontend.transformers._hub import load, make_inputs
from torch_kernels_common.command import Refused, as_text, print_error

_PROGRAM, _GPU_BATCH = "python -m torch_kernels optimize", 8


def main(
    model_id: str, dtype: str, batch: int | None, length: int | None, precision: str | None = None
) -> int:
    """The status is 2 if the request was refused, and 1 if the model's call failed."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model = load(model_id, getattr(torch, dtype))
        inputs = make_inputs(model, batch or (_GPU_BATCH if device == "cuda" else 1), length)
    except Refused as refusal:
        print_error(_PROGRAM, refusal)
        return 2

    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
    arithmetic = f"{dtype} and {precision}" if precision else dtype
    print(f"{as_text(model_id)}: inference in {arithmetic}, with {shapes}", flush=True)
    options = {"precision": precision} if precision else {}
    try:
        with torch.no_grad():
            inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
            print(explain(model.to(device), **inputs, **options))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        print_error(_PROGRAM, f"the model's call failed. {type(error).__name__}: {error}")
        return 1
    return 0
