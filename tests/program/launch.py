"""Starts the seqweave program as its users do."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PROGRAM = BUILD / "seqweave"
MPIRUN = ROOT / "scripts" / "mpirun"


def run(*command, status=0, **options):
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=900, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def seqweave(command, config, settings=None, *, ranks=None, flags=("--json",), status=0):
    words = [PROGRAM, command, ROOT / "configs" / config, *flags]
    for key, value in (settings or {}).items():
        words += ["--set", f"{key}={json.dumps(value, default=os.fspath)}"]
    return run(*([MPIRUN, "-n", ranks] if ranks else []), *words, status=status)


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]
