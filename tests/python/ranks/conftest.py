"""Every rank runs the same tests in the same order: on NCCL if there is a GPU, else on Gloo."""

import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist

import seqweave

RANK = int(os.environ.get("RANK", 0))
TIMEOUT_SECONDS = 180


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report):
    category, letter, word = yield
    return category, letter if RANK == 0 or report.failed else "", word


@pytest.fixture(scope="session", autouse=True)
def _default_group(device):
    if "RANK" not in os.environ:
        pytest.skip("these tests need torchrun")
    if device.type == "cuda" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS))
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def mesh():
    """All ranks share one sequence."""
    return seqweave.Mesh()


@pytest.fixture(scope="session")
def grid():
    """Makes a mesh from sizes, once: NCCL takes seconds to connect a group."""

    @functools.cache
    def make(sequence, model=1):
        if dist.get_world_size() % (sequence * model):
            pytest.skip(f"it needs {sequence * model} ranks")
        sizes = {"sequence_parallel_size": sequence, "model_parallel_size": model}
        config = seqweave.Config.from_dict({**sizes, "timeout_seconds": TIMEOUT_SECONDS})
        return seqweave.Mesh.from_config(config)

    return make
