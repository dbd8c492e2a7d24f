import pytest
from launch import column, records, seqweave

LLAMA = {
    "model.hidden_size": 4096,
    "model.num_attention_heads": 32,
    "model.num_key_value_heads": 8,
    "train.dtype": "bfloat16",
    "train.seq_len": 131072,
    "sequence_parallel_size": "auto",
    "ring_size": "auto",
}


def plan(ranks, settings, status=0):
    flags = ("--json", "--ranks", ranks)
    result = seqweave("plan", "ring.json", settings, flags=flags, status=status)
    return records(result)[0] if status == 0 else result.stderr


def test_a_ring_trains_packed_documents_like_one_rank():
    settings = {
        "train.dtype": "float32",
        "train.seq_len": 203,
        "train.steps": 6,
        "train.document_separator": ord("\n"),
        "train.recompute": True,
        "attention.dropout": 0.1,
    }

    def train(sequence, ring, model=1):
        sizes = {
            "sequence_parallel_size": sequence,
            "ring_size": ring,
            "model_parallel_size": model,
        }
        return seqweave("train", "ring.json", settings | sizes, ranks=sequence * model)

    alone = records(train(1, 1))
    for mesh, said in [
        ((3, "auto"), "1 x ring 3, chosen"),
        ((4, 2), "2 x ring 2"),
        ((2, 2, 2), "1 x ring 2"),
    ]:
        result = train(*mesh)
        assert f"Ulysses {said}" in result.stderr
        for key in ("loss", "grad_norm"):
            assert column(records(result), key) == pytest.approx(column(alone, key), rel=1e-4)


def test_top_k_trains_and_checks_alike_on_every_mesh():
    settings = {
        "attention": {"type": "top_k", "blocks": 3, "key_block": 16, "causal": True},
        "model.num_attention_heads": 4,
        "model.num_key_value_heads": 2,
        "train.dtype": "float32",
        "train.seq_len": 203,
        "train.steps": 6,
    }

    def losses(sequence, ring, more=None):
        sizes = {"sequence_parallel_size": sequence, "ring_size": ring}
        result = seqweave("train", "ring.json", settings | sizes | (more or {}), ranks=sequence)
        return column(records(result), "loss")

    alone = losses(1, 1)
    assert losses(4, 1) == pytest.approx(alone, rel=1e-4)
    assert losses(4, 2) == pytest.approx(alone, rel=1e-4)
    assert losses(1, 1, {"attention.blocks": 13}) != pytest.approx(alone, rel=1e-4)
    assert records(seqweave("check", "ring.json", settings, ranks=4))[0]["ok"]
    bench = records(seqweave("bench", "ring.json", settings, ranks=4))[0]
    assert min(bench["kernel_ms"], bench["choice_ms"]) > 0


def test_train_refuses_at_the_start_what_its_causal_default_rules_out():
    attention = {"type": "top_k", "blocks": 3, "query_block": 16, "key_block": 16}
    settings = {"attention": attention, "sequence_parallel_size": 1, "ring_size": 1}
    result = seqweave("train", "ring.json", settings, status=2)
    assert "under a causal mask TopK needs a query_block of 1" in result.stderr


def test_check_and_bench_run_on_a_ring():
    settings = {"train.seq_len": 300, "sparse_attention": {"mode": "bigbird"}}
    assert records(seqweave("check", "ring.json", settings, ranks=4))[0]["ok"]
    bench = records(seqweave("bench", "ring.json", settings, ranks=4))[0]
    assert (bench["ring_size"], bench["head_chunks"]) == (2, 1)
    assert min(bench["layer_ms"], bench["kernel_ms"], bench["exchange_ms"]) > 0


def test_bench_judges_the_exchange_and_tries_each_split():
    heads = {"model.num_attention_heads": 8, "model.num_key_value_heads": 4}
    settings = heads | {"train.seq_len": 128, "train.dtype": "float32"}
    bench = records(seqweave("bench", "ring.json", settings, ranks=4))[0]
    planned = plan(4, settings)
    sent = bench["bus_bytes_per_second"] * bench["exchange_ms"] / 1e3
    assert sent == pytest.approx(planned["ulysses_bytes"] + planned["ring_bytes"])
    exposed = (bench["layer_ms"] - bench["kernel_ms"]) / bench["exchange_ms"]
    assert bench["hidden_share"] == pytest.approx(min(max(1 - exposed, 0), 1))
    splits = [(x["ulysses_size"], x["ring_size"], x["head_chunks"]) for x in bench["splits"]]
    assert sorted(splits) == [(1, 4, 1), (2, 2, 1), (2, 2, 2), (4, 1, 1), (4, 1, 2)]
    assert column(bench["splits"], "layer_ms") == sorted(column(bench["splits"], "layer_ms"))


