import json
import os
import random
import resource
import shutil
import signal
import time
import zlib

import numpy
import pytest
from launch import ROOT, column, overrides, records, run, seqweave, words
from running import Running
from safetensors.numpy import load_file

FILES = {"config.json", "model.safetensors", "optimizer.safetensors", "training.json"}
SMALL = {
    "attention.dropout": 0.1,
    "model.hidden_size": 64,
    "model.intermediate_size": 101,
    "train.dtype": "float32",
    "train.seq_len": 35,
    "train.warmup_steps": 5,
    "train.steps": 12,
}
ENDLESS = SMALL | {"train.steps": 10**6}
RESUME = ("--json", "--resume")


def train(settings, **options):
    return seqweave("train", "default.json", SMALL | settings, **options)


def start(folder, settings, **options):
    return Running(words("train", "default.json", ENDLESS | settings, ranks=2, **options), folder)


def whole_checkpoints(output):
    """The steps saved in a folder, each checked by the rules of docs/checkpoints.md."""
    steps = []
    for folder in sorted(output.glob("step-*")):
        manifest = json.loads((folder / "checkpoint.json").read_text())
        assert manifest["format_version"] == 1
        assert manifest["files"].keys() == FILES
        for name, digest in manifest["files"].items():
            content = (folder / name).read_bytes()
            assert digest == {"bytes": len(content), "crc32": zlib.crc32(content)}
        for file in folder.glob("*.safetensors"):
            assert all(numpy.isfinite(tensor).all() for tensor in load_file(file).values())
        steps.append(json.loads((folder / "training.json").read_text())["step"])
        assert folder.name == f"step-{steps[-1]:06}"
    assert not steps or (output / "latest" / "checkpoint.json").exists()
    return steps


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "läuft 一"
    train({"train.output": output, "train.save_every": 5})
    return output


@pytest.fixture
def old_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run", symlinks=True)


def test_the_newest_two_are_kept(finished_run):
    assert whole_checkpoints(finished_run) == [10, 12]
    assert os.readlink(finished_run / "latest") == "step-000012"


def test_a_run_resumes_on_any_mesh_with_the_same_losses(tmp_path):
    # Every step sees every token. A rare one's embedding may get one gradient below Adam's epsilon,
    # and then moves by as much as that gradient's rounding says.
    numpy.save(ids := tmp_path / "ids.npy", numpy.random.RandomState(0).randint(16, size=5000))
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    resumed.mkdir()
    expected = records(train({"train.data": ids, "train.output": whole}))
    steps = []
    # With 4 model ranks the 2 KV heads are shared, and the MLP's 101 rows never split evenly.
    meshes = [(1, 2, 2), (2, 1, 1), (1, 1, 4), (1, 3, 1)]
    for leg, (data, sequence, model) in enumerate(meshes, 1):
        settings = {
            "sequence_parallel_size": sequence,
            "ring_size": 3 if sequence == 3 else 1,
            "model_parallel_size": model,
            "train.data": ids,
            "train.output": resumed,
            "train.keep_checkpoints": 0,
            "train.steps": 3 * leg,
        }
        result = train(settings, ranks=data * sequence * model, flags=RESUME)
        assert "was trained with" not in result.stderr
        steps += records(result)
    assert column(steps, "step") == column(expected, "step")
    assert column(steps, "loss") == pytest.approx(column(expected, "loss"), abs=2e-5)
    assert whole_checkpoints(resumed) == [3, 6, 9, 12]
    weights = load_file(resumed / "latest" / "model.safetensors")
    for name, tensor in load_file(whole / "latest" / "model.safetensors").items():
        numpy.testing.assert_allclose(weights[name], tensor, atol=1e-4, err_msg=name)


