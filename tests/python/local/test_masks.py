"""Spans, selections and TopK as Python calls them, and the helpers that make spans."""

import functools
import random

import pytest
import torch
from torch.profiler import profile
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import seqweave
from reference import assert_matches, differentiate, plain_with, random_heads, visible_pairs
from seqweave import Selection, TopK, attention, masks


def table(rule, tokens):
    return torch.tensor([[rule(i, j) for j in range(tokens)] for i in range(tokens)])


def assert_shows(spans, *rules):
    tokens = spans.size(1)
    right = torch.stack([table(rule, tokens) for rule in rules])
    assert torch.equal(visible_pairs(tokens, tokens, seen_by=spans.cpu())[:, 0], right)


def test_prefix_lm_opens_each_samples_prefix(device):
    lengths = 0, 4, 99
    spans = masks.prefix_lm(torch.tensor(lengths, device=device), 9)
    assert_shows(spans, *(lambda i, j, n=n: j <= i or j < n for n in lengths))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool])
def test_bidirectional_spans_open_each_run_but_those_of_zeros(device, dtype):
    ids = torch.tensor([[1, 1, 0, 0, 1, 1, 1, 2, 2, 0, 1]], device=device).to(dtype)
    runs = [{0, 1}, {4, 5, 6}, {7, 8}] if dtype == torch.int32 else [{0, 1}, {4, 5, 6, 7, 8}]
    assert_shows(
        masks.bidirectional_spans(ids), lambda i, j: j <= i or any({i, j} <= x for x in runs)
    )


@pytest.mark.parametrize("tokens", [1, 2, 3, 16, 17, 63, 64, 100])
def test_a_token_of_a_tree_sees_its_path(device, tokens):
    draw = random.Random(tokens)
    forests = []
    for branching in (0, 0.1, 0.6):
        paths = [[0]]
        for token in range(1, tokens):
            parent = paths[-1]
            kept = draw.randint(0, len(parent)) if draw.random() < branching else len(parent)
            paths.append([*parent[:kept], token])
        forests.append(paths)
    depths = torch.tensor([[len(path) - 1 for path in paths] for paths in forests], device=device)
    assert_shows(masks.tree(depths), *(lambda i, j, x=paths: j in x[i] for paths in forests))


