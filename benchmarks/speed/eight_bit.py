"""The forward with 8-bit products: its time, quantisation included, and its error."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cases import Case, K
from measure import Contender, by_heads, random_inputs
from peers import Setup, peer
from report import table
from torch import Tensor

import seqweave

# Of the whole output. Rounding the weights and the values to E4M3 gives 0.035.
TOLERANCE = 0.04
VIDEO = (1, 75600, 5, 128)
TIMED = [
    Case("8-bit, full, 75,600, 5 heads of 128", VIDEO),
    Case("8-bit, full, 32K, 16 heads of 128"),
    Case(
        "8-bit, TopK of an eighth, 75,600, 5 heads of 128",
        VIDEO,
        options={"selection": seqweave.TopK(74, 128, 128)},
    ),
    Case("8-bit, causal, 32K, 16 heads of 128", causal=True),
    Case("8-bit, full, 4 x 4K, 16 heads of 128", (4, 4 * K, 16, 128)),
    Case("8-bit, full, 32K, 32 heads of 64", (1, 32 * K, 32, 64)),
]
ERRORS = "8-bit error"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.double().norm())


class ForwardOnly(Contender):
    @torch.no_grad()
    def run(self, between: Callable[[], None] = lambda: None) -> list[Tensor]:
        out = self._attend(*self._qkv)
        between()
        return [out]


def timed_row(case: Case) -> list[str]:
    """cuDNN has no selection, so it attends to all keys."""
    inputs = random_inputs(case)
    attend = partial(seqweave.attention, causal=case.causal, kernel="hopper", **case.options)
    cudnn = ForwardOnly(peer(case, Setup()), by_heads(inputs))
    sixteen = ForwardOnly(attend, inputs)
    eight = ForwardOnly(partial(attend, precision="8bit"), inputs)
    error = relative_error(*eight.run(), *sixteen.run())
    if not error < TOLERANCE:
        raise ArithmeticError(f"{case.name}: off by {error:.1e}")
    cudnn.run()  # Its first call makes a plan.
    for contender in (cudnn, sixteen, eight):
        contender.take_turn()
    times = [contender.time().forward for contender in (cudnn, sixteen, eight)]
    speed_up = times[0] / times[2]
    return [case.name, *(f"{time:.2f}" for time in times), f"{speed_up:.2f}", f"{error:.3f}"]


def error_row(name: str, qkv: list[Tensor], causal: bool = False) -> list[str]:
    q, k, v = by_heads([x.double() for x in qkv])
    scores = q @ k.mT * q.shape[3] ** -0.5
    if causal:
        scores += torch.full_like(scores[0, 0], -torch.inf).triu(1)
    exact = (scores.softmax(-1) @ v).transpose(1, 2)
    attend = partial(seqweave.attention, *qkv, causal=causal, kernel="hopper")
    errors = [relative_error(out, exact) for out in (attend(), attend(precision="8bit"))]
    return [name, *(f"{error:.4f}" for error in errors)]


def error_rows(heads: Path | None) -> list[list[str]]:
    def gaussian(keys: int, dim: int = 128) -> list[Tensor]:
        return random_inputs(Case("", (1, 512, 4, dim), keys=keys))[:3]

    q, k, v = gaussian(4 * K)
    offsets = 10 * torch.randn_like(k[:, :1])
    spreads = torch.ones_like(offsets)
    spreads[..., 5::32] = 8
    captured = torch.load(heads, "cuda", weights_only=True) if heads else {}
    return [
        error_row("Gaussian, 4K keys", [q, k, v]),
        error_row("Gaussian, 4K keys, head dim 64", gaussian(4 * K, 64)),
        error_row("Gaussian, 128K keys", gaussian(128 * K)),
        error_row("Offsets of 10 in k", [q, k + offsets, v]),
        error_row("The same, and 4 columns of k times 8", [q, k * spreads + offsets, v]),
        *(error_row(name, qkv, causal=True) for name, qkv in captured.items()),
    ]


def matches(only: str) -> bool:
    return any(re.search(only, name) for name in [ERRORS, *(case.name for case in TIMED)])


def tables(only: str, heads: Path | None) -> str:
    """Of the rows whose names match."""
    parts = [
        table(
            ["Forward", "cuDNN ms", "16-bit ms", "8-bit ms", "Speed-up", "Difference"],
            [timed_row(case) for case in TIMED if re.search(only, case.name)],
        ),
        table(
            ["Inputs", "16-bit error", ERRORS], error_rows(heads) if re.search(only, ERRORS) else []
        ),
    ]
    return "".join(f"\n{part}" for part in parts if part)
