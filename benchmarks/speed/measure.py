"""What one process of the benchmark does."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from threading import Barrier, Lock
from typing import Any

import accuracy
import torch
import torch._inductor.config
from cases import CACHED_LAYOUT, Case
from peers import Attend, Setup, peer
from torch import Tensor

import seqweave

# At its power limit a GPU takes a while to settle on a clock, so a contender runs without a pause
# for this long, and the first third is not counted.
TURN_SECONDS = 0.6
# A shorter run would be timed as much on the host as on the GPU.
GRAPH_SECONDS = 5e-3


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
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._times: list[tuple[float, float]] = []

    def run(self, between: Callable[[], None] = lambda: None) -> list[Tensor]:
        out = self._attend(*self._qkv)
        between()
        return [out.detach(), *torch.autograd.grad(out, self._qkv, self._grad_out)]

    def _timed(self, between: Callable[[], None]) -> None:
        if not self._graphs:
            self.run(between)
            return
        forward, backward = self._graphs
        forward.replay()
        between()
        backward.replay()

    def seconds(self) -> float:
        """Of one run, on the host's clock."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._timed(lambda: None)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def capture(self) -> None:
        """From now on, forward and backward are timed as a CUDA graph each."""
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would collect garbage and empty the cache, which slows a sweep.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            forward.capture_begin()
            out = self._attend(*self._qkv)
            forward.capture_end()
            backward.capture_begin(forward.pool())
            torch.autograd.grad(out, self._qkv, self._grad_out)
            backward.capture_end()
        self._graphs = [forward, backward]

    def take_turn(self, seconds: float = TURN_SECONDS) -> None:
        runs = max(3, round(seconds / self.seconds()))
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * runs + 1)]
        marks[0].record()
        for n in range(runs):
            self._timed(marks[2 * n + 1].record)
            marks[2 * n + 2].record()
        torch.cuda.synchronize()
        spans = [a.elapsed_time(b) for a, b in zip(marks, marks[1:], strict=False)]
        self._times += list(zip(spans[::2], spans[1::2], strict=True))[runs // 3 :]

    def time(self) -> Time:
        return Time(*map(median, zip(*self._times, strict=True)))


def random_inputs(case: Case) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in case.sizes()]


def our_attention(case: Case, tokens: int) -> Attend:
    """On Seqweave's own kernel unless the case names another: never a vendor's time as ours."""
    options: dict[str, Any] = {"kernel": "hopper"} | {
        name: torch.tensor(value, device="cuda") if isinstance(value, list) else value
        for name, value in case.options.items()
    }
    if case.mean_document:
        options["document_ids"] = case.document_ids()[None]
    if case.has_bias:
        options["bias"] = case.bias()
    if case.kept:
        options["selection"] = case.selection(tokens)
    if case.spans:
        options["seen_by"] = case.spans()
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


def warm_up(case: Case, attend: Attend) -> None:
    Contender(attend, by_heads(random_inputs(case))).seconds()


def measure_pair(case: Case, setup: Setup, compiled: Barrier, gpu: Lock) -> Result:
    with waiting_for_all(compiled):
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        attend = peer(case, setup)
        if case.is_sparse:
            warm_up(case, attend)
    with gpu:
        result = compare_with(case, setup, attend)
        torch.cuda.empty_cache()
    print(f"{case.name}, set-up {setup}: {result.ours}, peer {result.peer}", file=sys.stderr)
    return result


def measure_shapes(cases: list[Case], is_sweep: bool, compiled: Barrier, gpu: Lock) -> list[Result]:
    with waiting_for_all(compiled):
        for case in cases:
            warm_up(case, peer(case, Setup()))
    with gpu:
        results = [compare_shape(case, is_sweep) for case in cases]
        torch.cuda.empty_cache()
    return results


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
    if not case.is_planned_on_gpu:
        longer = [torch.cat([x, x[:, :128]], 1) for x in inputs]
        Contender(our_attention(case, tokens + 128), longer).seconds()
    start = time.perf_counter()
    ours = Contender(our_attention(case, tokens), inputs)
    ours.seconds()
    plan_seconds = time.perf_counter() - start - ours.seconds()

    theirs = Contender(attend, by_heads(inputs))
    error = accuracy.check(case, inputs, ours.run(), [x.transpose(1, 2) for x in theirs.run()])
    for _ in range(1 if case.is_sparse else 3):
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


def compare_shape(case: Case, is_sweep: bool) -> Result:
    """A sweep has short turns, and is checked against the peer alone."""
    inputs = random_inputs(case)
    ours = Contender(our_attention(case, case.shape[1]), inputs)
    # Our own kernel gets the same order in memory on both sides.
    is_ours = case.peer == CACHED_LAYOUT
    their_inputs = [x.transpose(1, 2) for x in inputs] if is_ours else by_heads(inputs)
    theirs = Contender(peer(case, Setup()), their_inputs)
    results = ours.run(), [x.transpose(1, 2) for x in theirs.run()]
    if is_sweep:
        error = accuracy.compare(case.name, *results, 2 * accuracy.TOLERANCE)
    else:
        error = accuracy.check(case, inputs, *results)
    if ours.seconds() < GRAPH_SECONDS:
        ours.capture()
        theirs.capture()
    # A rested card runs its first moments at a higher clock, and then for a while at a lower one.
    # So each goes first once, and the same kernel on both sides gets more turns to outvote that.
    turns = [theirs, ours, ours, theirs]
    for turn in [*turns, ours, theirs, theirs, ours, *turns] if is_ours else turns:
        turn.take_turn(TURN_SECONDS / 15 if is_sweep else TURN_SECONDS)
    print(f"{case.name}: {ours.time()}, peer {theirs.time()}", file=sys.stderr)
    card = torch.cuda.get_device_name()
    return Result(case, case.flops(), card, ours.time(), error, theirs.time())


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
