"""The memory that `plan` calculates for a step of `train`, against real steps on the CPU."""

import functools
import json
import os

import pytest
from launch import DRIVERS, MPIRUN, PROGRAM, records, run, seqweave

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
WEIGHTS = {"hidden_size": 256, "intermediate_size": 768, "seq_len": 16}
VOCABULARY = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 8000, "seq_len": 512}
# Attention then outweighs the MLP.
THIN = {"intermediate_size": 16, "head_dim": 64, "num_hidden_layers": 1}
# It takes the memory of the Hopper kernels and no time, so it also serves for long sequences.
HOPPER = {"attention": {"type": "like_hopper"}}
LONG = HOPPER | {"hidden_size": 16, "intermediate_size": 96, "seq_len": 80000}
BF16, FP16 = {"dtype": "bfloat16"}, {"dtype": "float16"}
RECOMPUTE = {"recompute": True}
ACCUMULATE = {"batch_size": 2, "gradient_accumulation_steps": 2}
TIED = {"tie_word_embeddings": True}

# The ranks, and the settings that differ from SMALL.
CASES = {
    "weights": (1, WEIGHTS),
    "weights, accumulated": (1, WEIGHTS | BF16 | ACCUMULATE),
    "embedding": (1, {"vocab_size": 20000, "seq_len": 4}),
    "embedding, tied": (1, {"vocab_size": 20000, "seq_len": 4} | TIED | ACCUMULATE),
    "logits": (1, VOCABULARY),
    "logits, bfloat16": (1, VOCABULARY | BF16),
    "logits in tiles": (1, VOCABULARY | HOPPER | {"seq_len": 6000}),
    "activations": (1, {"batch_size": 2}),
    "activations, bfloat16": (1, BF16),
    "activations, float16": (1, FP16 | {"seq_len": 256}),
    "recomputed": (1, RECOMPUTE | {"num_hidden_layers": 8}),
    "recomputed, bfloat16": (1, RECOMPUTE | BF16 | ACCUMULATE),
    "MLP in tiles": (1, LONG | RECOMPUTE),
    "projections in tiles": (1, LONG | THIN | RECOMPUTE | BF16 | {"head_dim": 16}),
    "tiled attention": (1, THIN | RECOMPUTE),
    "dropout": (1, {"attention": {"dropout": 0.1}, "seq_len": 512}),
    "dense attention": (1, {"attention": {"type": "dense"}}),
    "dense, dropout": (1, {"attention": {"type": "dense", "dropout": 0.1}, "seq_len": 256}),
    "two attentions": (1, RECOMPUTE | {"attention": {"type": ["flash", "dense"]}}),
    "weights, data parallel": (2, WEIGHTS | {"sequence_parallel_size": 1, "batch_size": 2}),
    "weights, model parallel": (2, WEIGHTS | {"model_parallel_size": 2, "num_key_value_heads": 1}),
    "activations, model parallel": (2, BF16 | {"model_parallel_size": 2}),
    "Ulysses": (2, BF16),
    "Ulysses, tiled attention": (2, THIN | RECOMPUTE),
    "Ulysses in chunks": (2, LONG | THIN | RECOMPUTE | BF16 | {"seq_len": 32768, "head_dim": 32}),
    "ring": (2, THIN | {"ring_size": 2}),
    "Ulysses x ring": (4, THIN | RECOMPUTE | BF16 | {"ring_size": 2}),
    "ring, Hopper": (4, HOPPER | THIN | RECOMPUTE | {"ring_size": 4, "seq_len": 8192}),
    "ring x model": (4, RECOMPUTE | {"ring_size": 2, "model_parallel_size": 2}),
}


def config_of(settings):
    config = {
        "sequence_parallel_size": "auto",
        "ring_size": 1,
        "attention": {},
        "model": SMALL | {"head_dim": None, "tie_word_embeddings": False},
        "train": {"seq_len": 1024, "batch_size": 1, "steps": 1, "seed": 0, "dtype": "float32"},
    }
    for key, value in settings.items():
        is_top = key in config or key == "model_parallel_size"
        section = config if is_top else config["model" if key in config["model"] else "train"]
        section[key] = value
    config["model"] = {key: value for key, value in config["model"].items() if value is not None}
    return config


