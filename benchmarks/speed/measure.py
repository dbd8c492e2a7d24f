"""What one process of the benchmark does."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from threading import Barrier, Lock

import accuracy
import torch
import torch._inductor.config
from cases import Case
from peers import Attend, Setup, peer
from torch import Tensor

import seqweave

# At its power limit a GPU takes a while to settle on a clock, so a contender runs without a pause
# for this long, and the first third is not counted.
TURN_SECONDS = 0.6


@dataclass(frozen=True)
class Time:
    """Medians, in milliseconds."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


@dataclass(frozen=True)
class Result:
    case: Case
    flops: float
    card: str
    ours: Time
    error: float
    peer: Time | None = None
    setup: str = ""
    plan_milliseconds: float = 0


class Contender:
    def __init__(self, attend: Attend, inputs: list[Tensor]) -> None:
        self._attend = attend
        self._qkv = [x.detach().requires_grad_() for x in inputs[:3]]
        self._grad_out = inputs[3]
        self._times: list[tuple[float, float]] = []

    def run(self, between: Callable[[], None] = lambda: None) -> list[Tensor]:
        out = self._attend(*self._qkv)
        between()
        return [out.detach(), *torch.autograd.grad(out, self._qkv, self._grad_out)]

    def seconds(self) -> float:
        """Of one run, on the host's clock."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def take_turn(self) -> None:
        runs = max(3, round(TURN_SECONDS / self.seconds()))
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * runs + 1)]
        marks[0].record()
        for n in range(runs):
            self.run(marks[2 * n + 1].record)
            marks[2 * n + 2].record()
        torch.cuda.synchronize()
        spans = [a.elapsed_time(b) for a, b in zip(marks, marks[1:], strict=False)]
        self._times += list(zip(spans[::2], spans[1::2], strict=True))[runs // 3 :]

    def time(self) -> Time:
        return Time(*map(median, zip(*self._times, strict=True)))


def random_inputs(case: Case) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(case.shape, device="cuda", dtype=torch.bfloat16) for _ in range(4)]


def our_attention(case: Case, tokens: int) -> Attend:
    """On Seqweave's own kernel unless the case names another: never a vendor's time as ours."""
    options = {"kernel": "hopper"} | {
        name: torch.tensor(value, device="cuda") if isinstance(value, list) else value
        for name, value in case.options.items()
    }
    return partial(seqweave.attention, causal=case.causal, layout=case.layout(tokens), **options)


@contextmanager
def waiting_for_all(compiled: Barrier) -> Iterator[None]:
    """A process that fails still arrives, so that the others finish and its error is shown."""
    try:
        yield
    finally:
        torch.cuda.empty_cache()
        compiled.wait()


def by_heads(inputs: list[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in inputs]


def measure_pair(case: Case, setup: Setup, compiled: Barrier, gpu: Lock) -> Result:
    with waiting_for_all(compiled):
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        attend = peer(case, setup)
        if case.sparsity:
            Contender(attend, by_heads(random_inputs(case))).seconds()
    with gpu:
        result = compare_with(case, setup, attend)
        torch.cuda.empty_cache()
    print(f"{case.name}, set-up {setup}: {result.ours}, peer {result.peer}", file=sys.stderr)
    return result


def measure_variants(cases: list[Case], compiled: Barrier, gpu: Lock) -> list[Result]:
    with waiting_for_all(compiled):
        torch.cuda.init()
    with gpu:
        results = [time_alone(case) for case in cases]
        torch.cuda.empty_cache()
    return results


def compare_with(case: Case, setup: Setup, attend: Attend) -> Result:
    tokens = case.shape[1]
    inputs = random_inputs(case)
    # A longer call loads the kernels and fills the allocator, so that the next one's extra time is
    # that of its layout and plans.
    longer = [torch.cat([x, x[:, :128]], 1) for x in inputs]
    Contender(our_attention(case, tokens + 128), longer).seconds()
    start = time.perf_counter()
    ours = Contender(our_attention(case, tokens), inputs)
    ours.seconds()
    plan_seconds = time.perf_counter() - start - ours.seconds()

    theirs = Contender(attend, by_heads(inputs))
    error = accuracy.check(case, inputs, ours.run(), [x.transpose(1, 2) for x in theirs.run()])
    for _ in range(1 if case.sparsity else 3):
        theirs.take_turn()
        ours.take_turn()
    return Result(
        case,
        case.flops(),
        torch.cuda.get_device_name(),
        ours.time(),
        error,
        theirs.time(),
        str(setup),
        1e3 * plan_seconds,
    )


def time_alone(case: Case) -> Result:
    inputs = random_inputs(case)
    attend = our_attention(case, case.shape[1])
    ours = Contender(attend, inputs)
    other = "hopper" if "kernel" in case.options else "portable"
    error = accuracy.check(
        case, inputs, ours.run(), Contender(partial(attend, kernel=other), inputs).run()
    )
    ours.take_turn()
    return Result(case, case.flops(), torch.cuda.get_device_name(), ours.time(), error)
