"""The Trainer's own FSDP2, which Accelerate offers on GPUs only."""

import copy
import os
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from models import error, make_batch, make_model, transformers
from seqweave.transformers import Trainer, prepare
from sweep import TOLERANCE, flat_gradients


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_trainer_takes_the_step_of_one_rank(device, grid, settings, is_checkpointed):
    if device.type != "cuda":
        pytest.skip("it needs a GPU")
    mesh = grid(sequence=2)
    stock = make_model("llama", "eager", device, tie_word_embeddings=is_checkpointed)
    batch = make_batch(device, samples=2 * mesh.data_size, form="padded")
    data = [{name: x[row].cpu() for name, x in batch.items()} for row in range(2 * mesh.data_size)]
    model = prepare(copy.deepcopy(stock), mesh)
    with mock.patch.dict(os.environ):  # The arguments leave FSDP's settings there.
        arguments = transformers.TrainingArguments(
            **settings, fsdp=True, gradient_checkpointing=is_checkpointed
        )
        loss = Trainer(model=model, args=arguments, train_dataset=data).train().training_loss
    assert isinstance(model.model.layers[0], FSDPModule)

    expected = stock(**batch).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=TOLERANCE)
    pairs = zip(stock.parameters(), model.parameters(), strict=True)
    step = torch.cat([(before - after.full_tensor()).flatten() for before, after in pairs])
    assert error(step, flat_gradients(stock)) < TOLERANCE
