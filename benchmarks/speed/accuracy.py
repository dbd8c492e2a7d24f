"""Whether what is timed is right. Results are out, dq, dk and dv: `[batch, tokens, heads, dim]`."""

from itertools import product

import torch
from cases import Case
from torch import Tensor

# For the worst 16 tokens of a head. Rounding to bfloat16 gives about 3e-3 on average.
TOLERANCE = 1e-2
NAMES = ("out", "dq", "dk", "dv")
ROWS_AT_ONCE = 1024


def weights(case: Case, scores: Tensor, queries: Tensor, blocks: Tensor | None) -> Tensor:
    """Options that are per head are the last head's."""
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
    if case.mean_document:
        ids = case.document_ids()
        scores = scores.masked_fill(ids != ids[queries, None], -torch.inf)
    if case.sees:
        scores = scores.masked_fill(~case.sees(queries[:, None], keys), -torch.inf)
    if blocks is not None:
        paired = blocks[-1][queries // case.block][:, keys // case.block]
        scores = scores.masked_fill(~paired, -torch.inf)
    if "sinks" not in options:
        return scores.softmax(-1)
    sink = scores.new_full((len(queries), 1), options["sinks"][-1])
    return torch.cat([scores, sink], 1).softmax(-1)[:, :-1]


def float64_last_group(case: Case, inputs: list[Tensor]) -> list[Tensor]:
    """The results of the last sample's last KV head and its query heads, from the plain formula."""
    group = inputs[0].shape[2] // inputs[1].shape[2]
    q, k, v, grad_out = (
        x[-1, :, -heads:].detach().double()
        for x, heads in zip(inputs, (group, 1, 1, group), strict=True)
    )
    for x in (q, k, v):
        x.requires_grad_()
    blocks = case.blocks()
    bias = case.bias()[0, -group:] if case.has_bias else None
    out = torch.empty_like(grad_out)
    rows = torch.arange(len(q), device=q.device).split(ROWS_AT_ONCE)
    for head, queries in product(range(group), rows):
        scores = (q[queries, head] * q.shape[2] ** -0.5) @ k[:, 0].T
        if bias is not None:
            scores = scores + bias[head, queries]
        part = weights(case, scores, queries, blocks) @ v[:, 0]
        part.backward(grad_out[queries, head])
        out[queries, head] = part.detach()
    return [x[None] for x in (out, q.grad, k.grad, v.grad)]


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
    """Compares all heads with another kernel's, and returns a group's error against float64."""
    difference = compare(f"{case.name}, against another kernel", ours, theirs, 2 * TOLERANCE)
    if "dropout" in case.options:
        return difference
    exact = float64_last_group(case, inputs)
    last_group = [x[-1:, :, -like.shape[2] :] for x, like in zip(ours, exact, strict=True)]
    return compare(f"{case.name}, against float64", last_group, exact, TOLERANCE)