@pytest.mark.parametrize("block", [1, 3, 4, 2**62])
def test_masks_of_blocks(device, block):
    assert_shows(masks.chunks(8, block, device), lambda i, j: i // block == j // block)
    assert_shows(masks.block_causal(8, block, device), lambda i, j: i // block >= j // block)

    def diffusion(i, j):
        query, key = i % 8 // block, j % 8 // block
        if i >= 8:
            return j >= 8 and key <= query
        return key == query if j < 8 else key < query

    assert_shows(masks.block_diffusion(8, block, device), diffusion)


def test_the_helpers_take_no_tokens_and_refuse_nonsense():
    none = torch.zeros(2, 0, dtype=torch.long)
    assert masks.tree(none).shape == masks.bidirectional_spans(none).shape == (2, 0, 1, 2)
    for call, cause in [
        (lambda: masks.chunks(8, 0), "at least 1 token"),
        (lambda: masks.block_causal(-1, 4), "got -1"),
        (lambda: masks.tree(torch.zeros(2, 8)), "position_ids must be integer"),
        (lambda: masks.prefix_lm(none, 8), r"prefix_lengths must be integer \[batch\]"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()


def test_one_full_graph_serves_the_helpers_at_every_length(device):
    def make(ids):
        tokens = ids.size(1)
        by_size = masks.chunks, masks.block_causal, masks.block_diffusion
        made = [masks.prefix_lm(ids[:, 0], tokens), masks.bidirectional_spans(ids), masks.tree(ids)]
        return [x + 1 for x in (*made, *(helper(tokens, 4, ids.device) for helper in by_size))]

    compiled = torch.compile(make, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((21, "default"), (34, "fail_on_recompile")):
        ids = torch.randint(3, (tokens, 3)).to(device).t()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(ids), make(ids))


def test_an_index_that_selects_nothing_reads_no_key(device):
    q, k, v, grad = random_heads(device, tokens=64)
    indices = torch.tensor([[1, -1], [1, 1], [2, 3], [-1, 9]], device=device).expand(2, 1, 4, 2)
    selection = Selection(indices, 16, 16)
    right = differentiate(plain_with(selection=selection), q, k, v, grad)
    k[:, :16] = v[:, :16] = torch.nan
    results = differentiate(functools.partial(attention, selection=selection), q, k, v, grad)
    torch.testing.assert_close(results, right)


def plain_top_k(q, k, rule):
    """For whole blocks and no mask."""
    queries = q.unflatten(1, (-1, rule.query_block)).mean(2)
    keys = k.unflatten(1, (-1, rule.key_block)).mean(2)
    scores = torch.einsum("bihd,bjhd->bhij", queries, keys)
    rows = torch.arange(queries.size(1))
    scores[:, :, rows, rows * rule.query_block // rule.key_block] = torch.inf
    return Selection(scores.topk(rule.k).indices, rule.query_block, rule.key_block)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_full_graph_serves_masks_that_change(device, backend):
    def attend(q, k, v, indices, lengths):
        given = {"selection": Selection(indices, 16, 32), "seen_by": masks.prefix_lm(lengths, 96)}
        return attention(q, k, v, **given) + attention(q, k, v, selection=TopK(2, 1, 16))

    def plain(q, k, v, indices, lengths):
        given = {"selection": Selection(indices, 16, 32), "seen_by": masks.prefix_lm(lengths, 96)}
        chosen = plain_top_k(q.detach(), k.detach(), TopK(2, 1, 16))
        return plain_with(**given)(q, k, v) + plain_with(selection=chosen)(q, k, v)

    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    for stance in ("default", "fail_on_recompile"):
        tensors = random_heads(device, tokens=96)
        drawn = {
            "indices": torch.randint(-1, 4, (2, 4, 6, 2)).to(device),
            "lengths": torch.randint(96, (2,)).to(device),
        }
        with torch.compiler.set_stance(stance):
            results = differentiate(functools.partial(compiled, **drawn), *tensors)
        assert_matches(results, functools.partial(plain, **drawn), tensors)


def test_one_full_graph_serves_top_k_at_every_length(device):
    rule = TopK(3, 16, 16)
    attend = functools.partial(attention, selection=rule)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((80, "default"), (128, "fail_on_recompile")):
        tensors = random_heads(device, tokens=tokens)
        with torch.compiler.set_stance(stance):
            results = differentiate(compiled, *tensors)
        assert_matches(results, plain_with(selection=plain_top_k(*tensors[:2], rule)), tensors)


@pytest.mark.parametrize(("queries", "keys"), [(77, 77), (5, 40), (40, 5), (0, 9), (9, 0)])
def test_top_k_of_all_blocks_is_plain_attention(device, queries, keys):
    q, k, v, _ = random_heads(device, kv_heads=2)
    q, k, v = q[:, :queries], k[:, :keys], v[:, :keys]
    for rule in (TopK(9, 1, 16), TopK(9, 16, 16)):
        torch.testing.assert_close(attention(q, k, v, selection=rule), attention(q, k, v))
        sizes = {"top_k": [rule.k, rule.query_block, rule.key_block]}
        torch.library.opcheck(
            torch.ops.seqweave._top_k, (q, k, v), sizes, test_utils="test_faketensor"
        )


def test_top_k_gives_packed_documents_what_they_get_alone(device):
    q, k, v, _ = random_heads(device, tokens=192)
    attend = functools.partial(attention, causal=True, selection=TopK(2, 1, 16))
    packed = attend(q, k, v, document_ids=(torch.arange(192, device=device) // 96).expand(2, -1))
    torch.testing.assert_close(packed[:, 96:], attend(q[:, 96:], k[:, 96:], v[:, 96:]))


def test_a_config_selects_top_k(device):
    q, k, v, _ = random_heads(device, tokens=96)
    section = {"type": ["top_k", "flash"], "blocks": 2, "key_block": 16}
    config = seqweave.Config.from_dict({"attention": section})
    sparse = plain_with(selection=plain_top_k(q, k, TopK(2, 1, 16)))(q, k, v)
    torch.testing.assert_close(seqweave.make_attention(config, 0)(q, k, v), sparse)
    torch.testing.assert_close(seqweave.make_attention(config, 1)(q, k, v), plain_with()(q, k, v))
    with pytest.raises(RuntimeError, match=r"needs attention\.blocks"):
        seqweave.make_attention(seqweave.Config.from_dict({"attention": {"type": "top_k"}}))


def test_checkpointing_that_keeps_products_is_offered_no_scores_of_top_k(device):
    offered = set()

    def policy(_context, operator, *_args, **_kwargs):
        offered.add(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    layer = functools.partial(seqweave.DistributedAttention(attention), selection=TopK(2, 1, 16))
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    checkpoint(layer, *random_heads(device)[:3], use_reentrant=False, context_fn=contexts)
    assert torch.ops.seqweave.attention_forward.default in offered
    assert torch.ops.aten.bmm.default not in offered


def products(tokens, **options):
    """The multiplications in the matrix products of a forward on the CPU."""
    q = torch.zeros(1, tokens, 1, 8)
    with profile(with_flops=True, acc_events=True) as recorded:
        attention(q, q, q, **options)
    return sum(event.flops for event in recorded.events() if event.name.endswith("mm"))


@pytest.mark.parametrize(
    "mask",
    [
        lambda n: {"causal": True, "document_ids": torch.arange(n)[None] // 50},
        lambda n: {"seen_by": masks.chunks(n, 64)},
        lambda n: {"key_mask": torch.arange(n)[None] >= n - 64},
        lambda n: {"selection": Selection(torch.randint(n // 16, (1, 1, n, 2)), 1, 16)},
    ],
    ids=["documents", "spans", "padding", "selection"],
)
def test_the_work_on_a_cpu_follows_the_visible_pairs(mask):
    # All pairs would be 16 times as many.
    assert 0 < products(8192, **mask(8192)) <= 5 * products(2048, **mask(2048))


def test_eight_bits_are_a_permission_for_inference(device):
    q, k, v, _ = random_heads(device, torch.bfloat16)
    exact = {"deterministic": True}
    eight, sixteen = attention(q, k, v, precision="8bit", **exact), attention(q, k, v, **exact)
    explanation = seqweave.explain(q, k, v, precision="8bit")
    if "on the hopper kernel" in explanation:
        assert "with 8-bit products" in explanation
        assert 0.01 < (eight - sixteen).float().norm() / sixteen.float().norm() < 0.04
    else:
        assert "no 8-bit products" in explanation
        assert torch.equal(eight, sixteen)
    with pytest.raises(RuntimeError, match="precision must be '8bit' or None"):
        attention(q, k, v, precision="fp8")
    dense = seqweave.make_attention(seqweave.Config.from_dict({"attention": {"type": "dense"}}))
    q.requires_grad_()
    for attend in (attention, dense, seqweave.DistributedAttention(attention)):
        with pytest.raises(RuntimeError, match="for inference"):
            attend(q, k, v, precision="8bit")
        with torch.no_grad():
            assert attend(q, k, v, precision="8bit").shape == q.shape