def test_float16_resumes_with_its_loss_scale(tmp_path):
    # Large weights and few tokens overflow the first steps.
    settings = {"train.dtype": "float16", "model.initializer_range": 1, "train.steps": 10}
    # Which steps overflow depends on the data, so that must not be the manual.
    ids = ROOT / "tests" / "data" / "format-1" / "ids.npy"
    settings |= {"train.seq_len": 3, "train.batch_size": 1, "train.data": ids}
    expected = records(train(settings))
    assert None in column(expected, "grad_norm")[:4]
    assert any(column(expected, "grad_norm")[4:])
    settings["train.output"] = tmp_path
    steps = records(train(settings | {"train.steps": 4})) + records(train(settings, flags=RESUME))
    norms = [[norm or 0 for norm in column(leg, "grad_norm")] for leg in [steps, expected]]
    assert norms[0] == pytest.approx(norms[1], rel=1e-2)


@pytest.mark.parametrize("is_in_doubt", [False, True])
def test_the_first_format_still_resumes(tmp_path, is_in_doubt):
    kept = ROOT / "tests" / "data" / "format-1"
    shutil.copytree(kept, tmp_path, dirs_exist_ok=True)
    settings = {"train.output": tmp_path}
    if is_in_doubt:
        settings["train.data"] = folder = tmp_path / "parts"
        folder.mkdir()
        halves = numpy.array_split(numpy.load(kept / "ids.npy").ravel(), 2)
        for name, ids in zip(["train", "val"], halves, strict=True):
            numpy.save(folder / name, ids)
    result = seqweave("train", tmp_path / "job.json", settings, flags=RESUME)
    assert ("still reads all .npy files" in result.stderr) == is_in_doubt
    assert "samples will differ" not in result.stderr
    expected = json.loads((kept / "later-losses.json").read_text())
    assert column(records(result), "loss") == pytest.approx(expected, abs=1e-4)


def test_a_new_run_leaves_an_old_one_alone(old_run):
    result = train({"train.output": old_run}, ranks=2, status=2)
    assert result.stderr.count("--resume") == 1
    assert whole_checkpoints(old_run) == [10, 12]


def test_resuming_needs_the_folder_and_the_same_model(old_run):
    missing = train({"train.output": old_run / "typo"}, flags=RESUME, status=2)
    assert "no folder" in missing.stderr
    inside = train({"train.output": old_run / "latest"}, flags=RESUME, status=2)
    assert f"is a checkpoint; name the run's folder, {old_run}" in inside.stderr
    other = {"train.output": old_run, "model.num_attention_heads": 4}
    assert "model.num_attention_heads is 4" in train(other, flags=RESUME, status=2).stderr


def test_resuming_tells_of_changed_settings_and_keeps_its_place_in_the_data(old_run):
    settings = {"train.output": old_run, "train.batch_size": 3, "train.steps": 13}
    assert "train.batch_size is 3, but" in train(settings, flags=RESUME).stderr
    assert json.loads((old_run / "latest" / "training.json").read_text())["samples"] == 12 * 4 + 3


def test_resuming_notices_other_data_but_does_not_read_its_checkpoints_as_data(tmp_path):
    settings = {"train.data": tmp_path, "train.output": tmp_path / "run"}
    (tmp_path / "text").write_text("one text")
    assert "shorter than train.seq_len" in train(settings | {"train.steps": 1}).stderr
    assert "will differ" not in train(settings | {"train.steps": 2}, flags=RESUME).stderr
    (tmp_path / "text").write_text("new text")
    assert "holds other tokens" in train(settings | {"train.steps": 3}, flags=RESUME).stderr


def test_starting_from_a_checkpoint_tells_of_another_attention(old_run):
    settings = {"train.init_from": old_run / "latest", "train.steps": 0, "train.seed": 5}
    assert "was trained with" not in train(settings).stderr
    assert "attention.window is 8, but" in train(settings | {"attention.window": 8}).stderr


