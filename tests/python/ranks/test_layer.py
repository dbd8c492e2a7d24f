import functools
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import seqweave
from reference import (
    DTYPES,
    OPTION_NAMES,
    assert_matches,
    differentiate,
    option_cases,
    plain_attention,
    plain_with,
    random_heads,
    with_lse_column,
)
from seqweave import DistributedAttention, _groups, attention
from seqweave.compat import deepspeed


def shard_of(mesh, dim=1):
    return lambda whole: whole.tensor_split(mesh.sequence_size, dim)[mesh.sequence_rank]


def check(distributed, plain, tensors, part):
    assert_matches(differentiate(distributed, *map(part, tensors)), plain, tensors, part)


def flash_signature(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    assert dropout_p == 0.0
    assert all(x.is_contiguous() for x in (q, k, v))
    return plain_attention(q, k, v, scale=softmax_scale, causal=causal)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", OPTION_NAMES)
def test_each_option_gives_the_answer_of_one_rank(device, mesh, case, dtype):
    options = option_cases(device, heads=9)[case]
    layer = functools.partial(DistributedAttention(attention, None), **options)
    tensors = random_heads(device, dtype, heads=9, kv_heads=3)
    check(layer, plain_with(**options), tensors, shard_of(mesh))


def test_shards_may_change_their_lengths_and_be_empty(device, mesh):
    layer = DistributedAttention(functools.partial(attention, causal=True), dist.group.WORLD)
    for first in (4, 5, 0):
        cuts = [first + 4 * rank for rank in range(mesh.sequence_size - 1)]
        tensors = random_heads(device, tokens=first + 4 * len(cuts), heads=7)

        def part(whole, cuts=cuts):
            return whole.tensor_split(cuts, 1)[mesh.sequence_rank]

        check(layer, plain_with(causal=True), tensors, part)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_callable_gets_its_arguments(device, mesh, dtype):
    layer = DistributedAttention(flash_signature, None)
    check(
        lambda q, k, v: layer(q, k, v, 0.0, 0.25, causal=True),
        plain_with(scale=0.25, causal=True),
        random_heads(device, dtype, heads=9, kv_heads=3),
        shard_of(mesh),
    )


@pytest.mark.parametrize("keys", [3, 76, 130])
@pytest.mark.parametrize("local", [attention, flash_signature])
@pytest.mark.parametrize("kind", [DistributedAttention, deepspeed.DistributedAttention])
def test_keys_and_values_may_have_their_own_shape(device, mesh, kind, local, keys):
    # With 76 keys, only the first rank has more queries than keys.
    layer = functools.partial(kind(local, None, 2, 1), causal=True)
    tensors = random_heads(device, heads=9, kv_heads=3, keys=keys, value_dim=20)
    check(layer, plain_with(causal=True), tensors, shard_of(mesh))


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 2, 1, 3)], ids=str)
def test_the_log_sum_exp_has_one_order_of_dimensions(device, mesh, order):
    layer = DistributedAttention(attention, None, order.index(2), order.index(1))

    def attend(*qkv, **options):
        out, lse = layer(*(x.permute(order) for x in qkv), **options)
        return out.permute(order), lse

    tensors = random_heads(device, heads=6, keys=40, lse=True)
    check(with_lse_column(attend), with_lse_column(plain_attention), tensors, shard_of(mesh))


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_the_indices_say_where_heads_and_tokens_are(device, mesh, order):
    back = [order.index(dim) for dim in range(4)]

    def plain(*qkv):
        return plain_attention(*(x.permute(back) for x in qkv), causal=True).permute(order)

    tensors = [x.permute(order).contiguous() for x in random_heads(device, batch=3, heads=6)]
    for local in (plain, functools.partial(attention, causal=True)):
        layer = DistributedAttention(local, None, scatter_idx=back[2], gather_idx=back[1])
        check(layer, plain, tensors, shard_of(mesh, back[1]))


def test_a_sharding_brings_padding_and_documents(device, mesh):
    cases = option_cases(device)
    masks = {
        "key_mask": cases["padding"]["key_mask"],
        "document_ids": cases["documents"]["document_ids"],
    }
    sharding = seqweave.shard_batch(mesh, masks["document_ids"], **masks).sharding
    tensors = random_heads(device)
    layer = functools.partial(DistributedAttention(attention, mesh=mesh), sharding=sharding)
    check(layer, plain_with(**masks), tensors, sharding.shard)
    with pytest.raises(RuntimeError, match="only seqweave.attention applies"):
        DistributedAttention(flash_signature)(*map(sharding.shard, tensors[:3]), sharding=sharding)


