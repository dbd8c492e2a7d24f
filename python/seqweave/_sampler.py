"""Loading one batch for a whole sequence group."""

from typing import Any

import torch.distributed as dist
from torch.utils import data

from seqweave._mesh import Mesh


class DistributedSampler(data.DistributedSampler[int]):
    """PyTorch's `DistributedSampler` over the mesh's data ranks.

    The ranks of a sequence group, and those of a model group, get the same samples. Call
    `set_epoch` before each epoch.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        mesh: Mesh,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if mesh.data_group is None and mesh.sequence_size * mesh.model_size < ranks:
            raise ValueError(
                f"{mesh} has no data_group, so all of the job's {ranks} ranks would load the same "
                "samples; give it one, or use Mesh.from_config"
            )
        super().__init__(dataset, mesh.data_size, mesh.data_rank, shuffle, seed, drop_last)
