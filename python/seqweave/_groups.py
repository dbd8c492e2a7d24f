"""The library's communicators over `torch.distributed` groups."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import ProcessGroup

from seqweave._native import classes

_ALONE = classes._Communicator.alone()
_CPU = torch.device("cpu")
_communicators: weakref.WeakKeyDictionary[ProcessGroup, Any] = weakref.WeakKeyDictionary()


def default_group() -> ProcessGroup | None:
    """The group of all ranks, or `None` in a program that runs alone."""
    if dist.is_initialized():
        return dist.group.WORLD
    # Otherwise each rank would attend within its own shard, and nothing would show it.
    for variable in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if os.environ.get(variable, "1") != "1":
            raise RuntimeError(
                f"{variable} is {os.environ[variable]}, but torch.distributed has no default "
                "group; call torch.distributed.init_process_group first"
            )
    return None


def communicator(group: ProcessGroup | None) -> Any:
    """The communicator of a group, where `None` is this rank alone. Collective the first time."""
    if group is None:
        return _ALONE
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"expected a process group that this rank belongs to, got {group!r}")
    if group.size() == 1:
        return _ALONE
    if group not in _communicators:
        host = group if _carries_cpu_tensors(group) else _gloo_twin(group)
        _communicators[group] = classes._Communicator.over(host.boxed(), group.boxed())
    return _communicators[group]


@contextlib.contextmanager
def together(group: Any, operation: str) -> Iterator[None]:
    """Makes an error in the block an error on all ranks, who would otherwise wait for this one.

    The next thing after the block must be a call of the library that opens with an agreement.
    """
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RuntimeError):
            group.refuse(operation, str(error))
        raise


def _carries_cpu_tensors(group: ProcessGroup) -> bool:
    return _CPU in group._device_types


def _gloo_twin(group: ProcessGroup) -> ProcessGroup:
    """A Gloo group of the same ranks, in which they can agree without waiting for the GPU.

    `new_group` will not do: it needs every rank of the job, or else that the members have each
    made equally many groups. This one meets in the store of the group itself.
    """
    backend: Any = group._get_backend(group._device_types[0])
    timeout = backend.options._timeout if hasattr(backend, "options") else dist.default_pg_timeout
    store = PrefixStore(
        f"seqweave/{dist.get_global_rank(group, 0)}",
        dist.distributed_c10d._get_process_group_store(group),
    )
    gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    twin = ProcessGroup(store, group.rank(), group.size())
    twin._set_default_backend(ProcessGroup.BackendType.GLOO)
    twin._register_backend(_CPU, ProcessGroup.BackendType.GLOO, gloo)
    return twin
