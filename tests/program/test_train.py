import os
from pathlib import Path

import pytest
from launch import ROOT, column, records, run, seqweave

PER_HEAD_LAYOUT = {
    "mode": "fixed",
    "attention": "unidirectional",
    "different_layout_per_head": True,
    "num_different_global_patterns": 4,
}
SMALL = {"train.dtype": "float32", "train.seq_len": 203, "train.batch_size": 2, "train.steps": 5}


def train(settings, data=1, sequence=1, model=1):
    sizes = {"sequence_parallel_size": sequence, "model_parallel_size": model}
    ranks = data * sequence * model
    return records(seqweave("train", "default.json", settings | sizes, ranks=ranks))


def assert_same_run(steps, expected):
    assert column(steps, "loss") == pytest.approx(column(expected, "loss"), abs=1e-3)
    # Adam hides a gradient that is wrong by a constant factor; its norm does not.
    assert column(steps, "grad_norm")[:3] == pytest.approx(
        column(expected, "grad_norm")[:3], rel=1e-3
    )


@pytest.fixture
def shakespeare():
    if not os.environ.get("SEQWEAVE_TEST_DATA"):
        pytest.skip("SEQWEAVE_TEST_DATA is unset")
    return Path(os.environ["SEQWEAVE_TEST_DATA"]) / "shakespeare.txt"


@pytest.mark.parametrize(
    "attention",
    [{}, {"attention.type": "block_sparse", "sparse_attention": PER_HEAD_LAYOUT}],
    ids=["flash", "block_sparse"],
)
def test_every_mesh_has_the_losses_of_one_rank(shakespeare, attention):
    settings = SMALL | attention | {"train.data": shakespeare, "train.steps": 20}
    alone = train(settings)
    assert column(alone, "step") == list(range(1, 21))
    assert alone[-1]["loss"] < alone[0]["loss"] - 1.5
    for mesh in [(1, 2, 1), (1, 4, 1), (1, 2, 2), (2, 2, 1)]:
        steps = train(settings, *mesh)
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(steps, alone, strict=True))
        print(f"data x sequence x model {mesh}: losses differ by at most {gap:.1e}")
        assert_same_run(steps, alone)


def test_dropout_recomputation_and_a_replicated_kv_head_do_not_depend_on_the_mesh():
    settings = SMALL | {"attention.dropout": 0.2, "model.num_key_value_heads": 1}
    alone = train(settings)
    assert_same_run(train(settings | {"train.recompute": True}, sequence=2, model=2), alone)
    assert_same_run(train(settings, data=2), alone)
    assert_same_run(train(settings | {"train.recompute": True, "train.offload": True}), alone)


def test_accumulation_equals_one_large_batch():
    settings = SMALL | {"train.batch_size": 4, "model.tie_word_embeddings": True}
    accumulated = train(settings | {"train.gradient_accumulation_steps": 2}, data=2)
    assert_same_run(accumulated, train(settings))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_training_follows_float32(dtype):
    settings = SMALL | {"train.seq_len": 33}
    narrow = train(settings | {"train.dtype": dtype}, sequence=2)
    wide = train(settings)
    assert column(narrow, "loss") == pytest.approx(column(wide, "loss"), abs=0.05)
    assert narrow[0]["grad_norm"] == pytest.approx(wide[0]["grad_norm"], rel=0.02)


def test_a_folder_is_its_text_files_in_order(tmp_path):
    folder = tmp_path / "text"
    (folder / "b").mkdir(parents=True)
    (folder / "a.txt").write_text("first file, ")
    (folder / "b" / "c.md").write_text("second file")
    (folder / ".hidden").write_text("left out")
    (folder / "image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "joined.txt").write_text("first file, second file")
    settings = SMALL | {"train.steps": 1}
    from_folder = train(settings | {"train.data": folder})
    from_file = train(settings | {"train.data": tmp_path / "joined.txt"})
    assert from_folder[0]["loss"] == from_file[0]["loss"]


def test_a_diverging_run_stops_with_a_message():
    settings = SMALL | {"train.learning_rate": 1e30}
    result = seqweave("train", "default.json", settings, ranks=2, status=1)
    assert result.stderr.count("not finite") == 1


@pytest.mark.parametrize("name", ["default", "dense", "flash", "block_sparse", "model_parallel"])
def test_the_run_script_trains_each_example_on_several_ranks(name, tmp_path):
    config = [] if name == "default" else [ROOT / "configs" / f"{name}.json"]
    shown = run(ROOT / "scripts" / "run", *config, "--set", "train.steps=2", cwd=tmp_path).stdout
    assert "sequence 1 " not in shown
    assert "attention: " in shown
    assert shown.count("step 2/2") == 1
