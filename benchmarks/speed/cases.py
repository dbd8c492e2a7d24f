"""The shapes and masks that are timed."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import seqweave

K = 1024
CACHED_LAYOUT = "our cached layout"

# Whether a head pairs a block of queries with a block of keys.
Rule = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, int, int, int] = (1, 32 * K, 16, 128)  # Batch, tokens, heads, head dim.
    causal: bool = False
    sparsity: dict[str, Any] | None = None
    random_share: float = 0  # With it, the layout is the caller's own: random, and the diagonal.
    rule: Rule | None = None  # The layout as a formula, which spares FlexAttention a table.
    options: dict[str, Any] = field(default_factory=dict)  # A tensor is given as a list.
    # Where these three are 0, they are as in `shape`.
    kv_heads: int = 0
    keys: int = 0
    value_dim: int = 0
    mean_document: int = 0  # With it, the sample is packed with documents of about so many tokens.
    has_bias: bool = False
    peer: str = ""  # Named for the rows of SHAPES only.
    kept: int = 0  # With it, each head's blocks of queries each select so many blocks at random.
    spans: Callable[[], Tensor] | None = None
    sees: Callable[[Tensor, Tensor], Tensor] | None = (
        None  # The spans as a formula of query and key.
    )

    def sizes(self) -> list[tuple[int, int, int, int]]:
        """Of q, k, v and the output."""
        batch, tokens, heads, dim = self.shape
        keys, kv_heads = self.keys or tokens, self.kv_heads or heads
        value_dim = self.value_dim or dim
        return [
            self.shape,
            (batch, keys, kv_heads, dim),
            (batch, keys, kv_heads, value_dim),
            (batch, tokens, heads, value_dim),
        ]

    def document_lengths(self) -> list[int]:
        tokens = self.shape[1]
        cuts = random.Random(0).sample(range(1, tokens), tokens // self.mean_document - 1)
        return [end - begin for begin, end in pairwise([0, *sorted(cuts), tokens])]

    def document_ids(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.document_lengths())).cuda()

    def bias(self) -> Tensor:
        """`[1, heads, queries, keys]`, the same on every call."""
        _, tokens, heads, _ = self.shape
        drawn = torch.Generator("cuda").manual_seed(1)
        size = (1, heads, tokens, self.keys or tokens)
        return torch.randn(size, generator=drawn, device="cuda", dtype=torch.bfloat16)

    @property
    def is_sparse(self) -> bool:
        return self.sparsity is not None or self.spans is not None

    @property
    def is_planned_on_gpu(self) -> bool:
        return self.kept > 0 or self.spans is not None

    @property
    def block(self) -> int:
        return int(self.sparsity["block"]) if self.sparsity else 0

    def layout(self, tokens: int) -> seqweave.BlockLayout | None:
        if self.sparsity is None or self.kept:
            return None
        heads = self.shape[2]
        if not self.random_share:
            return seqweave.BlockLayout.from_config(self.sparsity, heads, tokens)
        n = tokens // self.block
        drawn = torch.rand(n, n, generator=torch.Generator().manual_seed(0)) < self.random_share
        blocks = drawn | torch.eye(n, dtype=torch.bool)
        return seqweave.BlockLayout.from_dense(blocks.expand(heads, n, n), self.block)

    def selection(self, tokens: int) -> seqweave.Selection:
        n = tokens // self.block
        drawn = torch.Generator("cuda").manual_seed(2)
        scores = torch.rand(1, self.shape[2], n, n, generator=drawn, device="cuda")
        # As in real selections, no block of keys goes unchosen.
        scores.diagonal(0, 2, 3).fill_(2)
        return seqweave.Selection(scores.topk(self.kept).indices, self.block, self.block)

    def blocks(self) -> Tensor | None:
        """Bool `[heads, n, n]` on the GPU."""
        if self.kept:
            indices = self.selection(self.shape[1]).indices[0]
            heads, n, _ = indices.shape
            return indices.new_zeros(heads, n, n, dtype=torch.bool).scatter_(2, indices, True)
        layout = self.layout(self.shape[1])
        return None if layout is None else layout.to_dense().cuda()

    def flops(self) -> float:
        """Of the seven products of forward and backward, for each pair that the mask leaves."""
        batch, tokens, heads, dim = self.shape
        blocks, side = self.blocks(), self.block
        if self.mean_document:
            pairs = heads * sum(n * (n + 1) / 2 for n in self.document_lengths())
        elif self.sees:
            keys = torch.arange(tokens, device="cuda")
            pairs = heads * sum(int(self.sees(rows[:, None], keys).sum()) for rows in keys.split(K))
        elif self.keys:
            pairs = heads * tokens * self.keys
        elif blocks is None:
            reach = self.options.get("window", tokens)
            behind = tokens * reach - reach * (reach - 1) / 2
            pairs = heads * (behind if self.causal else 2 * behind - tokens)
        elif self.causal:
            diagonal = int(blocks.diagonal(0, 1, 2).sum())
            pairs = int(blocks.tril(-1).sum()) * side**2 + diagonal * side * (side + 1) / 2
        else:
            pairs = int(blocks.sum()) * side**2
        return (8.0 * dim + 6 * (self.value_dim or dim)) * batch * pairs


def fixed_rule(head: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return (row // 4 == column // 4) | (column % 4 == 3)


def per_head_rule(head: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return (row // 8 == column // 8) | (column % 8 == 7 - head % 8)


def longformer_rule(head: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return ((row - column).abs() <= 1) | (row == 0) | (column == 0)


def fixed(block: int) -> dict[str, Any]:
    return {"mode": "fixed", "block": block}


def dense(batch: int, tokens: int, heads: int, dim: int, causal: bool) -> Case:
    mask = "causal" if causal else "full"
    name = f"{mask}, {batch} x {tokens // K}K, {heads} heads of {dim}"
    return Case(name, (batch, tokens, heads, dim), causal)


PER_HEAD = fixed(16) | {
    "attention": "unidirectional",
    "num_local_blocks": 8,
    "different_layout_per_head": True,
    "num_different_global_patterns": 8,
}
BIGBIRD = {"mode": "bigbird", "block": 64, "num_random_blocks": 3}
DENSE_SHAPES = [
    (4, 8 * K, 16, 128),
    (1, 32 * K, 16, 128),
    (1, 128 * K, 4, 128),
    (1, 32 * K, 32, 64),
]

CASES = [
    Case("fixed, block 16", sparsity=fixed(16), rule=fixed_rule),
    Case("ruGPT-3, block 16", causal=True, sparsity=PER_HEAD, rule=per_head_rule),
    Case(
        "bslongformer, block 16",
        sparsity={"mode": "bslongformer", "block": 16},
        rule=longformer_rule,
    ),
    Case("bigbird, block 64", sparsity=BIGBIRD),
    Case("fixed, block 64", sparsity=fixed(64), rule=fixed_rule),
    Case("fixed, block 128", sparsity=fixed(128)),
    Case("random, block 128", sparsity={"block": 128}, random_share=0.1),
    *(dense(*shape, causal) for shape in DENSE_SHAPES for causal in (False, True)),
]


def selected(tokens: int, heads: int, block: int, kept: int) -> Case:
    name = f"selection, {tokens / K:g}K, {heads} heads, {kept} blocks of {block}"
    return Case(name, (1, tokens, heads, 128), sparsity={"block": block}, kept=kept)


PROMPT, ANSWER, FRAME, CLEAN, DIFFUSED = 8000, 3096, 1560, 16 * K, 32


def shared_prefix() -> Tensor:
    tokens = torch.arange(32 * K, device="cuda")
    in_answers = PROMPT + (tokens - PROMPT) % ANSWER
    return seqweave.masks.tree(tokens.where(tokens < PROMPT, in_answers)[None])


def sees_prefix(query: Tensor, key: Tensor) -> Tensor:
    is_own_answer = (query - PROMPT) // ANSWER == (key - PROMPT) // ANSWER
    return (key <= query) & ((key < PROMPT) | is_own_answer)


def sees_frames(query: Tensor, key: Tensor) -> Tensor:
    return key // FRAME <= query // FRAME


def sees_diffused(query: Tensor, key: Tensor) -> Tensor:
    row, column = query % CLEAN // DIFFUSED, key % CLEAN // DIFFUSED
    return ((row == column) & ((query < CLEAN) == (key < CLEAN))) | (
        (key >= CLEAN) & (column < row)
    )


SELECTIONS = [
    selected(32 * K, 16, 64, 64),
    selected(32 * K, 16, 128, 32),
    selected(75 * K, 12, 64, 150),
    selected(128 * K, 16, 128, 16),
]

# Masks that the GPU plans in each call.
CASES += [
    *(case for case in SELECTIONS if case.block == 128),
    Case("spans, shared prefix", spans=shared_prefix, sees=sees_prefix),
    Case(
        "spans, block-causal",
        spans=partial(seqweave.masks.block_causal, 32 * K, FRAME, "cuda"),
        sees=sees_frames,
    ),
    Case(
        "spans, block diffusion",
        spans=partial(seqweave.masks.block_diffusion, CLEAN, DIFFUSED, "cuda"),
        sees=sees_diffused,
    ),
]


def grouped(
    tokens: int, heads: int, kv_heads: int, dim: int, value_dim: int = 0, causal: bool = True
) -> Case:
    name = (
        f"{'causal' if causal else 'full'}, {tokens / K:g}K, "
        f"{heads}{f'/{kv_heads}' if kv_heads != heads else ''} heads "
        f"of {dim}{f'/{value_dim}' if value_dim else ''}"
    )
    shape = (1, tokens, heads, dim)
    return Case(name, shape, causal, kv_heads=kv_heads, value_dim=value_dim, peer="cuDNN")


# What one rank of a current model holds.
SHAPES = [
    *(grouped(n * K, heads, 1, 128) for heads in (4, 8) for n in (4, 8, 16, 32)),
    grouped(32 * K, 16, 16, 192, 128),
    grouped(32 * K, 8, 2, 256),
    Case(
        "packed causal, 64K, 8 heads of 256",
        (1, 64 * K, 8, 256),
        causal=True,
        mean_document=4096,
        peer="FlashAttention-2",
    ),
    replace(grouped(16 * K, 4, 4, 512), peer="memory-efficient"),
    Case("full, 75,600 on 512, 12 heads of 128", (1, 75600, 12, 128), keys=512, peer="cuDNN"),
    Case("full, 8K, 16 heads of 128, bias", (1, 8 * K, 16, 128), has_bias=True, peer="SDPA"),
    *(replace(case, peer=CACHED_LAYOUT) for case in SELECTIONS),
]


def sweep(count: int) -> list[Case]:
    """Random shapes for the default kernel. Each takes at most about a tenth of a second."""
    draw = random.Random(0)
    dims = [(64, 0), (80, 0), (96, 0), (128, 0), (128, 0), (192, 128), (256, 0)]
    cases: dict[str, Case] = {}
    while len(cases) < count:
        heads = round(2 ** draw.uniform(0, 6))
        kv_heads = draw.choice([n for n in range(1, heads + 1) if heads % n == 0])
        tokens = round(2 ** draw.uniform(0, 7) * 4) * K // 4
        case = grouped(tokens, heads, kv_heads, *draw.choice(dims), causal=draw.random() < 0.7)
        if case.flops() < 6e13:
            cases[case.name] = replace(case, options={"kernel": None})
    return list(cases.values())


# These have no peer.
VARIANTS = [
    *(
        Case(f"causal, {name}", causal=True, options=options)
        for name, options in {
            "deterministic": {"deterministic": True},
            "sinks": {"sinks": [1.0] * 16},
            "ALiBi": {"alibi_slopes": [2 ** (-head / 2) for head in range(1, 17)]},
            "softcap 50": {"softcap": 50.0},
            "dropout 0.1": {"dropout": 0.1, "dropout_seed": [1]},
            "window 4096": {"window": 4096},
            "`cudnn` kernel": {"kernel": "cudnn"},
            "`flash_attention` kernel": {"kernel": "flash_attention"},
            "`portable` kernel": {"kernel": "portable"},
        }.items()
    ),
    *(
        Case(f"fixed, block {block}, {name}", sparsity=fixed(block), options=options)
        for block, name, options in [
            (16, "deterministic", {"deterministic": True}),
            (16, "`portable` kernel", {"kernel": "portable"}),
            (64, "`portable` kernel", {"kernel": "portable"}),
        ]
    ),
]
