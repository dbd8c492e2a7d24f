// Tiles in shared memory as TMA writes them and wgmma reads them.
#pragma once

#include "attention/kernels/sm90/ptx.cuh"
#include "attention/kernels/sm90/wgmma.cuh"

namespace seqweave::kernels::sm90 {

/// A swizzled row is 128 bytes, so a tile is stored as panels of this many columns.
constexpr int kPanelColumns = 64;
/// The rows of one wgmma, in slots: one for each warp of a warpgroup.
constexpr int kGroupSlots = 4;

/// A tensor as TMA sees it, in boxes of one panel.
struct TensorMaps {
  CUtensorMap slot;
  CUtensorMap group;  ///< For `kGroupSlots` consecutive slots.
};

cudaError_t make_tensor_maps(TensorMaps& maps, const TensorView& tensor,
                             const AttentionParams& params, Side side);

template <int kSlots, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kSlotBytes = kSlotTokens * 128;
  static constexpr int kPanelBytes = kSlots * kSlotBytes;

  unsigned char bytes[kPanels * kPanelBytes];

  /// As an operand whose depth is the columns, from `first_slot` on: a function of the depth's
  /// step.
  __device__ __forceinline__ auto by_columns(int first_slot = 0) const {
    const auto first = wgmma::Operand<false>::at(address(first_slot, 0), 16);
    return [first](int k) { return first + (k / 4 * kPanelBytes + k % 4 * 32); };
  }

  /// As an operand whose depth is the rows, from `first_panel` on.
  __device__ __forceinline__ auto by_rows(int first_panel = 0) const {
    const auto first = wgmma::Operand<true>::at(address(0, first_panel), kPanelBytes);
    return [first](int k) { return first + k * kSlotBytes; };
  }

  /// A lane's ldmatrix or stmatrix address for the n-th 16 columns of a slot.
  __device__ __forceinline__ uint32_t lane_address(int slot, int n) const {
    const int row = lane() % 16;
    return (address(slot, 0) + row * 128 + (lane() / 16 ^ row % 8) * 16 ^ n % 4 * 32) +
           n / 4 * kPanelBytes;
  }

  /// Starts gathering the tile. A warp calls it, and lane l passes the token and head of slot
  /// l % kSlots. The barrier must expect the tile's bytes.
  __device__ __forceinline__ void load(const TensorMaps& maps, ptx::Barrier& barrier, int token,
                                       int head, int sample) {
    static_assert(kSlots * kPanels <= kLanes && kSlots % kGroupSlots == 0);
    const int in_group = lane() % kGroupSlots;
    const int leader = lane() - in_group;
    const int leader_token = __shfl_sync(ptx::kAllLanes, token, leader);
    const int leader_head = __shfl_sync(ptx::kAllLanes, head, leader);
    const bool follows = token == leader_token + in_group * kSlotTokens && head == leader_head;
    const bool is_run = (~__ballot_sync(ptx::kAllLanes, follows) >> leader & 0xf) == 0;
    if (lane() >= kSlots * kPanels || (is_run && in_group > 0)) return;
    const int panel = lane() / kSlots;
    ptx::load_box(address(lane() % kSlots, panel), is_run ? &maps.group : &maps.slot, barrier,
                  panel * kPanelColumns, token, head, sample);
  }

 private:
  __device__ __forceinline__ uint32_t address(int slot, int panel) const {
    return ptx::shared_address(bytes) + panel * kPanelBytes + slot * kSlotBytes;
  }
};

}  // namespace seqweave::kernels::sm90
