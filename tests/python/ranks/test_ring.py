"""Rings, head chunks and packed documents, against one rank."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import seqweave
from reference import (
    DTYPES,
    OPTION_NAMES,
    assert_matches,
    differentiate,
    option_cases,
    plain_with,
    random_case,
    random_heads,
    with_lse_column,
)
from saving import FORWARD, keeping
from seqweave import DistributedAttention, attention


def sharding_for(mesh, like, **options):
    tokens = like.new_zeros(like.shape[:2], dtype=torch.long)
    return seqweave.shard_batch(mesh, tokens, **options).sharding


def check(layer, plain, tensors, part):
    assert_matches(differentiate(layer, *map(part, tensors)), plain, tensors, part)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", OPTION_NAMES)
def test_each_option_gives_the_answer_of_one_rank(device, ring, case, dtype):
    options = option_cases(device, heads=9)[case]
    tensors = random_heads(device, dtype, heads=9, kv_heads=3)
    sharding = sharding_for(ring, tensors[0])
    layer = DistributedAttention(attention, mesh=ring, head_chunks=2)
    call = functools.partial(layer, sharding=sharding, **options)
    check(call, plain_with(**options), tensors, sharding.shard)


@pytest.mark.parametrize("source", ["config", "device mesh"])
def test_ulysses_groups_beside_a_ring_have_a_process_group_of_their_own(device, source):
    if dist.get_world_size() != 4:
        pytest.skip("it needs 4 ranks")
    if source == "config":
        config = seqweave.Config.from_dict({"sequence_parallel_size": 4, "ring_size": 2})
        mesh = seqweave.Mesh.from_config(config)
    else:
        ranks = init_device_mesh(device.type, (2, 2), mesh_dim_names=("nodes", "gpus"))
        mesh = seqweave.Mesh.from_device_mesh(ranks, sequence=("nodes", "gpus"), ring_size=2)
    ulysses = mesh.ulysses_group
    first = dist.get_rank() // 2 * 2
    assert dist.get_process_group_ranks(ulysses) == [first, first + 1]

    tensors = random_heads(device, heads=8, kv_heads=4)
    sharding = sharding_for(mesh, tensors[0])
    layer = DistributedAttention(attention, mesh=mesh, head_chunks=2)
    call = functools.partial(layer, sharding=sharding, causal=True)
    call(*(sharding.shard(x) for x in tensors[:3]))  # Connecting is an operation too.
    operations = ulysses._get_sequence_number_for_group()
    check(call, plain_with(causal=True), tensors, sharding.shard)
    if device.type == "cpu":  # NCCL counts only collectives.
        assert ulysses._get_sequence_number_for_group() > operations


def test_a_ring_size_of_auto_lets_the_layer_choose(device):
    mesh = seqweave.Mesh(ring_size="auto")
    layer = DistributedAttention(attention, mesh=mesh)
    check(layer, plain_with(), random_heads(device, heads=1), contiguous_shard)


def contiguous_shard(whole):
    return whole.tensor_split(dist.get_world_size(), 1)[dist.get_rank()]


@pytest.mark.filterwarnings("ignore:.*got no sharding")
@pytest.mark.parametrize("seed", range(100, 110))
def test_any_shape_gives_the_output_and_the_log_sum_exp_of_one_rank(device, ring, seed):
    tensors, options = random_case(seed, device, heads=9)
    layer = functools.partial(DistributedAttention(attention, mesh=ring, head_chunks=2), **options)
    check(with_lse_column(layer), with_lse_column(plain_with(**options)), tensors, contiguous_shard)


def test_selective_checkpointing_keeps_the_log_sum_exp(device, ring):
    tensors = random_heads(device, heads=8, value_dim=8, lse=True)
    sharding = sharding_for(ring, tensors[0])
    layer = DistributedAttention(attention, mesh=ring, head_chunks=2)
    call = with_lse_column(functools.partial(layer, sharding=sharding, causal=True))
    check(
        keeping([FORWARD], call), with_lse_column(plain_with(causal=True)), tensors, sharding.shard
    )


def test_one_head_is_enough_for_any_group_and_contiguous_shards(device):
    layer = functools.partial(DistributedAttention(attention, None), causal=True)
    tensors = random_heads(device, heads=1, kv_heads=1)
    check(layer, plain_with(causal=True), tensors, contiguous_shard)


@pytest.mark.parametrize("reentrant", [False, True])
def test_documents_from_lengths_or_positions_under_recomputation(device, ring, reentrant):
    lengths = torch.tensor([9, 8, 8, 12, 8, 12])
    expected = torch.arange(6).repeat_interleave(lengths)[None].to(device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    ends = [0, *lengths.cumsum(0).tolist()]
    assert torch.equal(seqweave.documents_from_lengths(ends, 1, 57), expected.cpu())
    documents = seqweave.documents_from_positions(positions)
    assert torch.equal(documents, expected)

    tensors = random_heads(device, batch=1, tokens=57, heads=8, kv_heads=4)
    sharding = sharding_for(ring, tensors[0], document_ids=documents)
    layer = DistributedAttention(attention, mesh=ring, head_chunks=2)
    call = functools.partial(layer, sharding=sharding, causal=True)
    leaves = [sharding.shard(x).clone().requires_grad_() for x in tensors[:3]]
    out = checkpoint(call, *leaves, use_reentrant=reentrant)
    out.backward(sharding.shard(tensors[3]))
    plain = plain_with(causal=True, document_ids=expected)
    assert_matches([out.detach(), *(x.grad for x in leaves)], plain, tensors, sharding.shard)


def test_a_config_gives_the_ring_and_what_cannot_run_in_one_says_so(device):
    ranks = dist.get_world_size()
    model = {"num_attention_heads": 1}
    config = seqweave.Config.from_dict({"sequence_parallel_size": "auto", "model": model})
    assert seqweave.Mesh.from_config(config).ring_size == ranks
    with pytest.raises(RuntimeError, match="ring_size 5 does not divide"):
        seqweave.Mesh(ring_size=5)
    layer = DistributedAttention(lambda q, _k, _v: q, mesh=seqweave.Mesh(ring_size=ranks))
    with pytest.raises(RuntimeError, match="cannot run in a ring"):
        layer(*random_heads(device)[:3])


def test_a_callable_that_raises_in_backward_raises_on_every_rank(device):
    def refuse(_grad):
        raise ValueError("out of luck")

    def local(q, k, v):
        out = q + k + v
        if dist.get_rank() == 1:
            out.register_hook(refuse)
        return out

    qkv = [x.requires_grad_() for x in random_heads(device, heads=4, kv_heads=4)[:3]]
    out = DistributedAttention(local, None)(*qkv)
    message = "out of luck" if dist.get_rank() == 1 else "backward failed on rank 1"
    with pytest.raises((ValueError, RuntimeError), match=message):
        out.sum().backward()


def test_static_shapes_let_a_cuda_graph_capture_both_passes(device, ring):
    if device.type != "cuda":
        pytest.skip("it needs a GPU")
    tensors = random_heads(device, torch.bfloat16, heads=8, kv_heads=4)
    sharding = sharding_for(ring, tensors[0], static_shapes=True)
    layer = DistributedAttention(attention, mesh=ring, head_chunks=2)
    call = functools.partial(layer, sharding=sharding, causal=True)
    inputs = [torch.zeros_like(sharding.shard(x)) for x in tensors]
    differentiate(call, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(call, *inputs)
    for captured, whole in zip(inputs, tensors, strict=True):
        captured.copy_(sharding.shard(whole))
    graph.replay()
    assert_matches(results, plain_with(causal=True), tensors, sharding.shard)


@pytest.mark.parametrize("kept", [[FORWARD], []], ids=["kept", "recomputed"])
def test_choices_by_token_give_the_answer_of_one_rank_under_checkpointing(device, ring, kept):
    tensors = random_heads(device, heads=8, kv_heads=2)
    sharding = sharding_for(ring, tensors[0])
    layer = DistributedAttention(attention, mesh=ring, head_chunks=2)
    indices = torch.randint(-1, 6, (2, 2, 77, 2)).to(device)
    own = seqweave.Selection(sharding.shard(indices, 2), 1, 16, sharded=True)
    top_k = seqweave.TopK(2, 1, 16)
    for given, alone in [
        (own, plain_with(causal=True, selection=seqweave.Selection(indices, 1, 16))),
        (top_k, functools.partial(attention, causal=True, selection=top_k)),
    ]:
        call = functools.partial(layer, sharding=sharding, causal=True, selection=given)
        check(keeping(kept, call), alone, tensors, sharding.shard)