def test_dropout_is_that_of_one_rank_and_off_in_eval_mode(device, grid):
    mesh = grid(sequence=2)
    tensors = random_heads(device, batch=4, heads=5)[:3]

    def part(whole):
        return shard_of(mesh)(whole.tensor_split(mesh.data_size)[mesh.data_rank])

    torch.manual_seed(1)
    expected = attention(*tensors, dropout=0.4)
    layer = DistributedAttention(attention, mesh=mesh)
    torch.manual_seed(1 + dist.get_rank())
    torch.testing.assert_close(layer(*map(part, tensors), dropout=0.4), part(expected))
    out = layer.eval()(*map(part, tensors), dropout=0.4)
    torch.testing.assert_close(out, part(plain_attention(*tensors)))


def test_a_config_gives_the_groups_and_the_layer(device, grid):
    mesh = grid(sequence=2, model=2)
    assert (mesh.sequence_rank, mesh.model_rank) == divmod(dist.get_rank(), 2)
    section = {
        "num_local_blocks": 8,
        "different_layout_per_head": True,
        "num_different_global_patterns": 8,
    }
    local = seqweave.make_attention(seqweave.Config.from_dict({"sparse_attention": section}))
    layer = DistributedAttention(local, mesh.sequence_group, num_heads=12, mesh=mesh)
    heads, kv_heads = layer.local_heads()
    assert heads == kv_heads == range(6 * mesh.model_rank, 6 * mesh.model_rank + 6)
    plain = plain_with(layout=seqweave.BlockLayout.from_config(section, 12, 259))
    tensors = random_heads(device, tokens=259, heads=12)
    check(layer, plain, tensors, lambda whole: shard_of(mesh)(whole[:, :, heads]))


def test_an_axis_of_size_one_costs_one_group_however_many_ranks_there_are(device):
    config = seqweave.Config.from_dict({"sequence_parallel_size": 1})
    c10d = dist.distributed_c10d
    with mock.patch.object(c10d, "_new_group_with_tag", wraps=c10d._new_group_with_tag) as making:
        mesh = seqweave.Mesh.from_config(config)
    assert making.call_count == 2
    assert (mesh.sequence_size, mesh.model_size, mesh.data_size) == (1, 1, dist.get_world_size())
    for group in (mesh.sequence_group, mesh.model_group):
        assert dist.get_process_group_ranks(group) == [dist.get_rank()]
    tensors = random_heads(device)
    check(DistributedAttention(attention, mesh=mesh), plain_attention, tensors, lambda x: x)


def test_a_mesh_can_be_made_after_the_groups_of_an_earlier_one_were_destroyed():
    config = seqweave.Config.from_dict({"sequence_parallel_size": 1})
    first, _second = (seqweave.Mesh.from_config(config) for _ in range(2))
    for group in (first.sequence_group, first.data_group):
        dist.destroy_process_group(group)
    third = seqweave.Mesh.from_config(config)
    assert dist.get_process_group_ranks(third.sequence_group) == [dist.get_rank()]


def test_on_nccl_only_the_sequence_group_has_priority_and_a_cap(grid, device):
    if device.type != "cuda":
        pytest.skip("needs NCCL")
    mesh = grid(sequence=dist.get_world_size())
    sequence, replicas = (
        group._get_backend(device).options for group in (mesh.sequence_group, mesh.replica_group)
    )
    assert (sequence.is_high_priority_stream, sequence.config.max_ctas) == (True, 16)
    assert not replicas.is_high_priority_stream
    assert replicas.config.max_ctas != 16


def test_ranks_with_different_configs_make_no_mesh():
    config = seqweave.Config.from_dict({"sequence_parallel_size": 1 if dist.get_rank() else 2})
    with pytest.raises(RuntimeError, match="disagree on the data, sequence and model sizes"):
        seqweave.Mesh.from_config(config)


