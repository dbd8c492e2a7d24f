"""Tests run on the GPU if there is one. Those in ranks/ need torchrun."""

import os

import pytest
import torch

# Before any test module imports it.
pytest.register_assert_rewrite("reference")

# cuDNN would round the convolutions of vision towers to TF32, far beyond the tests' tolerance.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session")
def device():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(autouse=True)
def _same_random_numbers_on_every_rank():
    torch.manual_seed(0)
