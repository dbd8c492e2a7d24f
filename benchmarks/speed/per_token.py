"""The rows in which each token has its own choice of key blocks. All are causal."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import accuracy
import report
import torch
from cases import Case, K
from measure import TURN_SECONDS, Contender, random_inputs
from peers import Attend
from torch import Tensor

import seqweave

DIM = 128
NSA, DENSE = "flash-linear-attention's NSA", "our dense causal attention"
CHECKED_QUERIES = 128


@dataclass(frozen=True)
class Row:
    tokens: int
    heads: int
    kv_heads: int
    kept: int
    block: int
    choice: str  # "random" or "skewed", for each KV head, or "TopK".
    peer: str = ""

    @property
    def name(self) -> str:
        return (
            f"by token, {self.tokens // K}K, {self.heads}/{self.kv_heads} heads, "
            f"{self.kept} blocks of {self.block}, {self.choice}"
        )


RANDOM = Row(64 * K, 64, 4, 16, 64, "random", NSA)
TOP_K = Row(128 * K, 16, 16, 8, 128, "TopK", DENSE)
# Ten times the length has fewer heads, so that it fits in memory.
ROWS = [
    RANDOM,
    replace(RANDOM, choice="skewed"),
    replace(RANDOM, tokens=640 * K, heads=16, kv_heads=1, peer=""),
    TOP_K,
    replace(TOP_K, tokens=1280 * K, heads=2, kv_heads=2, peer=""),
]


def drawn_indices(row: Row) -> Tensor:
    """A token's own block, and one from each of equal stretches of the blocks before it.

    In a skewed choice all tokens take the first four blocks, and the four up to their own.
    """
    own = torch.arange(row.tokens, device="cuda")[:, None] // row.block
    first, last = (4, 4) if row.choice == "skewed" else (0, 1)
    free = row.kept - first - last
    edges = first + (own + 1 - last - first) * torch.arange(free + 1, device="cuda") // free
    drawn = torch.Generator("cuda").manual_seed(3)
    shares = torch.rand(1, row.kv_heads, row.tokens, free, generator=drawn, device="cuda")
    columns = torch.arange(row.kept, device="cuda")
    indices = columns.where(columns < first, own + columns + 1 - row.kept)
    indices = indices.repeat(1, row.kv_heads, 1, 1)
    indices[..., first : first + free] = edges[:, :-1] + (shares * edges.diff()).long()
    return indices.where(own >= row.kept, columns.where(columns <= own, -1)).int()


def chosen_indices(row: Row, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    indices: Tensor = torch.ops.seqweave._top_k(q, k, v, True, top_k=[row.kept, 1, row.block])
    return indices


def flops(row: Row, indices: Tensor) -> float:
    tokens = torch.arange(row.tokens, device="cuda", dtype=torch.int32)[:, None]
    keys = (tokens + 1 - indices * row.block).clamp(0, row.block).where(indices >= 0, 0)
    return 14.0 * DIM * int(keys.sum()) * row.heads / indices.shape[1]


def check(row: Row, attend: Attend, inputs: list[Tensor], indices: Tensor) -> float:
    """The error against float64, if only a sample of the last head's queries has a gradient."""
    queries = torch.linspace(0, row.tokens - 1, CHECKED_QUERIES, device="cuda").long()
    grad_out = torch.zeros_like(inputs[3])
    grad_out[0, queries, -1] = inputs[3][0, queries, -1]
    ours = [x[0, :, -1] for x in Contender(attend, [*inputs[:3], grad_out]).run()]

    q, k, v = (x[0, :, -1].double().requires_grad_() for x in inputs[:3])
    keys = indices[0, -1, queries, :, None] * row.block + torch.arange(row.block, device="cuda")
    keys = keys.flatten(1)
    scores = (k[keys] @ q[queries, :, None]).squeeze(2) * DIM**-0.5
    weights = scores.masked_fill((keys < 0) | (keys > queries[:, None]), -torch.inf).softmax(1)
    out = (weights[:, None] @ v[keys]).squeeze(1)
    exact = [out.detach(), *torch.autograd.grad(out, (q, k, v), grad_out[0, queries, -1].double())]

    ours[0] = ours[0][queries]
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)])
    if not errors.max() < accuracy.TOLERANCE:
        raise ArithmeticError(f"{row.name}: {accuracy.NAMES} are off by {errors.tolist()}")
    return float(errors.max())


def peer(row: Row, indices: Tensor) -> Attend | None:
    if row.peer == DENSE:
        return partial(seqweave.attention, causal=True, kernel="hopper")
    if row.peer != NSA or find_spec("fla") is None:
        return None
    from fla.ops.nsa import parallel_nsa

    by_tokens = indices.transpose(1, 2).contiguous()
    return partial(
        parallel_nsa, block_indices=by_tokens, block_counts=row.kept, block_size=row.block
    )


def choosing_milliseconds(row: Row, inputs: list[Tensor]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first keeps the GPU busy while the host starts the second.
    for mark in (start, end):
        chosen_indices(row, *inputs[:3])
        mark.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def measure(row: Row, seconds: float = TURN_SECONDS) -> list[str]:
    inputs = random_inputs(Case(row.name, (1, row.tokens, row.heads, DIM), kv_heads=row.kv_heads))
    chooses = row.choice == "TopK"
    indices = chosen_indices(row, *inputs[:3]) if chooses else drawn_indices(row)
    rule = seqweave.TopK(row.kept, 1, row.block)
    selection = rule if chooses else seqweave.Selection(indices, 1, row.block)
    attend = partial(seqweave.attention, causal=True, selection=selection, kernel="hopper")
    error = check(row, attend, inputs, indices)

    ours = Contender(attend, inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = ours.run()
    scratch = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)
    ours.take_turn(seconds)

    against = ["", "", ""]
    if their_attention := peer(row, indices):
        theirs = Contender(their_attention, inputs)
        if row.peer == NSA:
            accuracy.compare(row.name, results, theirs.run(), 2 * accuracy.TOLERANCE)
        theirs.take_turn(seconds)
        speed_up = theirs.time().total / ours.time().total
        against = [row.peer, report.split(theirs.time()), f"{speed_up:.2f}"]

    choosing = choosing_milliseconds(row, inputs) if chooses else 0
    line = [
        row.name,
        report.split(ours.time()),
        f"{choosing:.2f}" if chooses else "",
        f"{flops(row, indices) / (ours.time().total - choosing) * 1e-9:.0f}",
        f"{scratch / 2**20:.0f}",
        f"{error:.1e}",
        *against,
    ]
    print(*line, sep=" | ", file=sys.stderr)
    return line


def table(rows: list[Row]) -> str:
    ours = ["Seqweave ms", "Of that, choosing", "TFLOP/s of the rest", "Scratch MiB", "Error"]
    header = ["Selection by token", *ours, "Peer", "Peer ms", "Speed-up"]
    return report.table(header, [measure(row) for row in rows])
