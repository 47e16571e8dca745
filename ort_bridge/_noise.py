"""Messages of the exporter and the rewriter that say nothing about the model."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

_WARNINGS = (
    r".*LeafSpec",  # PyTorch's own use of a deprecated class.
    r"# The axis name: (\S+) will not be used, since .* another axis: \1\.",
)
# By logger: the libraries that are not installed, a constant that stays unfolded, the usual path.
_LOGS = {
    "torch.onnx._internal.exporter._registration": "is not installed",
    "onnxscript.optimizer._constant_folding": "Evaluation failed",
    "onnxscript.version_converter": "will be converted using the onnx C API",
}


def _is_useful(record: logging.LogRecord) -> bool:
    return _LOGS[record.name] not in record.getMessage()


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGS):
            logger.addFilter(_is_useful)
            stack.callback(logger.removeFilter, _is_useful)
        stack.enter_context(warnings.catch_warnings())
        for pattern in _WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        yield
