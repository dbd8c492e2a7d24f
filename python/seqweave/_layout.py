"""Block-sparse layouts."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from seqweave._native import ops


class BlockLayout:
    """Which blocks of keys each block of queries may see, for all heads, at one length.

    Make one with `from_config` or `from_dense`, outside compiled code, and keep it: it is
    immutable, and serves tensors on any device. A last partial block counts as a block.
    """

    def __init__(self, _runs: Tensor) -> None:
        self._runs = _runs
        self._sizes: tuple[int, int, int] = ops._layout_sizes(_runs)

    @classmethod
    def from_config(
        cls,
        section: Mapping[str, Any],
        num_heads: int,
        seq_len: int,
        *,
        model_parallel_size: int = 1,
    ) -> BlockLayout:
        """Builds the layout of a config's `sparse_attention` section.

        Args:
            section: For example `{"mode": "bigbird", "block": 64}`.
            num_heads: The query heads of the whole model.
            seq_len: The tokens of the whole sequence.
            model_parallel_size: Matters only to `"head_numbering": "per_model_rank"`.
        """
        config = json.dumps({"sparse_attention": dict(section)})
        return cls(ops._layout_from_config(config, num_heads, seq_len, model_parallel_size))

    @classmethod
    def from_dense(cls, blocks: Tensor, block: int, seq_len: int | None = None) -> BlockLayout:
        """Reads a `[heads, n, n]` tensor in which non-zero means visible.

        Args:
            blocks: Rows are blocks of queries, and columns blocks of keys.
            block: The tokens in a block, a multiple of 16.
            seq_len: `n * block` unless given.
        """
        return cls(ops._layout_from_dense(blocks, block, seq_len))

    def to_dense(self) -> Tensor:
        """Returns a bool `[heads, n, n]` tensor on the CPU, before any causal mask."""
        dense: Tensor = ops._layout_to_dense(self._runs)
        return dense

    @property
    def num_heads(self) -> int:
        """The query heads of the whole model."""
        return self._sizes[0]

    @property
    def seq_len(self) -> int:
        """The tokens of the whole sequence."""
        return self._sizes[1]

    @property
    def block(self) -> int:
        """The tokens in a block."""
        return self._sizes[2]

    @property
    def density(self) -> float:
        """The share of blocks that are set."""
        return float(ops._layout_density(self._runs))

    def __repr__(self) -> str:
        return (
            f"BlockLayout(num_heads={self.num_heads}, seq_len={self.seq_len}, "
            f"block={self.block}, density={self.density:.3g})"
        )


def runs_of(layout: BlockLayout | None) -> Tensor | None:
    """The form in which a layout reaches an operator."""
    if layout is None:
        return None
    if not isinstance(layout, BlockLayout):
        raise TypeError(
            f"layout must be a BlockLayout, got {type(layout).__name__}; make one with "
            "BlockLayout.from_dense or BlockLayout.from_config"
        )
    return layout._runs
