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


def test_check_and_bench_run_on_a_ring():
    settings = {"train.seq_len": 300, "sparse_attention": {"mode": "bigbird"}}
    assert records(seqweave("check", "ring.json", settings, ranks=4))[0]["ok"]
    bench = records(seqweave("bench", "ring.json", settings, ranks=4))[0]
    assert (bench["ring_size"], bench["head_chunks"]) == (2, 1)
    assert min(bench["layer_ms"], bench["kernel_ms"], bench["exchange_ms"]) > 0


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
