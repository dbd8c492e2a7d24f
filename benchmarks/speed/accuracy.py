"""Whether what is timed is right. Results are out, dq, dk and dv: `[batch, tokens, heads, dim]`."""

import torch
from cases import Case
from torch import Tensor

# For the worst 16 tokens of a head. Rounding to bfloat16 gives about 3e-3 on average.
TOLERANCE = 1e-2
NAMES = ("out", "dq", "dk", "dv")
ROWS_AT_ONCE = 1024


def weights(case: Case, scores: Tensor, queries: Tensor, blocks: Tensor | None) -> Tensor:
    """Of the last head."""
    options = case.options
    keys = torch.arange(scores.shape[1], device=scores.device)
    if "softcap" in options:
        scores = options["softcap"] * (scores / options["softcap"]).tanh()
    if "alibi_slopes" in options:
        scores = scores - options["alibi_slopes"][-1] * (keys - queries[:, None]).abs().double()
    if "window" in options:
        scores = scores.masked_fill(
            (keys - queries[:, None]).abs() >= options["window"], -torch.inf
        )
    if case.causal:
        scores = scores.masked_fill(keys > queries[:, None], -torch.inf)
    if blocks is not None:
        paired = blocks[-1][queries // case.block][:, keys // case.block]
        scores = scores.masked_fill(~paired, -torch.inf)
    if "sinks" not in options:
        return scores.softmax(-1)
    sink = scores.new_full((len(queries), 1), options["sinks"][-1])
    return torch.cat([scores, sink], 1).softmax(-1)[:, :-1]


def float64_last_head(case: Case, inputs: list[Tensor]) -> list[Tensor]:
    """The results of the last head of the last sample, from the plain formula."""
    q, k, v, grad_out = (x[-1, :, -1].detach().double() for x in inputs)
    for x in (q, k, v):
        x.requires_grad_()
    blocks = case.blocks()
    parts = []
    for queries in torch.arange(len(q), device=q.device).split(ROWS_AT_ONCE):
        out = weights(case, (q[queries] * q.shape[1] ** -0.5) @ k.T, queries, blocks) @ v
        out.backward(grad_out[queries])
        parts.append(out.detach())
    return [x[None, :, None] for x in (torch.cat(parts), q.grad, k.grad, v.grad)]


def compare(what: str, actual: list[Tensor], expected: list[Tensor], tolerance: float) -> float:
    """Returns the largest relative error of any 16 tokens of a head, or raises.

    A norm over all tokens would hide a wrong global row, which is small beside the others.
    """
    worst = 0.0
    for name, mine, theirs in zip(NAMES, actual, expected, strict=True):
        slots = (mine.float() - theirs.float()).unflatten(1, (-1, 16))
        sizes = theirs.float().unflatten(1, (-1, 16)).norm(dim=(2, 4))
        error = float((slots.norm(dim=(2, 4)) / sizes).max())
        if not error < tolerance:
            raise ArithmeticError(f"{what}: {name} is off by {error:.1e}")
        worst = max(worst, error)
    return worst


def check(case: Case, inputs: list[Tensor], ours: list[Tensor], theirs: list[Tensor]) -> float:
    """Compares all heads with another kernel's, and one with float64, whose error it returns."""
    difference = compare(f"{case.name}, against another kernel", ours, theirs, 2 * TOLERANCE)
    if "dropout" in case.options:
        return difference
    last_head = [x[-1:, :, -1:] for x in ours]
    exact = float64_last_head(case, inputs)
    return compare(f"{case.name}, against float64", last_head, exact, TOLERANCE)