def test_a_bad_token_on_one_rank_ends_the_run_after_a_save(tmp_path):
    ids = numpy.zeros(2**20 + 2**13, "uint16")
    ids[2**20 :] = 300
    numpy.save(tmp_path / "ids.npy", ids)
    settings = ENDLESS | {"train.data": tmp_path / "ids.npy", "train.output": tmp_path}
    settings |= {"sequence_parallel_size": 1, "train.batch_size": 2}
    result = train(settings, ranks=2, status=1)
    assert result.stderr.count("has the token id 300") == 1
    assert whole_checkpoints(tmp_path) == [records(result)[-1]["step"]]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "CRC-32"),
        ("optimizer.safetensors", lambda b: b[: len(b) // 2], "bytes"),
        ("training.json", lambda b: b.replace(b'"samples": 48', b'"samples": 49'), "CRC-32"),
        ("checkpoint.json", lambda b: b.replace(b'version": 1', b'version": 2'), "version 2"),
    ],
)
def test_a_damaged_file_is_refused_by_name(old_run, name, damage, message):
    file = old_run / "step-000012" / name
    file.write_bytes(damage(file.read_bytes()))
    result = train({"train.output": old_run}, flags=RESUME, ranks=2, status=1)
    [error] = [line for line in result.stderr.splitlines() if "seqweave: error" in line]
    assert str(file) in error
    assert message in error
    assert f"move {file.parent} away" in error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.learning_rate": 1e30, "train.weight_decay": 0}, "is not finite after"),
        ({"train.learning_rate": 1e30, "train.weight_decay": 1e30}, "so nothing was saved"),
    ],
    ids=["loss", "weights"],
)
def test_what_is_not_finite_is_never_saved(old_run, settings, message):
    settings = ENDLESS | settings | {"train.output": old_run, "train.save_every": 1}
    result = train(settings | {"train.keep_checkpoints": 0}, flags=RESUME, ranks=2, status=1)
    assert result.stderr.count(message) == 1
    assert whole_checkpoints(old_run)[:2] == [10, 12]


def test_a_loss_that_is_not_finite_saves_the_steps_before_it_and_deletes_nothing(old_run):
    settings = {"train.output": old_run, "train.learning_rate": 1e30, "train.weight_decay": 0}
    result = train(ENDLESS | settings, flags=RESUME, ranks=2, status=1)
    assert result.stderr.count("is not finite after") == 1
    last = records(result)[-1]["step"]
    assert whole_checkpoints(old_run) == [10, 12, last]
    state = json.loads((old_run / "latest" / "training.json").read_text())
    assert (state["updates"], state["samples"]) == (last, 4 * last)


@pytest.mark.parametrize(("sink", "status"), [("| head -n 2", 0), ("> /dev/full", 1)])
@pytest.mark.parametrize("by_script", [False, True])
def test_output_that_cannot_be_written_saves_and_stops(tmp_path, by_script, sink, status):
    settings = ENDLESS | {"train.output": tmp_path}
    by_hand = words("train", "default.json", settings)
    command = [ROOT / "scripts" / "run", "--json", *overrides(settings)] if by_script else by_hand
    result = run("bash", "-o", "pipefail", "-c", f'"$@" {sink}', "-", *command, status=status)
    [saved] = whole_checkpoints(tmp_path)
    assert f"after step {saved}; --resume continues" in result.stderr
    assert ("No space left" in result.stderr) == (status == 1)


def test_a_run_under_nohup_outlives_its_terminal(tmp_path):
    with Running(["nohup", *words("train", "default.json", ENDLESS)], tmp_path) as job:
        job.wait_for_lines(1)
        job.launcher.send_signal(signal.SIGHUP)
        job.wait_for_lines(len(job.lines) + 5)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_to_one_rank_saves_and_stops(tmp_path, name):
    with start(tmp_path, {"train.output": tmp_path}) as job:
        job.wait_for_lines(2)
        os.kill(job.pid_of(1), signal.Signals[name])
        assert job.finish() == 0
        assert f"stopped by {name}" in job.stderr
        assert whole_checkpoints(tmp_path) == [job.steps[-1]["step"]]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_the_run_script_gives_the_job_time_to_save(tmp_path, name):
    settings = overrides(ENDLESS | {"train.output": tmp_path})
    with Running([ROOT / "scripts" / "run", "--json", "--resume", *settings], tmp_path) as job:
        job.wait_for_lines(2)
        # As slow as a long step, and mpirun would wait no more than two seconds.
        rank = job.pid_of(0)
        os.kill(rank, signal.SIGSTOP)
        os.killpg(job.launcher.pid, signal.Signals[name])
        time.sleep(3)
        os.kill(rank, signal.SIGCONT)
        assert job.finish() == 0
        assert "stopped by SIGUSR1" in job.stderr
        assert whole_checkpoints(tmp_path) == [job.steps[-1]["step"]]


