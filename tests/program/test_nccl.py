"""A rank that stops inside NCCL ends the job in time, in the program and in a library caller."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from launch import DRIVERS, MPIRUN, PROGRAM, records, run
from running import Running

CALLER = DRIVERS / "library_caller"
STOPPING_NCCL = DRIVERS / "libstopping_nccl.so"
TIMEOUT = 15

# The function, its call, where the other rank waits, and how a library caller learns of it. The
# first ncclGroupEnd greets the peers. After the second, CUDA may block in loading a kernel.
CAUGHT, ENDED = "caught: ", r"what\(\): +"
STOPS = [
    ("ncclCommInitRankConfig", 1, "connecting NCCL;", CAUGHT),
    ("ncclCommSplit", 1, "connecting NCCL for a Ulysses group of 2", CAUGHT),
    ("ncclGroupEnd", 1, "connecting NCCL for a Ulysses group of 2", ENDED),
    ("ncclGroupEnd", 2, "(the transfer of|attention)", f"({CAUGHT}|{ENDED})"),
    ("ncclGroupEnd", 4, "(the transfer of|attention)", CAUGHT),
    ("ncclAllReduce", 2, "(the transfer of|all_reduce_sum)", ENDED),
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    [machine] = records(run(PROGRAM, "doctor", "--json", "--set", "train.seq_len=16"))
    if not machine["gpus"] or not machine["nccl"]:
        pytest.skip("needs a GPU and NCCL")
    path = tmp_path_factory.mktemp("nccl") / "job.json"
    settings = {"sequence_parallel_size": 2, "timeout_seconds": TIMEOUT, "train": {"seq_len": 64}}
    path.write_text(json.dumps(settings))
    return path


def errors_after_a_stop(command, function, call, folder, sound_ranks=1):
    stopping = [f"LD_PRELOAD={STOPPING_NCCL}", f"STOP_IN={function}", f"STOP_AT_CALL={call}"]
    ranks = ["-n", sound_ranks, *command, ":", "-n", 1, "env", *stopping, *command]
    with Running([MPIRUN, *ranks], folder) as job:
        job.wait_for_line("fault")
        assert job.finish(within=TIMEOUT + 10) != 0
        return job.stderr


def test_a_rank_that_stops_in_nccl_gives_an_error_on_the_other(config, tmp_path):
    """Each case mostly waits, so all run at once."""
    waited = f"rank 0 of the sequence group waited {TIMEOUT} s for the others in "
    cases = [([CALLER, config, 1], *stop, how + waited + place) for *stop, place, how in STOPS]
    # The program's own watchdog may come first.
    cases += [
        ([PROGRAM, "train", config], *stop[:2], "seqweave: error: rank 0.* waited")
        for stop in (STOPS[0], STOPS[1], STOPS[4])
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = list(pool.map(lambda case: errors_after_a_stop(*case[:3], tmp_path), cases))
    for (*case, message), text in zip(cases, texts, strict=True):
        assert re.search(message, text), case
        assert "for NCCL to close" not in text, case


@pytest.mark.parametrize("is_program", [False, True])
def test_one_of_eight_ranks_stops_while_connecting_splitting_or_transferring(
    config, tmp_path, is_program
):
    hybrid = tmp_path / "job.json"
    mesh = {"sequence_parallel_size": 8, "ring_size": 2}
    hybrid.write_text(json.dumps(json.loads(config.read_text()) | mesh))
    command = [PROGRAM, "train", hybrid] if is_program else [CALLER, hybrid, 1]

    def errors_after(stop):
        return errors_after_a_stop(command, *stop, tmp_path, sound_ranks=7)

    stops = [("ncclCommInitRankConfig", 1), ("ncclCommSplit", 1), ("ncclGroupEnd", 8)]
    with ThreadPoolExecutor(len(stops)) as pool:
        for stop, text in zip(stops, pool.map(errors_after, stops), strict=True):
            assert re.search(r"rank [0-6]\b.* waited \d+ s", text), stop
            assert "for NCCL to close" not in text, stop


def test_a_mesh_can_be_made_and_destroyed_again_and_again(config):
    assert "for NCCL to close" not in run(MPIRUN, "-n", 2, CALLER, config, 3).stderr
