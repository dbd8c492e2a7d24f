"""Needs only the built programs and pytest."""

import json

import pytest
from launch import DRIVERS, MPIRUN, records, run

MB = 2**20
# The largest caches hold 1,024 entries and gain one a step, so all are full by then.
FILLING_STEPS = 1100
WATCHED_STEPS = 2000
# The heap's shows a leak of 140 bytes a step.
GROWTH_ALLOWED = {"heap": MB / 4, "resident": 4 * MB, "gpu_peak": MB / 4, "gpu_reserved": 0}


@pytest.mark.parametrize(
    "attention",
    [{}, {"sparse_attention": {"mode": "bigbird", "num_random_blocks": 1}}],
    ids=["flash", "block_sparse"],
)
def test_memory_stays_flat_while_lengths_change(tmp_path, attention):
    config = tmp_path / "job.json"
    settings = {
        "sequence_parallel_size": 2,
        "model": {"num_attention_heads": 2, "head_dim": 16},
        "train": {"steps": FILLING_STEPS + WATCHED_STEPS, "seq_len": 200, "dtype": "auto"},
    }
    config.write_text(json.dumps(settings | attention))
    readings = records(run(MPIRUN, "-n", 2, DRIVERS / "long_run", config))
    assert readings[-1]["step"] == FILLING_STEPS + WATCHED_STEPS
    for kind in readings[0]["bytes"]:
        by_step = {reading["step"]: reading["bytes"][kind] for reading in readings}
        early = max(used for step, used in by_step.items() if step <= FILLING_STEPS)
        late = max(used for step, used in by_step.items() if step > FILLING_STEPS)
        print(f"{kind}, MB every 100 steps:", *(f"{used / MB:.2f}" for used in by_step.values()))
        assert late - early <= GROWTH_ALLOWED[kind]
