"""Tests of pretrained models skip where the hub cannot be reached, and the run's end lists them."""

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

CANNOT_DOWNLOAD = "cannot download"


def require_download(repository):
    try:
        huggingface_hub.hf_hub_download(repository, "config.json")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{CANNOT_DOWNLOAD} {repository}: {error}")
