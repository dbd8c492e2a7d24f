"""Whatever befalls one rank, the job ends in time, says where, and leaves no process.

These need only the built programs and pytest, and use NCCL where there is a GPU.
"""

import json
import os
import re
import signal

import pytest
from launch import DRIVERS, MPIRUN, PROGRAM, records, run, words
from running import Running

ENDLESS = {"train.seq_len": 64, "train.steps": 10**6}


@pytest.fixture(scope="module")
def has_gpu():
    [machine] = records(run(PROGRAM, "doctor", "--json", "--set", "train.seq_len=16"))
    return bool(machine["gpus"])


@pytest.fixture
def timeout(has_gpu):
    """Sound ranks must not time out while they start, which on a GPU takes longer."""
    return 20 if has_gpu else 6


@pytest.fixture
def ranks(has_gpu):
    return 8 if has_gpu else 2


def errors(job):
    return [line for line in job.stderr.splitlines() if line.startswith("seqweave: error: ")]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"train.learning_rate": 0.5}, "train.learning_rate: rank 0 has 0.003, rank 2 has 0.5"),
        ({"sparse_attention": {}}, "sparse_attention: rank 0 has null, rank 2 has a section"),
    ],
)
def test_ranks_with_different_configs_name_the_rank_and_the_key(tmp_path, setting, message):
    odd = words("train", "default.json", setting)
    with Running([*words("train", "default.json", ranks=2), ":", "-n", 1, *odd], tmp_path) as job:
        assert job.finish() == 2
        [error] = errors(job)
        assert error.endswith(message)
        assert not job.lines


def test_ranks_that_see_different_data_under_one_name_say_so(tmp_path):
    command = [MPIRUN]
    for rank, text in enumerate(["whole copy", "half"]):
        (folder := tmp_path / f"node{rank}").mkdir()
        (folder / "text").write_text(text)
        program = words("train", "default.json", {"train.data": "text"})
        command += ["-n", 1, "--wdir", folder, *program, ":"]
    with Running(command[:-1], tmp_path) as job:
        assert job.finish() == 1
        [error] = errors(job)
        assert "tokens in train.data: rank 0 has 10, rank 1 has 4" in error


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_job(tmp_path, timeout, ranks, rank):
    settings = ENDLESS | {"timeout_seconds": timeout}
    with Running(words("train", "default.json", settings, ranks=ranks), tmp_path) as job:
        job.wait_for_lines(2)
        os.kill(job.pid_of(rank), signal.SIGKILL)
        assert job.finish(within=timeout + 10) != 0
        assert re.search(rf"rank {1 - rank}, in the [a-z ]+ of step \d+", job.stderr)


@pytest.mark.parametrize(("replicas", "rank"), [(1, 0), (2, 3)])
def test_a_stopped_rank_ends_the_job(tmp_path, timeout, ranks, replicas, rank):
    degree = max(2, ranks // replicas)
    settings = ENDLESS | {"timeout_seconds": timeout, "sequence_parallel_size": degree}
    command = words("train", "default.json", settings, ranks=degree * replicas)
    with Running(command, tmp_path) as job:
        job.wait_for_lines(2)
        os.kill(job.pid_of(rank), signal.SIGSTOP)
        assert job.finish(within=timeout + 10) != 0
        assert re.search(r"in the [a-z ]+ of step \d+", errors(job)[0])
        assert re.search("waited|timeout", errors(job)[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("runs_out_of_memory", "{faulty}, in the backward pass: .*(allocate|out of memory)"),
        ("hangs_before_backward", "{sound}.* in the backward pass"),
        ("skips_backward", "backward"),
        ("misses_a_sum", "{sound}.* in summing the loss"),
        ("misses_a_barrier", r"{sound} waited \d+ s in a barrier with no timeout"),
        ("never_ends", r"{sound} waited \d+ s in ending MPI"),
    ],
)
def test_a_rank_that_goes_wrong_ends_the_job(tmp_path, timeout, ranks, fault, message):
    config = tmp_path / "job.json"
    settings = {"sequence_parallel_size": ranks, "timeout_seconds": timeout}
    config.write_text(json.dumps(settings | {"train": {"seq_len": 32}}))
    message = message.format(faulty=f"rank {ranks - 1}", sound=f"rank [0-{ranks - 2}]")
    with Running([MPIRUN, "-n", ranks, DRIVERS / "faulty_job", config, fault], tmp_path) as job:
        job.wait_for_lines(1)
        assert job.finish(within=timeout + 10) != 0
        assert re.search(message, errors(job)[0])


def test_a_rank_that_never_starts_mpi_ends_the_job(tmp_path):
    command = words("train", "default.json", {"timeout_seconds": 1}, ranks=1)
    with Running([*command, ":", "-n", 1, "sleep", 1000], tmp_path) as job:
        assert job.finish(within=60) == 1
        [error] = errors(job)
        assert "waited 6 s in starting MPI" in error
