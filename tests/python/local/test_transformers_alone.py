import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models import error, make_batch, make_model, transformers
from seqweave.transformers import register, shard_batch


@pytest.mark.parametrize("form", ["plain", "padded", "packed"])
def test_one_rank_needs_no_sharding(device, form):
    batch = make_batch(device, form=form)
    expected = make_model("gemma2", "eager", device)(**batch, use_cache=False).loss
    assert error(make_model("gemma2", register(), device)(**batch).loss, expected) < 1e-5


def test_packed_documents_are_kept_apart_in_a_padded_batch(device):
    batch = make_batch(device, form="packed")
    expected = make_model("llama", "eager", device)(**batch, use_cache=False).logits
    batch["attention_mask"] = (torch.arange(37, device=device) < 30).long().repeat(2, 1)
    model = make_model("llama", register(), device)
    for inputs in (batch, shard_batch(model, batch)):
        assert error(model(**inputs).logits[:, :30], expected[:, :30]) < 1e-5


def test_no_tensor_is_tokens_by_tokens(device):
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    batch = make_batch(device, tokens=512, form="padded")
    for attention, is_quadratic in (("sdpa", True), (register(), False)):
        model = make_model("gemma2", attention, device)
        sizes.clear()
        with Record():
            model(**batch)
        assert (max(sizes) >= 512**2) == is_quadratic


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_cache_is_refused(device, cache):
    model = make_model("llama", register(), device).eval()
    prompt = make_batch(device)["input_ids"]
    with pytest.raises(ValueError, match="cannot use a key-value cache"):
        model.generate(prompt, max_new_tokens=3, cache_implementation=cache, disable_compile=True)


def test_what_cannot_be_honoured_is_refused(device):
    model = make_model("llama", register(), device)
    ids = make_batch(device)["input_ids"]
    with pytest.raises(ValueError, match="takes no ready-made mask"):
        model(ids, attention_mask=torch.zeros(2, 1, 37, 37, device=device))
    with pytest.raises(ValueError, match="argument output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="this one has input_ids, pixel_values"):
        shard_batch(model, {"input_ids": ids, "pixel_values": ids})

    model.config.attention_chunk_size = 8
    hidden = model.model.embed_tokens(ids)
    mask = transformers.masking_utils.create_chunked_causal_mask(model.config, hidden, None, None)
    with pytest.raises(ValueError, match="chunked_overlay"):
        model.model.layers[0].self_attn(hidden, model.model.rotary_emb(hidden, ids), mask)
