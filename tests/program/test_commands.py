import numpy
import pytest
from launch import BUILD, MPIRUN, PROGRAM, ROOT, records, run, seqweave, words


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_passes_on_a_mesh_with_uneven_heads(dtype):
    settings = {
        "model.num_attention_heads": 18,
        "model.num_key_value_heads": 3,
        "model.head_dim": 32,
        "attention.dropout": 0.1,
        "train.seq_len": 301,
        "train.dtype": dtype,
    }
    [result] = records(seqweave("check", "model_parallel.json", settings, ranks=4))
    assert result["ok"] is True
    assert all(0 < result[name] <= result["tolerance"] for name in ["out", "dq", "dk", "dv"])


def test_check_fails_where_the_type_cannot_give_the_answer():
    settings = {"attention.scale": 1e30, "train.dtype": "float16", "train.seq_len": 64}
    [result] = records(seqweave("check", "flash.json", settings, ranks=2, status=1))
    assert result["ok"] is False


def test_bench_reports_each_part():
    [result] = records(seqweave("bench", "block_sparse.json", {"train.seq_len": 129}, ranks=2))
    assert result["attention"].startswith("block_sparse on the ")
    for key in ["layer_ms", "kernel_ms", "exchange_ms", "agreement_ms", "peak_memory_bytes"]:
        assert result[key] > 0


def test_layout_needs_no_mpirun():
    settings = {"train.seq_len": 90}
    [result] = records(seqweave("layout", "block_sparse.json", settings))
    assert len(result["layout"]) == 8
    assert result["layout"][1] == ["100000", "110000", "111000", "111100", "001010", "001011"]
    drawn = seqweave("layout", "block_sparse.json", settings, flags=()).stdout
    assert f"density {100 * result['density']:.2f}%" in drawn
    assert "..#.##" in drawn


def picture(settings):
    drawn = seqweave("layout", "block_sparse.json", settings, flags=()).stdout
    return drawn.split("\n\n")[1].splitlines()[1:]


@pytest.mark.parametrize("sparse", [{"mode": "fixed", "num_local_blocks": 8}, {"mode": "bigbird"}])
def test_a_character_of_a_large_layout_stands_for_its_blocks(sparse):
    settings = {"sparse_attention": sparse, "train.seq_len": 16 * 151}
    [result] = records(seqweave("layout", "block_sparse.json", settings))
    blocks = numpy.array([list(row) for row in result["layout"][0]]) == "1"
    cells = [[blocks[r : r + 3, c : c + 3] for c in range(0, 151, 3)] for r in range(0, 151, 3)]
    expected = ["".join(".+#"[int(x.any()) + int(x.all())] for x in row) for row in cells]
    assert picture(settings) == expected


def test_a_layout_with_too_many_blocks_to_visit_is_drawn():
    sparse = {"mode": "dense"}
    assert picture({"sparse_attention": sparse, "train.seq_len": 2**25}) == ["#" * 64] * 64


def test_a_command_fails_if_its_output_is_lost():
    command = words("layout", "block_sparse.json")
    result = run("bash", "-c", '"$@" > /dev/full', "-", *command, status=1)
    assert "cannot write to standard output: No space left" in result.stderr


@pytest.mark.parametrize("command", ["train", "check", "bench"])
def test_a_length_that_cannot_fit_is_refused_by_its_setting(command):
    settings = {"train.seq_len": 5e8, "train.batch_size": 8}
    assert (
        "train.seq_len of 500000000"
        in seqweave(command, "flash.json", settings, ranks=2, status=2).stderr
    )


