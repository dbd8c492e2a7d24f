"""The data x sequence x model grid of ranks."""

from __future__ import annotations

import datetime
import functools
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from seqweave._config import Config
from seqweave._groups import communicator, default_group
from seqweave._native import classes

# For each default group, how many groups there were at the last `_group_of_this_rank`.
_group_counts: weakref.WeakKeyDictionary[ProcessGroup, int] = weakref.WeakKeyDictionary()


class Mesh:
    """One rank's view of the data x sequence x model grid. Making one is collective.

    Args:
        sequence_group: The ranks that share a sequence. `None` is the default group.
        model_group: The ranks between which heads are split for tensor parallelism, if any.
        data_group: The ranks that hold the same part of different samples. Without it, the loss
            and dropout cover this sequence group only.
        replica_group: The ranks that hold the same weights: data x sequence. It is needed only if
            it is neither one of those two groups nor all ranks.
        ring_size: The factor of the sequence group's size that runs as a ring. With `None` or
            "auto" each layer chooses by its heads, but `shard_batch` cannot balance its shards
            for that.

    Attributes:
        sequence_group, model_group, data_group, replica_group: As above; `None` where there is no
            such group. Give `replica_group` to DDP or FSDP.
        ulysses_group: The part of `sequence_group` that exchanges heads beside a ring, if it has a
            process group of its own.
        sequence_rank, sequence_size, model_rank, model_size, data_rank, data_size: This rank's
            place in each group.
        ring_size: The ring that `shard_batch` balances its shards for.
    """

    def __init__(
        self,
        sequence_group: ProcessGroup | None = None,
        *,
        model_group: ProcessGroup | None = None,
        data_group: ProcessGroup | None = None,
        replica_group: ProcessGroup | None = None,
        ring_size: int | Literal["auto"] | None = None,
    ) -> None:
        ring_size = None if ring_size == "auto" else ring_size
        self.ulysses_group: ProcessGroup | None = None
        self.sequence_group = default_group() if sequence_group is None else sequence_group
        self.model_group = model_group
        self.data_group = data_group
        self._sequence = communicator(self.sequence_group)
        model, data = communicator(model_group), communicator(data_group)
        self.sequence_rank, self.sequence_size = _place_in(self.sequence_group)
        self.model_rank, self.model_size = _place_in(model_group)
        self.data_rank, self.data_size = _place_in(data_group)
        self.replica_group = self._replicas(replica_group)
        self._native = classes._Mesh.over(
            self._sequence, model, data, communicator(self.replica_group)
        )
        self._set_ring(1 if ring_size is None else ring_size, is_fixed=ring_size is not None)

    @classmethod
    def from_config(cls, config: Config) -> Mesh:
        """Splits the default group by the config's sizes, with its timeout. All ranks call this.

        Model ranks vary fastest, then sequence ranks, then data ranks.
        """
        world = default_group()
        *shape, ring_size, ring_is_fixed = config._native.mesh_shape(communicator(world))
        if world is None:
            return cls()
        grid = torch.arange(world.size(), device="cpu").view(shape)
        timeout = datetime.timedelta(seconds=config._native.timeout_seconds())

        # An axis of size 1 still gets a group, as `None` means all ranks to torch.distributed.
        alone = _group_of_this_rank(world, timeout) if 1 in shape else None

        # A group costs NCCL buffers, so axes with the same ranks and options share one.
        @functools.cache
        def split(groups: tuple[tuple[int, ...], ...], options: Any) -> ProcessGroup:
            if alone is not None and len(groups[0]) == 1:
                return alone
            own: ProcessGroup = dist.new_subgroups_by_enumeration(
                [list(group) for group in groups], timeout=timeout, pg_options=options
            )[0]
            return own

        def along(*axes: int) -> ProcessGroup:
            rows = grid.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
            return split(tuple(map(tuple, rows.flatten(0, -2).tolist())), None)

        def runs_of_sequence(size: int) -> ProcessGroup:
            rows = grid.movedim(1, -1).reshape(-1, size)
            return split(tuple(map(tuple, rows.tolist())), _options_beside_kernels(world, timeout))

        mesh = cls(
            runs_of_sequence(shape[1]),
            model_group=along(2),
            data_group=along(0),
            replica_group=along(0, 1),
        )
        mesh._set_ring(ring_size, is_fixed=bool(ring_is_fixed))
        if 1 < ring_size < mesh.sequence_size:
            mesh._offer_ulysses_group(runs_of_sequence(mesh.sequence_size // ring_size))
        return mesh

    @classmethod
    def from_device_mesh(
        cls,
        device_mesh: DeviceMesh,
        *,
        sequence: str | Sequence[str],
        data: str | Sequence[str] = (),
        model: str | Sequence[str] = (),
        ring_size: int | None = None,
    ) -> Mesh:
        """Takes the groups of PyTorch's mesh. All ranks call this.

        Args:
            device_mesh: Each of its dimensions with several ranks must be named below. Slice it to
                leave one out, such as a pipeline's.
            sequence, data, model: The name of the dimension, or of several that count as one.
            ring_size: As for `Mesh`.
        """
        if not isinstance(device_mesh, DeviceMesh):
            raise TypeError(f"device_mesh must be a DeviceMesh, got {type(device_mesh).__name__}")
        known = device_mesh.mesh_dim_names or ()
        sequence, data, model = ([x] if isinstance(x, str) else x for x in (sequence, data, model))
        named = [*sequence, *data, *model]
        if not sequence or not set(named) <= set(known) or len(set(named)) < len(named):
            raise ValueError(
                f"sequence, data and model must name different ones of the DeviceMesh's "
                f"mesh_dim_names, {list(known)}, and sequence at least one; got {named}"
            )
        sizes = zip(known, device_mesh.shape, strict=True)
        if unnamed := [name for name, size in sizes if size > 1 and name not in named]:
            raise ValueError(
                f"the DeviceMesh also has {', '.join(unnamed)}; name each in sequence, data or "
                f"model, or pass device_mesh[{', '.join(repr(x) for x in known if x in named)}]"
            )

        def along(*names: str) -> ProcessGroup | None:
            if not names:
                return None
            part = device_mesh[tuple(name for name in known if name in names)]
            return (part if part.ndim == 1 else part._flatten()).get_group()

        mesh = cls(
            along(*sequence),
            model_group=along(*model),
            data_group=along(*data),
            replica_group=along(*data, *sequence),
            ring_size=ring_size,
        )
        if len(sequence) > 1:
            mesh._offer_ulysses_group(device_mesh.get_group(max(sequence, key=known.index)))
        return mesh

    def _offer_ulysses_group(self, group: ProcessGroup) -> None:
        """In a group that spans nodes, NCCL gives the peers within a node few thread blocks."""
        size = group.size()
        if self.sequence_group is None or not 1 < size < self.sequence_size:
            return
        first = self.sequence_rank // size * size
        own = dist.get_process_group_ranks(self.sequence_group)[first : first + size]
        fits = dist.get_process_group_ranks(group) == own
        if all(self._sequence.agree("making the mesh", int(fits))):
            self._sequence.lend_ulysses_group(group.boxed())
            self.ulysses_group = group

    def _set_ring(self, size: int, *, is_fixed: bool) -> None:
        self._native = self._native.with_ring(size, is_fixed)
        self.ring_size = size

    def _replicas(self, given: ProcessGroup | None) -> ProcessGroup | None:
        size = self.data_size * self.sequence_size
        if given is not None:
            if given.size() != size:
                raise ValueError(
                    f"replica_group has {given.size()} ranks, but data x sequence is "
                    f"{self.data_size} x {self.sequence_size}"
                )
            return given
        if self.data_size == 1:
            return self.sequence_group
        if self.sequence_size == 1:
            return self.data_group
        if size == dist.get_world_size():
            return default_group()
        raise ValueError(f"this mesh needs a replica_group of the {size} data x sequence ranks")

    def __deepcopy__(self, _memo: dict[int, Any]) -> Mesh:
        return self

    def __repr__(self) -> str:
        return (
            f"Mesh(data={self.data_size}, sequence={self.sequence_size}, model={self.model_size})"
        )


def _group_of_this_rank(world: ProcessGroup, timeout: datetime.timedelta) -> ProcessGroup | None:
    """Made in one call, where all ranks would otherwise take part in making each rank's.

    `None` where that cannot be done, as on MPI. All ranks must call it, since NCCL may split the
    default group's communicator.
    """
    if dist.get_backend() == dist.Backend.MPI:
        return None
    # PyTorch names such a group by this count, which comes round again once groups are destroyed.
    count = len(dist.distributed_c10d._world.pg_names)
    is_new = count > _group_counts.get(world, 0)
    if not all(communicator(world).agree("making the mesh", int(is_new))):
        return None
    _group_counts[world] = count
    own: ProcessGroup = dist.new_group([dist.get_rank()], timeout, use_local_synchronization=True)
    return own


def _options_beside_kernels(like: ProcessGroup, timeout: datetime.timedelta) -> Any:
    """Has NCCL start ahead of a kernel's blocks, and keep to the multiprocessors left for it.

    `None` for any other backend.
    """
    gpu = torch.device("cuda")
    nccl: Any = getattr(dist, "ProcessGroupNCCL", ())
    if gpu not in like._device_types or not isinstance(like._get_backend(gpu), nccl):
        return None
    options = nccl.Options()
    options._timeout = timeout
    options.is_high_priority_stream = True
    options.config.max_ctas = classes._Communicator.transfer_blocks()
    return options


def _place_in(group: ProcessGroup | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())
