import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _without_inductor():
    """Our loop does not use it. Encoders and transformers' own loops would wait for it."""
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_kernels.optimize replaced nothing")
        yield
