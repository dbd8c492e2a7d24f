"""Checks Seqweave's kernels, times them beside their peers, and writes the tables and a chart.

Each set-up of a peer gets a process, because FlexAttention takes long to compile. When all of a
wave have compiled, they take the GPU one at a time.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from threading import Barrier, Lock
from typing import TypeVar

import eight_bit
import per_token
import report
from cases import CASES, SHAPES, VARIANTS, Case, sweep
from measure import measure_pair, measure_shapes, measure_variants
from peers import Setup, setups

# A process holds 1.5 GB of the GPU's memory while it waits, and up to 3 GB while it compiles.
PROCESSES = 16
SWEEP_JOBS = 8

T = TypeVar("T")


def run_in_waves(jobs: Sequence[Callable[[Barrier, Lock], T]]) -> list[T]:
    context = multiprocessing.get_context("spawn")
    results: list[T] = []
    for first in range(0, len(jobs), PROCESSES):
        wave = jobs[first : first + PROCESSES]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            compiled, gpu = manager.Barrier(len(wave)), manager.Lock()
            futures = [pool.submit(job, compiled, gpu) for job in wave]
            results += [future.result() for future in futures]
    return results


def measure_all(
    pairs: list[tuple[Case, Setup]], variants: list[Case], shapes: list[Case], swept: list[Case]
) -> tuple[list[report.Row], str]:
    rows = report.best_setups(run_in_waves([partial(measure_pair, *pair) for pair in pairs]))
    # cuDNN compiles for each shape.
    shares = [swept[first::SWEEP_JOBS] for first in range(min(SWEEP_JOBS, len(swept)))]
    alone, shaped, *sweeps = run_in_waves(
        [
            partial(measure_variants, variants),
            partial(measure_shapes, shapes, False),
            *(partial(measure_shapes, share, True) for share in shares),
        ]
    )
    return rows, report.tables(rows, shaped, alone, list(chain(*sweeps)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/speed", description=__doc__)
    parser.add_argument("folder", type=Path, help="where speed.md and speed.svg go")
    parser.add_argument("--only", default="", help="a regular expression for the names of rows")
    parser.add_argument(
        "--sweep", type=int, default=0, metavar="N", help="also time N random shapes beside cuDNN"
    )
    parser.add_argument(
        "--heads",
        type=Path,
        help="a file from capture_heads.py, for the 8-bit error on real inputs",
    )
    arguments = parser.parse_args()
    pairs = [
        (case, setup)
        for case in CASES
        if re.search(arguments.only, case.name)
        for setup in setups(case)
    ]
    variants = [case for case in VARIANTS if re.search(arguments.only, case.name)]
    shapes = [case for case in SHAPES if re.search(arguments.only, case.name)]
    swept = sweep(arguments.sweep)
    has_training_rows = bool(pairs or variants or shapes or swept)
    by_token = [row for row in per_token.ROWS if re.search(arguments.only, row.name)]
    if not (has_training_rows or by_token or eight_bit.matches(arguments.only)):
        parser.error(f"no row matches {arguments.only!r}")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    rows, tables = measure_all(pairs, variants, shapes, swept) if has_training_rows else ([], "")
    if by_token:
        tables += "\n" + per_token.table(by_token)
    tables += eight_bit.tables(arguments.only, arguments.heads)
    print(tables)
    (arguments.folder / "speed.md").write_text(tables)
    if rows:
        report.chart(rows, arguments.folder / "speed.svg")


if __name__ == "__main__":
    main()
