"""Whether a variant's results are as accurate as eager PyTorch's."""

import numpy as np

# Some elements of each result, by a name that reads well in a message.
Sample = dict[str, np.ndarray]


def worst_error(sample: Sample, eager: Sample, exact: Sample, eps: float) -> tuple[float, str]:
    """The largest error as a share of what is allowed, and whose it is.

    Errors are Euclidean distances from `exact`. Twice eager's is allowed, plus a last place.
    """
    shares = {
        name: _share(sample.get(name), eager[name], values, eps) for name, values in exact.items()
    }
    name = max(shares, key=shares.__getitem__)
    return shares[name], name


def _share(values: np.ndarray | None, eager: np.ndarray, exact: np.ndarray, eps: float) -> float:
    if values is None or values.shape != exact.shape or not np.isfinite(values).all():
        return np.inf
    error = np.linalg.norm(values - exact)
    allowed = 2 * np.linalg.norm(eager - exact) + eps * np.linalg.norm(exact)
    if error == 0:
        return 0.0
    return float(error / allowed) if allowed > 0 else np.inf
