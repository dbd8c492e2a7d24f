// A caller's own layout, given cell by cell.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/block_table.h"

namespace seqweave::layout {

/// The words of a BlockTable for `cells`, a [heads, blocks, blocks] array of 0 and 1. It finds the
/// equal heads and the period, so that the layout is as small and as fast as a named mode.
std::vector<int32_t> encode_cells(TableShape shape, std::span<const uint8_t> cells);

}  // namespace seqweave::layout