def test_a_ring_is_not_blamed_for_the_spelling_of_a_type():
    def plan(name, **options):
        flags = ("--json", "--ranks", 4)
        return seqweave(
            "plan", "ring.json", {"attention.type": name, "ring_size": 2}, flags=flags, **options
        )

    assert records(plan(["Flash", " flash"])) == records(plan("flash"))
    assert '"flush" is not known' in plan("flush", status=2).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_parallel_degree": 2}, 'did you mean "sequence_parallel_size"'),
        ({"sequence_parallel_size": 2}, "does not divide the job's 3 ranks"),
        ({"sequence_parallel_size": 1}, "train.batch_size 4 must be a multiple of 3"),
        ({"model.num_attention_heads": 2, "ring_size": 1}, "more than the 2 heads"),
        ({"attention.type": "flush"}, '"flush" is not known'),
        ({"attention.scale": 1e-40}, "scale must be from"),
        ({"train.data": "no-such-text"}, "no-such-text"),
        ({"model.hidden_size": 2**15, "model.num_hidden_layers": 4096}, "GB on each rank"),
    ],
)
def test_a_bad_config_is_reported_once_with_status_two(settings, message):
    result = seqweave("train", "default.json", settings, ranks=3, status=2)
    assert result.stderr.count(message) == 1
    assert result.stdout == ""


def test_an_error_on_some_ranks_ends_the_others():
    good = [PROGRAM, "train", ROOT / "configs" / "default.json"]
    bad = [PROGRAM, "train", "no-such-config.json"]
    result = run(MPIRUN, "-n", 1, *good, ":", "-n", 2, *bad, status=2)
    assert result.stderr.count("seqweave: error: ") == 1
    assert "rank 1: no-such-config.json" in result.stderr


def test_doctor_needs_no_config_and_no_mpirun():
    [result] = records(run(PROGRAM, "doctor", "--json"))
    assert result["ok"] is True
    # The build's LibTorch need not be this Python's.
    built_for = (BUILD / "python" / "torch_version.txt").read_text().strip()
    assert result["pytorch"] == built_for.partition("+")[0]
    assert run(MPIRUN, "--version").stdout.split()[3] in result["mpi"]
    assert result["gpus"] or result["why_no_gpu"]
    assert bool(result["architectures"]) == bool(result["cuda"])
    runs = {entry["type"]: entry["runs"] for entry in result["attention"]}
    assert runs.keys() == {"dense", "flash", "block_sparse"}
    assert ("tiled" in runs["flash"]) == (not result["gpus"])
    assert "all_to_all" not in result
    assert runs["flash"] in run(PROGRAM, "doctor").stdout


def test_doctor_tests_an_all_to_all_under_mpirun():
    [result] = records(seqweave("doctor", "default.json", ranks=3))
    assert result["all_to_all"]["ranks"] == 3
    assert result["all_to_all"]["transport"] == ("NCCL" if result["gpus"] else "MPI")


def test_doctor_fails_for_a_mesh_that_cannot_run_and_still_tests_the_ranks():
    [result] = records(seqweave("doctor", "default.json", {"ring_size": 8}, ranks=2, status=1))
    [problem] = result["problems"]
    assert "ring_size 8 does not divide" in problem
    assert result["all_to_all"]["ranks"] == 2


def test_doctor_fails_for_a_kernel_that_cannot_run_and_gives_the_fix():
    settings = {"attention.kernel": "hopper", "train.dtype": "float32"}
    [result] = records(seqweave("doctor", "flash.json", settings, status=1))
    [problem] = result["problems"]
    assert problem.startswith("flash cannot run: the hopper kernel")
    assert "; set " in problem


def test_usage():
    assert "layout" in run(PROGRAM, "--help").stdout
    assert "train, check, bench" in run(PROGRAM, "fly", status=2).stderr
    assert run(MPIRUN, "-n", 2, PROGRAM, "train", status=2).stderr.count("CONFIG is required") == 1


@pytest.mark.parametrize(("name", "ranks"), [("h100x8.json", 8), ("model_parallel.json", 4)])
def test_a_config_says_how_many_ranks_it_needs(name, ranks):
    assert int(seqweave("ranks", name).stdout) % ranks == 0
