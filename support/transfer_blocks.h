#pragma once

namespace seqweave {

/// The most thread blocks that NCCL may use for a transfer beside a kernel, and so the
/// multiprocessors that a persistent kernel leaves it. A power of two, since NCCL rounds up to one.
inline constexpr int kTransferBlocks = 16;

}  // namespace seqweave