def test_the_run_script_ends_the_job_at_a_second_interrupt(tmp_path):
    with Running([ROOT / "scripts" / "run", "--json", *overrides(ENDLESS)], tmp_path) as job:
        job.wait_for_lines(1)
        os.kill(job.pid_of(0), signal.SIGSTOP)
        os.killpg(job.launcher.pid, signal.SIGINT)
        time.sleep(1)
        os.killpg(job.launcher.pid, signal.SIGINT)
        job.finish(within=10)
        assert not job.processes()


def test_the_run_script_hands_on_the_status_and_takes_the_job_with_it(old_run, tmp_path):
    command = [ROOT / "scripts" / "run", "--json", *overrides(ENDLESS | {"train.output": old_run})]
    run(*command, status=2)
    with Running([*command, "--resume"], tmp_path) as job:
        job.wait_for_lines(1)
        job.launcher.kill()
        assert job.finish(within=10) == -signal.SIGKILL


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with start(tmp_path, {"train.output": tmp_path}) as job:
        job.wait_for_lines(1)
        second = train({"train.output": tmp_path}, flags=RESUME, status=2)
        assert "another job is writing" in second.stderr


def test_a_full_disk_leaves_the_last_checkpoint_whole(old_run, tmp_path):
    with start(tmp_path, {"train.output": old_run}, flags=RESUME) as job:
        job.wait_for_lines(1)
        # Room for the weights, but not for their moments.
        room = (old_run / "latest" / "model.safetensors").stat().st_size + 1000
        resource.prlimit(job.pid_of(0), resource.RLIMIT_FSIZE, (room, room))
        os.kill(job.pid_of(0), signal.SIGUSR1)
        assert job.finish() == 1
        assert job.stderr.count("optimizer.safetensors: File too large") == 1
    assert whole_checkpoints(old_run) == [10, 12]
    assert not (old_run / ".unfinished").exists()


def test_twenty_kills_while_saving_lose_nothing(tmp_path):
    output = tmp_path / "run"
    output.mkdir()
    # So little work that a step is mostly its save.
    work = {"train.seq_len": 4, "train.batch_size": 1, "model_parallel_size": 2}
    work |= {"train.learning_rate": 1e-4, "model.intermediate_size": 1000}
    settings = work | {"train.output": output, "train.save_every": 1}
    moments = random.Random(0)
    losses, saved, kills, kills_while_saving = [], 0, 0, 0
    while kills_while_saving < 20:
        assert kills < 100, "the kills keep missing the saves"
        with start(tmp_path, settings, flags=RESUME) as job:
            job.wait_for_lines(1)
            ranks = [job.pid_of(0), job.pid_of(1)]
            # Time one save, and strike at any moment of another.
            job.wait_for_lines(len(job.lines) + 1)
            before, saves = time.monotonic(), job.stderr.count("saved ")
            job.wait_for_message("saved ", saves + 1)
            duration = time.monotonic() - before
            job.wait_for_lines(len(job.lines) + 1)
            time.sleep(moments.uniform(0, 1.1 * duration))
            for rank in ranks:
                os.kill(rank, signal.SIGKILL)
            assert job.finish() != 0
        kills += 1
        kills_while_saving += os.path.lexists(output / ".unfinished")
        assert job.steps[0]["step"] == saved + 1
        saved = whole_checkpoints(output)[-1]
        assert saved >= job.steps[-1]["step"] - 1
        losses += [(step["step"], step["loss"]) for step in job.steps]
    print(f"{kills} kills, {kills_while_saving} of them in the middle of a save")
    expected = column(records(train(work | {"train.steps": saved + 1}, ranks=2)), "loss")
    assert [loss for _, loss in losses] == pytest.approx(
        [expected[step - 1] for step, _ in losses], abs=1e-4
    )
