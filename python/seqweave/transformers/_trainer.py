"""Transformers' Trainer over a mesh."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from seqweave._loss import count_valid_tokens, token_weighted_loss
from seqweave.transformers._attention import mesh_of
from seqweave.transformers._batch import shard_batch


class Trainer(transformers.Trainer):
    """Transformers' `Trainer`, with its arguments, for a model that uses `register`'s attention.

    The ranks of a sequence group load the same batch and split it, so
    `per_device_train_batch_size` counts the samples of a sequence group. The loss is the
    cross-entropy over the valid tokens of a whole step. Evaluation gives the loss alone.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mesh = mesh_of(self.model)
        self._check_arguments()
        # So that the loss is not divided by the accumulation steps once more.
        self.model_accepts_loss_kwargs = True
        # Every loader passes through here, and would be dealt out over all ranks.
        self.accelerator.prepare_data_loader = self._prepare_data_loader

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        """The samples of a step, over all ranks."""
        return super().get_total_train_batch_size(args) // self._mesh.sequence_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        """This rank's shards of a step's batches, and the step's valid tokens on all ranks."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        shards = [self._shard(batch) for batch in batches]
        if not shards:
            return [], None
        labels = torch.cat([shard["shift_labels"].flatten() for shard in shards])
        return shards, count_valid_tokens(self._mesh, labels)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """The token-weighted loss of a shard."""
        outputs = model(**inputs)
        if outputs.get("aux_loss") is not None:
            raise ValueError(
                "the router's auxiliary loss would cover one shard only; turn output_router_logits "
                "off, or override compute_loss"
            )
        loss = token_weighted_loss(
            self._mesh, outputs["logits"], inputs["shift_labels"], num_items_in_batch
        )
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, None, None]:
        """The loss of a batch over all ranks."""
        if not prediction_loss_only:
            raise ValueError(
                "this Trainer evaluates the loss only, because no rank has all logits; for "
                "predictions, call the model and seqweave.gather_sequence with the batch's sharding"
            )
        self.gather_function = self._loss_for_each_sample
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._shard(inputs)), None, None

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> None:
        """They are counted after sharding."""

    def _shard(self, batch: dict[str, Any]) -> dict[str, Any]:
        assert self.model is not None
        shard = shard_batch(self.model, self._prepare_inputs(batch))
        if "shift_labels" not in shard:
            raise ValueError("the batch has no labels")
        return shard

    def _loss_for_each_sample(self, own: Tensor) -> Tensor:
        """Gathering from all ranks would count each sample once for every sequence rank."""
        losses = own.repeat(self._mesh.data_size)
        state = self.accelerator.gradient_state
        is_padded = state.end_of_dataloader and state.remainder > 0
        return losses[: state.remainder] if is_padded else losses

    def _prepare_data_loader(self, loader: DataLoader[Any], **_: Any) -> DataLoader[Any]:
        accelerator, mesh = self.accelerator, self._mesh
        if loader.worker_init_fn is not None:
            loader.worker_init_fn = functools.partial(
                seed_worker, num_workers=loader.num_workers, rank=mesh.data_rank
            )
        prepared: DataLoader[Any] = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=mesh.data_size,
            process_index=mesh.data_rank,
            split_batches=accelerator.split_batches,
            put_on_device=True,
            rng_types=list(accelerator.rng_types),
            dispatch_batches=False,
            use_seedable_sampler=True,
            data_seed=accelerator.dataloader_config.data_seed,
            non_blocking=accelerator.non_blocking,
        )
        accelerator._dataloaders.append(prepared)
        return prepared

    def _check_arguments(self) -> None:
        args, mesh, accelerator = self.args, self._mesh, self.accelerator
        if mesh.data_size * mesh.sequence_size != args.world_size or args.n_gpu > 1:
            raise ValueError(
                f"the Trainer runs {args.world_size} processes with {args.n_gpu} GPUs each, but "
                f"needs one for each data x sequence rank of {mesh}; start it with torchrun, and "
                "make the mesh with Mesh.from_config"
            )
        refused = {
            "compute_loss_func": self.compute_loss_func is not None,
            "compute_metrics": self.compute_metrics is not None,
            "label_smoothing_factor": args.label_smoothing_factor != 0,
            "dispatch_batches": accelerator.dispatch_batches,
            "even_batches=False": not accelerator.even_batches,
            "use_seedable_sampler=False": not accelerator.use_seedable_sampler,
            "batch_rebalance": getattr(args, "train_sampling_strategy", "") == "batch_rebalance",
            "parallelism_config": self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1,
        }
        for name, is_set in refused.items():
            if is_set:
                raise ValueError(f"seqweave.transformers.Trainer cannot honour {name}")
