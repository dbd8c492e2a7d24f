"""Needs only the built programs and pytest."""

import json

import pytest
from launch import DRIVERS, MPIRUN, records, run

MB = 2**20
# Over the last 1,500 steps, so that the heap's shows a leak of 200 bytes a step.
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
        "train": {"steps": 2000, "seq_len": 200, "dtype": "auto"},
    }
    config.write_text(json.dumps(settings | attention))
    readings = records(run(MPIRUN, "-n", 2, DRIVERS / "long_run", config))
    assert readings[-1]["step"] == 2000
    for kind in readings[0]["bytes"]:
        early = max(reading["bytes"][kind] for reading in readings[:5])
        late = max(reading["bytes"][kind] for reading in readings[5:])
        print(f"{kind}: {early / MB:.3f} MB by step 500, {late / MB:.3f} MB by step 2000")
        assert late - early <= GROWTH_ALLOWED[kind]
