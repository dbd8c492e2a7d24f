from launch import BUILD, MPIRUN, ROOT, run


def test_the_plugin_example_builds_and_runs_against_the_installed_tree(tmp_path):
    prefix, build, example = tmp_path / "prefix", tmp_path / "build", ROOT / "examples" / "plugin"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    strict = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run("cmake", "-S", example, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", strict)
    run("cmake", "--build", build)
    result = run(MPIRUN, "-n", 4, build / "alibi", example / "alibi.json")
    assert "alibi on groups of 2" in result.stdout
    assert "train" in run(prefix / "bin" / "seqweave", "--help").stdout
