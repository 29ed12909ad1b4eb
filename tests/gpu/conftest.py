import os

import pytest
import torch

# Inductor would compile each of hundreds of small models. Set the variable to test a backend.
os.environ.setdefault("SHARDWRIGHT_COMPILE", "false")


@pytest.fixture(scope="session", autouse=True)
def require_cuda():
    """Skipping would make a run without a GPU look like a pass."""
    if not torch.cuda.is_available():
        pytest.exit("torch sees no GPU. `make test-simulated-gpu` needs none.", 1)
