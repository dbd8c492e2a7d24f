"""Checks Seqweave's kernels, times them beside their peers, and writes the tables and a chart.

Each set-up of a peer gets a process, because FlexAttention takes long to compile. When all have
compiled, they take the GPU one at a time.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import report
from cases import CASES, VARIANTS
from measure import measure_pair, measure_variants
from peers import setups


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/speed", description=__doc__)
    parser.add_argument("folder", type=Path, help="where speed.md and speed.svg go")
    parser.add_argument("--only", default="", help="a regular expression for the names of rows")
    arguments = parser.parse_args()
    pairs = [
        (case, setup)
        for case in CASES
        if re.search(arguments.only, case.name)
        for setup in setups(case)
    ]
    variants = [case for case in VARIANTS if re.search(arguments.only, case.name)]
    if not pairs and not variants:
        parser.error(f"no row matches {arguments.only!r}")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    context = multiprocessing.get_context("spawn")
    jobs = len(pairs) + 1
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        compiled, gpu = manager.Barrier(jobs), manager.Lock()
        paired = [pool.submit(measure_pair, *pair, compiled, gpu) for pair in pairs]
        alone = pool.submit(measure_variants, variants, compiled, gpu)
        rows = report.best_setups([future.result() for future in paired])
        tables = report.tables(rows, alone.result())
    print(tables)
    (arguments.folder / "speed.md").write_text(tables)
    if rows:
        report.chart(rows, arguments.folder / "speed.svg")


if __name__ == "__main__":
    main()