def test_a_group_that_carries_no_cpu_tensors_gets_a_gloo_twin(grid, monkeypatch):
    mesh = grid(sequence=2)
    if not _groups._carries_cpu_tensors(mesh.sequence_group):
        pytest.skip("on NCCL every test uses the twin")
    monkeypatch.setattr(_groups, "_carries_cpu_tensors", lambda _: False)
    monkeypatch.setattr(_groups, "_connections", weakref.WeakKeyDictionary())
    torch.manual_seed(mesh.data_rank)
    layer = DistributedAttention(attention, mesh.sequence_group)
    check(layer, plain_attention, random_heads("cpu"), shard_of(mesh))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("local", [attention, plain_attention, "dense"])
def test_checkpointing_recomputes_the_layer(device, mesh, local, reentrant):
    if local == "dense":
        local = seqweave.make_attention(seqweave.Config.from_dict({"attention": {"type": local}}))
    layer = functools.partial(checkpoint, DistributedAttention(local), use_reentrant=reentrant)
    check(layer, plain_attention, random_heads(device, heads=5), shard_of(mesh))


@pytest.mark.parametrize("local", [attention, plain_attention])
def test_a_model_that_holds_the_layer_compiles(device, mesh, local):
    def around(inner):
        return lambda q, k, v: inner(q.sin(), k, 2 * v, causal=True).tanh()

    compiled = torch.compile(around(DistributedAttention(local)), backend="aot_eager")
    check(compiled, around(plain_attention), random_heads(device), shard_of(mesh))