def test_bench_tries_the_splits_of_model_ranks_that_have_unlike_chunks():
    settings = {
        "model": {"num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 8},
        "model_parallel_size": 2,
        "train.seq_len": 32,
        "timeout_seconds": 60,
    }
    splits = records(seqweave("bench", "ring.json", settings, ranks=8))[0]["splits"]
    assert set(column(splits, "ring_size")) == {1, 2, 4}


@pytest.mark.parametrize("keys", [77, 300, 450])
def test_check_takes_keys_and_values_of_their_own_shape(keys):
    settings = {
        "train.seq_len": 300,
        "train.kv_seq_len": keys,
        "model.v_head_dim": 40,
        "attention.window": [100, 0],
    }
    assert records(seqweave("check", "ring.json", settings, ranks=4))[0]["ok"]


def test_bench_takes_those_shapes_and_train_refuses_them():
    shapes = {"train.kv_seq_len": 77, "model.v_head_dim": 40}
    bench = records(seqweave("bench", "ring.json", shapes | {"train.seq_len": 300}, ranks=4))[0]
    assert min(bench["layer_ms"], bench["kernel_ms"], bench["exchange_ms"]) > 0
    for key, value in shapes.items():
        settings = {key: value, "sequence_parallel_size": 1, "ring_size": 1}
        assert key in seqweave("train", "ring.json", settings, ranks=1, status=2).stderr


def test_plan_counts_keys_and_values_by_their_own_shape():
    shapes = {"train.kv_seq_len": 512, "model.v_head_dim": 64, "attention.causal": False}
    splits = plan(8, LLAMA | shapes)["splits"]
    # A head of q and out, or of k and v, for one token.
    row = (128 + 64) * 2
    assert splits[0]["ulysses_bytes"] == 7 * 2 * (4 * 16384 + 64) * row
    assert splits[3]["ring_bytes"] == 7 * 8 * 64 * 4 * row


def test_plan_gives_each_split_with_its_bytes():
    result = plan(8, LLAMA)
    sizes = [result[f"{axis}_parallel_size"] for axis in ("data", "sequence", "model")]
    assert (sizes, result["ring_size"]) == ([1, 8, 1], 1)
    splits = result["splits"]
    assert [(split["ring_size"], split["heads_per_rank"], split["auto"]) for split in splits] == [
        (1, 4, True),
        (2, 8, False),
        (4, 16, False),
        (8, 32, False),
    ]
    head = 16384 * 128 * 2
    # To each of 7 peers 4 heads of q, out and their gradients, and 1 of k, v and theirs.
    assert (splits[0]["ulysses_bytes"], splits[0]["ring_bytes"]) == (7 * 20 * head, 0)
    # In each of 7 steps 8 heads of k and v: twice in 16 bits, and once, half as long, in 32.
    assert (splits[3]["ulysses_bytes"], splits[3]["ring_bytes"]) == (0, 7 * 16 * 3 * head)


def test_plan_marks_the_ring_that_auto_takes_beside_the_configs_own():
    result = plan(4096, LLAMA | {"ring_size": 256, "model_parallel_size": 2})
    assert (result["ulysses_size"], result["ring_size"], result["tokens_per_rank"]) == (8, 256, 64)
    assert [split["ring_size"] for split in result["splits"] if split["auto"]] == [512]


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (4, {"ring_size": 3}, "ring_size 3 does not divide sequence_parallel_size 4"),
        (4, {"ring_size": 1}, "more than the 2 heads"),
        (4, {"attention.type": "dense"}, "run in a ring"),
        (6, {}, "does not divide the job's 6 ranks"),
        (0, {}, "--ranks"),
    ],
)
def test_plan_refuses_a_mesh_that_cannot_run(ranks, settings, message):
    assert message in plan(ranks, settings, status=2)
