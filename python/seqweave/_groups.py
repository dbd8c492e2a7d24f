"""The library's communicators over `torch.distributed` groups."""

import atexit
import contextlib
import datetime
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import ProcessGroup

from seqweave._native import classes

_ALONE = classes._Communicator.alone()
_CPU = torch.device("cpu")
# SLURM_NTASKS will not do: a batch script has it too, also where it starts a single process.
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# A larger group agrees through a few of its members, and needs no socket for the rest.
_MOST_RANKS_TO_CONNECT_AT_ONCE = 32


class _Connection(NamedTuple):
    """The library only borrows groups, so the twin is kept here.

    A group that ends waits for Gloo's threads, which may be waiting for the GIL. PyTorch's Python
    object lets go of the GIL for that, so it must be the last owner.
    """

    communicator: Any
    twin: ProcessGroup | None


_connections: weakref.WeakKeyDictionary[ProcessGroup, _Connection] = weakref.WeakKeyDictionary()


@atexit.register
def _let_gloo_finish() -> None:
    """A Gloo thread frees the tensors of a collective after its caller has gone on.

    That takes the GIL, which aborts the process once Python has begun to shut down. Destroying a
    group does not end the threads while a mesh holds it, and PyTorch has no way to wait for them.
    """
    if any(connection.twin is None for connection in _connections.values()):
        time.sleep(0.1)


def default_group() -> ProcessGroup | None:
    """The group of all ranks, or `None` in a program that runs alone."""
    if dist.is_initialized():
        return dist.group.WORLD
    # Otherwise each rank would attend within its own shard, and nothing would show it.
    for variable in _RANK_COUNTS:
        if os.environ.get(variable, "1") != "1":
            raise RuntimeError(
                f"{variable} is {os.environ[variable]}, but torch.distributed has no default "
                "group; call torch.distributed.init_process_group first, or unset the variable if "
                "this process is meant to work alone"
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
    if group not in _connections:
        twin = None if _carries_cpu_tensors(group) else _gloo_twin(group)
        host = group if twin is None else twin
        native = classes._Communicator.over(host.boxed(), group.boxed())
        _connections[group] = _Connection(native, twin)
    return _connections[group].communicator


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


@torch.compiler.disable
def summed(own: torch.Tensor, group: ProcessGroup | None, operation: str) -> torch.Tensor:
    """The sum over the group's ranks. In backward, each rank's term gets that rank's gradient."""
    if group is None or group.size() == 1:
        return own
    # An agreement, so that a rank that failed leaves none waiting.
    communicator(group).agree(operation, 0)
    total = own.detach().clone()
    dist.all_reduce(total, group=group)
    return total + (own - own.detach())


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
    return _gloo_group(store, group.rank(), group.size(), timeout)


def _gloo_group(store: Store, rank: int, size: int, timeout: datetime.timedelta) -> ProcessGroup:
    lazy = _lazy_options(timeout) if size > _MOST_RANKS_TO_CONNECT_AT_ONCE else None
    try:
        gloo = dist.ProcessGroupGloo(store, rank, size, lazy or timeout)
    except RuntimeError as error:
        raise type(error)(
            f"rank {rank} of {size} could not connect to the others over Gloo in making the mesh; "
            "a rank may have stopped, or make other calls, or GLOO_SOCKET_IFNAME may have to name "
            f"the network interface: {error}"
        ) from None
    group = ProcessGroup(store, rank, size)
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    group._register_backend(_CPU, ProcessGroup.BackendType.GLOO, gloo)
    if lazy:
        # An agreement connects its peers now: Gloo overruns the timeout for a late first message.
        classes._Communicator.over(group.boxed(), group.boxed()).agree("making the mesh", 0)
    return group


def _lazy_options(timeout: datetime.timedelta) -> Any:
    """Has Gloo connect two ranks at their first message. `None` if this PyTorch cannot."""
    gloo: Any = dist.ProcessGroupGloo
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    options = gloo._Options()
    options._timeout = timeout
    try:
        devices = [gloo.create_device(interface=name, lazy_init=True) for name in interfaces]
        options._devices = devices or [gloo.create_default_device(lazy_init=True)]
    except TypeError:
        return None
    return options
