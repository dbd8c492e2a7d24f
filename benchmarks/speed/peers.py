"""The other libraries' kernels, as functions of `[batch, heads, tokens, dim]` tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from cases import CACHED_LAYOUT, Case
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import seqweave

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
DEFAULT_TILE = 128


@dataclass(frozen=True)
class Setup:
    tile: int = 0  # FlexAttention's tile; 0 is the peer of a dense case.
    warps: int = 0  # 0 leaves the tiles and warps to Inductor.

    def __str__(self) -> str:
        return f"{self.tile}/{self.warps}" if self.warps else str(self.tile)


def setups(case: Case) -> list[Setup]:
    if not case.is_sparse:
        return [Setup()]
    tried = {16: [(16, 1), (16, 4), (32, 2), (64, 4)], 64: [(64, 4)], 128: [(64, 4), (128, 8)]}
    return [Setup(DEFAULT_TILE), *(Setup(*setup) for setup in tried[case.block or DEFAULT_TILE])]


def peer(case: Case, setup: Setup) -> Attend:
    if case.peer == CACHED_LAYOUT:
        return cached_layout(case)
    if case.mean_document:
        return packed_flash_attention(case)
    if case.has_bias:
        return partial(scaled_dot_product_attention, attn_mask=case.bias())
    if setup.tile == 0:
        is_efficient = case.peer == "memory-efficient"
        backend = SDPBackend.EFFICIENT_ATTENTION if is_efficient else SDPBackend.CUDNN_ATTENTION
        return partial(on_backend, backend, causal=case.causal)
    if setup.warps:
        offer_inductor(setup)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, block_mask=block_mask(case, max(setup.tile, case.block)))


def on_backend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        is_grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=is_grouped)


def cached_layout(case: Case) -> Attend:
    blocks = case.blocks()
    assert blocks is not None
    layout = seqweave.BlockLayout.from_dense(blocks.cpu(), case.block)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return seqweave.attention(q, k, v, layout=layout, kernel="hopper").transpose(1, 2)

    return attend


def packed_flash_attention(case: Case) -> Attend:
    lengths = case.document_lengths()
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
    longest = max(lengths)

    def attend(*qkv: Tensor) -> Tensor:
        by_tokens = (x.squeeze(0).transpose(0, 1) for x in qkv)
        out: Tensor = torch.ops.aten._flash_attention_forward(
            *by_tokens, starts, starts, longest, longest, 0.0, case.causal, False
        )[0]
        return out.transpose(0, 1)[None]

    return attend


def offer_inductor(setup: Setup) -> None:
    """Inductor has no backward tile that divides a block below 128, and no option to add one."""
    from torch._inductor import config
    from torch._inductor.choices import InductorChoices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig, FlexConfig

    tile, streamed = setup.tile, min(setup.tile, 64)
    forward = [FlexConfig(tile, tile, 3, setup.warps)]
    backward = [FlexBwDConfig(streamed, tile, tile, streamed, 2, setup.warps)]
    InductorChoices.get_flex_attention_fwd_configs = lambda *_: forward
    InductorChoices.get_flex_attention_bwd_configs = lambda *_: backward
    # The caches cannot tell these set-ups apart.
    config.force_disable_caches = True


def block_mask(case: Case, tile: int) -> BlockMask:
    """What `create_block_mask` gives, without its tokens x tokens mask."""
    if sees := case.sees:
        keys = torch.arange(case.shape[1], device="cuda")
        rows = (sees(queries[:, None], keys).view(tile, -1, tile) for queries in keys.split(tile))
        pairs = torch.stack([row.sum((0, 2)) for row in rows])[None]
        return from_tiles(pairs > 0, pairs == tile**2, tile, lambda _b, _h, i, j: sees(i, j))
    blocks = case.blocks()
    assert blocks is not None
    if bool((blocks == blocks[0]).all()):
        blocks = blocks[:1]
    heads, side, ratio = len(blocks), case.block, tile // case.block
    n = blocks.shape[1] // ratio
    tiles = blocks.view(heads, n, ratio, n, ratio)
    some, full = tiles.any(4).any(2), tiles.all(4).all(2)
    if case.causal:
        some, full = some.tril(), full.tril(-1)

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if ratio == 1:
            return key <= query if case.causal else key >= 0
        row, column = query // side, key // side
        paired = case.rule(head, row, column) if case.rule else blocks[head % heads, row, column]
        return paired & (key <= query) if case.causal else paired

    return from_tiles(some, full, tile, visible)


def from_tiles(some: Tensor, full: Tensor, tile: int, visible: Callable[..., Tensor]) -> BlockMask:
    def lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
        first = chosen.byte().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int()[None], first.int()[None]

    return BlockMask.from_kv_blocks(
        *lists(some & ~full), *lists(full), BLOCK_SIZE=tile, mask_mod=visible
    )
