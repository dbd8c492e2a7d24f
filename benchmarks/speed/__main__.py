"""Checks Seqweave's kernels, times them beside their peers, and writes the tables and a chart.

Each set-up of a peer gets a process, because FlexAttention takes long to compile. When all have
compiled, they take the GPU one at a time.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import eight_bit
import per_token
import report
from cases import CASES, SHAPES, VARIANTS, Case, sweep
from measure import measure_pair, measure_shapes, measure_variants
from peers import Setup, setups

SWEEP_JOBS = 8


def measure_all(
    pairs: list[tuple[Case, Setup]], variants: list[Case], shapes: list[Case], swept: list[Case]
) -> tuple[list[report.Row], str]:
    context = multiprocessing.get_context("spawn")
    # cuDNN compiles for each shape.
    shares = [swept[first::SWEEP_JOBS] for first in range(min(SWEEP_JOBS, len(swept)))]
    jobs = len(pairs) + len(shares) + 2
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        compiled, gpu = manager.Barrier(jobs), manager.Lock()
        paired = [pool.submit(measure_pair, *pair, compiled, gpu) for pair in pairs]
        alone = pool.submit(measure_variants, variants, compiled, gpu)
        shaped = pool.submit(measure_shapes, shapes, False, compiled, gpu)
        sweeps = [pool.submit(measure_shapes, share, True, compiled, gpu) for share in shares]
        rows = report.best_setups([future.result() for future in paired])
        random_shapes = [result for future in sweeps for result in future.result()]
        return rows, report.tables(rows, shaped.result(), alone.result(), random_shapes)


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
