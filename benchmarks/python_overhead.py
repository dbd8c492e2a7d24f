"""Times a call of seqweave.attention and the same call from C++, in turns within one process.

The problems are so small that the host sets the time. Build with SEQWEAVE_TESTS first.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import seqweave

LIBRARY = Path(__file__).resolve().parents[1] / "build" / "benchmarks" / "libpython_overhead.so"
CALLS = 200
ROUNDS = 51


def from_python(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, calls: int) -> None:
    for _ in range(calls):
        seqweave.attention(q, k, v, causal=True)


def microseconds(loop: Callable[..., None], heads: torch.Tensor) -> float:
    if heads.is_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    loop(heads, heads, heads, CALLS)
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    torch.ops.load_library(str(LIBRARY))
    torch.set_num_threads(1)
    from_cpp = torch.ops.seqweave_benchmark.attend_repeatedly
    problems = [("cpu", 0), ("cpu", 1)] + ([("cuda", 128)] if torch.cuda.is_available() else [])
    print("device  tokens  autograd  C++ (us)  Python (us)  added (us)")
    for device, tokens in problems:
        for autograd in (False, True):
            heads = torch.randn(1, tokens, 2, 64, device=device).bfloat16().requires_grad_(autograd)
            rounds = [
                (microseconds(from_cpp, heads), microseconds(from_python, heads))
                for _ in range(ROUNDS)
            ]
            cpp, python = map(statistics.median, zip(*rounds, strict=True))
            added = statistics.median(slower - faster for faster, slower in rounds)
            print(
                f"{device:6}  {tokens:6}  {autograd!s:8}  {cpp:8.1f}  {python:11.1f}  {added:10.1f}"
            )


if __name__ == "__main__":
    main()
