"""Starts the seqweave program as its users do."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PROGRAM = BUILD / "seqweave"
DRIVERS = BUILD / "tests"
MPIRUN = ROOT / "scripts" / "mpirun"


def run(*command, status=0, **options):
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=900, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def overrides(settings):
    return [
        word
        for key, value in (settings or {}).items()
        for word in ["--set", f"{key}={json.dumps(value, default=os.fspath)}"]
    ]


def words(command, config, settings=None, *, ranks=None, flags=("--json",)):
    launcher = [MPIRUN, "-n", ranks] if ranks else []
    return [*launcher, PROGRAM, command, ROOT / "configs" / config, *flags, *overrides(settings)]


def seqweave(command, config, settings=None, *, status=0, **options):
    return run(*words(command, config, settings, **options), status=status)


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def column(steps, key):
    return [step[key] for step in steps]