@pytest.fixture(scope="module")
def step_of(tmp_path_factory):
    """A case's config file and figures. One launch runs all cases with as many ranks."""
    folder = tmp_path_factory.mktemp("steps")

    @functools.cache
    def steps_on(ranks):
        files = {}
        for n, (name, (its_ranks, settings)) in enumerate(CASES.items()):
            if its_ranks == ranks:
                files[name] = folder / f"{n}.json"
                files[name].write_text(json.dumps(config_of(settings)))
        on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        result = run(MPIRUN, "-n", ranks, DRIVERS / "step_peak", *files.values(), env=on_cpu)
        steps = [record for record in records(result) if "measured" in record]
        return {name: (files[name], step) for name, step in zip(files, steps, strict=True)}

    return lambda name: steps_on(CASES[name][0])[name]


@pytest.mark.parametrize("name", CASES)
def test_a_step_peaks_within_a_tenth_of_what_is_calculated(step_of, name):
    _, step = step_of(name)
    print(
        f"{step['measured'] / 1e6:.2f} MB, calculated {step['calculated'] / step['measured']:.3f}x"
    )
    assert step["calculated"] == pytest.approx(step["measured"], rel=0.1)
    # `train` refuses by this figure.
    assert step["least"] <= step["measured"]


# `plan` calculates for a GPU, which allocates like the CPU where these terms dominate.
@pytest.mark.parametrize("name", ["embedding, tied", "logits", "weights, model parallel"])
def test_plan_prints_the_peak_of_a_step(step_of, name):
    file, step = step_of(name)
    [planned] = records(run(PROGRAM, "plan", file, "--json", "--ranks", CASES[name][0]))
    assert planned["step_memory_bytes"] == pytest.approx(step["measured"], rel=0.1)


def plan(settings=None, *flags, ranks=8, status=0):
    flags = ("--json", "--ranks", ranks, *flags)
    return seqweave("plan", "h100x8.json", settings, flags=flags, status=status)


@pytest.mark.parametrize(
    ("ranks", "memory", "size"), [(8, "80GB", 80e9), (4096, "39.5 gib", 39.5 * 2**30)]
)
def test_the_longest_length_fits_and_one_more_token_does_not(ranks, memory, size):
    settings = {"sequence_parallel_size": ranks}
    result = plan(settings, "--memory", memory, ranks=ranks)
    [planned] = records(result)
    longest = planned["longest_seq_len"]
    assert f"holds a train.seq_len of {longest}." in result.stderr
    assert len({split["longest_seq_len"] for split in planned["splits"]}) > 1
    [fitting], [beyond] = (
        records(plan(settings | {"train.seq_len": length}, ranks=ranks))
        for length in (longest, longest + 1)
    )
    assert fitting["step_memory_bytes"] <= size < beyond["step_memory_bytes"]
    assert "longest_seq_len" not in fitting


def test_the_longest_length_is_one_that_a_config_may_have():
    [planned] = records(plan({"train.batch_size": 64}, "--memory", "1000000TB"))
    assert planned["longest_seq_len"] == 2**32 // 64


def test_no_length_fits_beside_weights_that_are_too_large():
    result = plan(None, "--memory", "16GB")
    assert records(result)[0]["longest_seq_len"] == 0
    assert "No train.seq_len fits 16 GB" in result.stderr


@pytest.mark.parametrize("memory", ["80", "80G", "GB", "0GB", "-1GB", "infGB", "80GBs"])
def test_a_memory_that_is_no_size_is_refused(memory):
    assert f'such as 80GB, got "{memory}"' in plan(None, f"--memory={memory}", status=2).stderr


def test_shapes_that_train_refuses_have_no_step():
    settings = {"model.v_head_dim": 64}
    assert "step_memory_bytes" not in records(plan(settings))[0]
    assert "model.v_head_dim" in plan(settings, "--memory", "80GB", status=2).stderr


def test_offloading_moves_all_but_a_layer_or_two_to_the_host():
    [shallow], [deep], [kept] = (
        records(plan({"train.offload": offload, "model.num_hidden_layers": layers}))
        for offload, layers in [(True, 4), (True, 24), (False, 24)]
    )
    assert deep["host_memory_bytes"] == 6 * shallow["host_memory_bytes"]
    assert deep["host_memory_bytes"] == pytest.approx(24 * 32768 * 6 * 2048, rel=0.01)
    assert "host_memory_bytes" not in kept
    assert deep["step_memory_bytes"] < kept["step_memory_bytes"]
