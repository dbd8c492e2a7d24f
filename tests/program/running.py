"""A job that a test watches and disturbs while it runs."""

import contextlib
import json
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path

PATIENCE = 120


def wait_until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.002)


def heed_signals():
    """A shell's background jobs and nohup hand these on as ignored."""
    for number in [signal.SIGINT, signal.SIGHUP]:
        signal.signal(number, signal.SIG_DFL)


class Running:
    """Every process of the job inherits a mark, by which it is found even as an orphan."""

    def __init__(self, command, folder):
        self.mark = uuid.uuid4().hex
        self.out, self.err = folder / f"{self.mark}.out", folder / f"{self.mark}.err"
        with self.out.open("w") as out, self.err.open("w") as err:
            self.launcher = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=os.environ | {"SEQWEAVE_TEST_JOB": self.mark},
                start_new_session=True,
                preexec_fn=heed_signals,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.stderr)  # pytest shows it if the test fails.

    @property
    def stderr(self):
        return self.err.read_text()

    @property
    def lines(self):
        return self.out.read_text().split("\n")[:-1]

    @property
    def steps(self):
        return [json.loads(line) for line in self.lines]

    def processes(self):
        """The environment of each living process of the job, by its id."""
        found = {}
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                variables = file.read_bytes().split(b"\0")
                if f"SEQWEAVE_TEST_JOB={self.mark}".encode() in variables:
                    found[int(file.parent.name)] = variables
        return found

    def pid_of(self, rank):
        wanted = f"OMPI_COMM_WORLD_RANK={rank}".encode()
        [pid] = [pid for pid, variables in self.processes().items() if wanted in variables]
        return pid

    def wait_for_lines(self, count):
        wait_until(lambda: len(self.lines) >= count or self.launcher.poll() is not None, "output")
        assert len(self.lines) >= count, self.stderr

    def wait_for_line(self, line):
        wait_until(lambda: line in self.lines or self.launcher.poll() is not None, repr(line))
        assert line in self.lines, self.stderr

    def wait_for_message(self, text, count):
        wait_until(lambda: self.stderr.count(text) >= count, repr(text))

    def finish(self, within=PATIENCE):
        """Returns the exit status, when no process of the job is left."""
        start = time.monotonic()
        status = self.launcher.wait(within)
        wait_until(lambda: not self.processes(), "the ranks", within - (time.monotonic() - start))
        print(f"the job ended {time.monotonic() - start:.1f} s later with status {status}")
        return status

    def kill(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.launcher.wait()