def test_autocast_and_inference_mode(device, mesh):
    def sdpa(q, k, v):
        return scaled_dot_product_attention(q, k, v)

    q, k, v, _ = (x.transpose(1, 2) for x in random_heads(device, torch.float32))
    part = shard_of(mesh, 2)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        out = DistributedAttention(sdpa, None, 1, 2)(part(q), part(k), part(v).bfloat16())
        torch.testing.assert_close(out, part(sdpa(q, k, v)), rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: ((q[0],), {}), "four dimensions"),
        (lambda q: ((None,), {}), "q must be a tensor"),
        (lambda q: ((q.float(),), {}), "one type"),
        (lambda q: ((q[:, :, :3],), {}), "KV heads must divide"),
        (lambda q: ((q,), {"causal": True}), "disagree on causal"),
        (lambda q: ((q,), {"casual": True}), "no option 'casual'"),
        (lambda q: ((q,), {"window": "wide"}), "window"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(device, mesh, change, message):
    tensors = random_heads(device)
    q, k, v, _ = map(shard_of(mesh), tensors)
    (q,), options = change(q) if mesh.sequence_rank == 1 else ((q,), {})
    layer = DistributedAttention(attention)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        layer(q, k, v, **options)
    check(layer, plain_attention, tensors, shard_of(mesh))


def test_an_exception_in_one_ranks_callable_raises_on_all(device, mesh):
    def failing(q, k, v):
        if mesh.sequence_rank == 1:
            raise KeyError("no such kernel")
        return q

    with pytest.raises(KeyError if mesh.sequence_rank == 1 else RuntimeError, match="no such k"):
        DistributedAttention(failing)(*random_heads(device)[:3])


def test_shards_gather_with_their_gradients(device, mesh):
    whole = torch.randn(2, 11, 3).to(device)
    own = shard_of(mesh)(whole)
    joined, grad = differentiate(lambda x: seqweave.gather_sequence(mesh, x), own, whole)
    assert torch.equal(joined, whole)
    torch.testing.assert_close(grad, own * mesh.sequence_size)
    assert torch.equal(seqweave.gather_sequence(mesh, own > 0), whole > 0)


def test_a_batch_that_differs_within_the_group_is_refused(device, mesh):
    tokens = torch.arange(20, device=device).view(2, 10)
    tokens[1, 7] += mesh.sequence_rank == 1
    with pytest.raises(RuntimeError, match="a sequence group must load one batch"):
        seqweave.shard_batch(mesh, tokens)


def test_the_sampler_follows_the_data_rank(grid):
    mesh = grid(sequence=2)
    samples = list(seqweave.DistributedSampler(range(8), mesh, shuffle=False))
    assert samples == list(range(dist.get_rank() // 2, 8, mesh.data_size))
    if mesh.data_size > 1:
        with pytest.raises(ValueError, match="has no data_group"):
            seqweave.DistributedSampler(range(8), seqweave.Mesh(mesh.sequence_group))


class TestDeepSpeedSignatures:
    def test_the_older_form_passes_everything_on(self, device, mesh):
        layer = deepspeed.DistributedAttention(flash_signature, None, 2, 1)
        check(
            lambda q, k, v: layer(q, k, v, 0.0, 0.25, causal=True),
            plain_with(scale=0.25, causal=True),
            random_heads(device),
            shard_of(mesh),
        )

    def test_batch_dim_idx_decides_the_layout(self, device, mesh):
        layer = deepspeed.DistributedAttention(flash_signature, dist.group.WORLD)
        check(
            lambda q, k, v: layer(q, k, v, 0, None, 0.0, 0.25, causal=True),
            plain_with(scale=0.25, causal=True),
            random_heads(device, heads=7),
            shard_of(mesh),
        )

    def test_megatrons_sequence_first_attention_with_merged_heads(self, device, mesh):
        def core(*qkv):
            return plain_attention(*(x.transpose(0, 1) for x in qkv)).transpose(0, 1).flatten(2)

        tensors = random_heads(device, batch=12, tokens=3, heads=6)
        tensors[3] = tensors[3].flatten(2)
        layer = deepspeed.DistributedAttention(core, dist.group.WORLD)
        check(layer, core, tensors, shard_of(mesh, 0))
        check(functools.partial(layer, batch_dim_idx=1), core, tensors, shard_of(mesh, 0))

    @pytest.mark.parametrize("batch_dim", [0, 1])
    def test_rotary_tables_cover_the_whole_sequence(self, device, mesh, batch_dim):
        angles = torch.randn(77, 1, 1, 8, dtype=torch.float64).to(device)
        tables = angles.cos().repeat(1, 1, 1, 2), angles.sin().repeat(1, 1, 1, 2)
        options = option_cases(device)["alibi"]

        def turned(x):
            pairs = torch.complex(x[..., :8], x[..., 8:16]) * torch.exp(1j * angles[:, 0])
            return torch.cat((pairs.real, pairs.imag, x[..., 16:]), -1)

        def distributed(*qkv):
            layer = deepspeed.DistributedAttention(attention, None)
            swapped = (x.transpose(0, batch_dim) for x in qkv)
            return layer(*swapped, batch_dim, tables, **options).transpose(0, batch_dim)

        check(
            distributed,
            lambda q, k, v: plain_attention(turned(q), turned(k), v, **options),
            random_heads(device),
            shard_of(mesh),
        )

    def test_rotary_tables_as_a_keyword_are_applied_or_refused(self, device):
        layer = deepspeed.DistributedAttention(flash_signature, None, 2, 1)
        qkv = random_heads(device, tokens=8)[:3]
        tables = torch.randn(2, 8 * dist.get_world_size(), 1, 1, 16).to(device).unbind()
        expected = layer(*qkv, 0, tables)
        torch.testing.assert_close(layer(*qkv, 0, rotary_pos_emb=tables), expected)
        torch.testing.assert_close(layer(*qkv, rotary_pos_emb=tables), expected)
        with pytest.raises(TypeError, match="fourth argument must be batch_dim_idx"):
            layer(*qkv, None, rotary_pos_emb=tables)

    def test_rotary_tables_are_refused_for_two_lengths(self, device):
        q, k, v, _ = random_heads(device, tokens=8, keys=1)
        tables = torch.randn(2, 8 * dist.get_world_size(), 1, 1, 16).to(device).unbind()
        with pytest.raises(ValueError, match="needs as many keys as queries"):
            deepspeed.DistributedAttention(flash_signature, None)(q, k, v, 0, tables)

    def test_heads_of_a_sequence_rank_are_not_taken_for_those_of_a_model_rank(self, device):
        mpu = types.SimpleNamespace(
            get_model_parallel_rank=lambda: 0, get_model_parallel_world_size=dist.get_world_size
        )
        heads = 3 * dist.get_world_size()
        sparse = deepspeed.SparseSelfAttention(deepspeed.FixedSparsityConfig(heads), mpu=mpu)
        q = torch.randn(1, heads, 16, 16, device=device)
        with pytest.raises(ValueError, match="cannot be sliced by model rank"):
            deepspeed.DistributedAttention(sparse, None, 1, 2)(q, q, q)
        sparse(q[:, :3], q[:, :3], q[:, :3])

    def test_a_module_keeps_its_state_dict_keys(self):
        layer = deepspeed.DistributedAttention(deepspeed.SparseSelfAttention(), None)
        assert list(layer.state_dict()) == ["local_attn.master_layout"]
