// Tiles in shared memory as TMA writes them and wgmma reads them.
#pragma once

#include "attention/kernels/common/results.cuh"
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

constexpr int kSlotBytes = kSlotTokens * 128;

/// A tile as an operand whose depth is the columns: a function of the depth's step.
template <int kPanelBytes>
struct ColumnOperand {
  wgmma::SharedOperand<false> first;

  template <int kStep>
  __device__ __forceinline__ auto operator()(wgmma::DepthStep<kStep>) const {
    return first.template after<kStep / 4 * kPanelBytes + kStep % 4 * 32>();
  }
};

/// The same for a depth that is the rows.
struct RowOperand {
  wgmma::SharedOperand<true> first;

  template <int kStep>
  __device__ __forceinline__ auto operator()(wgmma::DepthStep<kStep>) const {
    return first.template after<kStep * kSlotBytes>();
  }
};

template <int kSlots, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kSlots * kSlotBytes;

  unsigned char bytes[kPanels * kPanelBytes];

  __device__ __forceinline__ ColumnOperand<kPanelBytes> by_columns(int first_slot = 0) const {
    return {wgmma::SharedOperand<false>::at(address(first_slot, 0), 16)};
  }

  __device__ __forceinline__ RowOperand by_rows(int first_panel = 0) const {
    return {wgmma::SharedOperand<true>::at(address(0, first_panel), kPanelBytes)};
  }

  /// A lane's ldmatrix or stmatrix address for the n-th 16 columns of a slot.
  __device__ __forceinline__ uint32_t lane_address(int slot, int n) const {
    const int row = lane() % 16;
    return (address(slot, 0) + row * 128 + (lane() / 16 ^ row % 8) * 16 ^ n % 4 * 32) +
           n / 4 * kPanelBytes;
  }

  /// Stores a warp's rounded fragments as its slot.
  __device__ __forceinline__ void write(int slot, const uint32_t (&operand)[kColumns / 16][4]) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) ptx::store_matrices(lane_address(slot, k), operand[k]);
  }

  /// Starts gathering the tile. A warp calls it, and the barrier must expect its bytes.
  template <class Step>
  __device__ __forceinline__ void load_streamed(const TensorMaps& maps, ptx::Barrier& barrier,
                                                const Step& step) {
    const auto& slot = step.slots[lane() % kSlots];
    gather<ptx::Evict::kNormally>(maps, barrier, 0, slot.token, slot.head, step.sample);
  }

 protected:
  /// Lane l passes the token and head of slot l % kSlots.
  template <ptx::Evict kEvict>
  __device__ __forceinline__ void gather(const TensorMaps& maps, ptx::Barrier& barrier,
                                         int first_column, int token, int head, int sample) {
    constexpr int kPanelsAtOnce = lesser(kLanes / kSlots, kPanels);
    const int slot = lane() % kSlots;
    const int in_group = slot % kGroupSlots;
    const int leader = slot - in_group;
    const int leader_token = __shfl_sync(ptx::kAllLanes, token, leader);
    const int leader_head = __shfl_sync(ptx::kAllLanes, head, leader);
    const bool follows = token == leader_token + in_group * kSlotTokens && head == leader_head;
    const uint32_t followers = __ballot_sync(ptx::kAllLanes, follows && lane() < kSlots);
    const bool is_run = (~followers >> leader & 0xf) == 0;
    if (lane() >= kSlots * kPanelsAtOnce || (is_run && in_group > 0)) return;
#pragma unroll
    for (int first = 0; first < kPanels; first += kPanelsAtOnce) {
      const int panel = first + lane() / kSlots;
      if (kPanels % kPanelsAtOnce != 0 && panel >= kPanels) return;
      ptx::load_box<kEvict>(address(slot, panel), is_run ? &maps.group : &maps.slot, barrier,
                            first_column + panel * kPanelColumns, token, head, sample);
    }
  }

 private:
  __device__ __forceinline__ uint32_t address(int slot, int panel) const {
    return ptx::shared_address(bytes) + panel * kPanelBytes + slot * kSlotBytes;
  }
};

/// An item's rows of a tensor. The consumers hold the first kHeld columns in registers, where they
/// cost no shared-memory reads in a loop. If that is all of them, they pass through the tile, which
/// is then free at once. If it is some, they bypass the tile, which is smaller for it.
template <int kSlots, int kDim, int kHeld = 0>
struct OwnedTile : Tile<kSlots, kHeld == kDim ? kDim : kDim - kHeld> {
  static constexpr bool kIsFreeAtOnce = kHeld == kDim;

  /// As `load_streamed`.
  template <ptx::Evict kEvict = ptx::Evict::kNormally, class Item>
  __device__ __forceinline__ void load(const TensorMaps& maps, ptx::Barrier& barrier,
                                       const Item& item) {
    this->template gather<kEvict>(maps, barrier, kIsFreeAtOnce ? 0 : kHeld,
                                  item.owned.slots[lane() % kSlots].token, item.head, item.sample);
  }

  /// A warpgroup's rows, as the left operand of a product: a function of the depth's step.
  class Operand {
   public:
    template <class Item>
    __device__ __forceinline__ Operand(const OwnedTile& tile, const TensorView& tensor,
                                       const Item& item, int slot)
        : rest_(tile.by_columns(slot - slot % kGroupSlots)) {
      if constexpr (kIsFreeAtOnce) {
#pragma unroll
        for (int k = 0; k < kDim / 16; ++k)
          ptx::load_matrices(held_[k], tile.lane_address(slot, k));
      } else if constexpr (kHeld > 0) {
        read_held(tensor, item.sample, item.head, item.owned.slots[slot]);
      }
    }

    template <int kStep>
    __device__ __forceinline__ decltype(auto) operator()(wgmma::DepthStep<kStep>) const {
      if constexpr (kStep < kHeld / 16) {
        return (held_[kStep]);
      } else {
        return rest_(wgmma::DepthStep<kStep - kHeld / 16>{});
      }
    }

   private:
    __device__ __forceinline__ void read_held(const TensorView& tensor, int sample, int head,
                                              Slot slot) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = Fragment::row(half);
        const int width = (slot.rows >> row & 1) != 0 ? tensor.width : 0;
        const auto* words = reinterpret_cast<const uint32_t*>(
            tensor.head(sample, head) + int64_t{slot.token + row} * tensor.token_stride +
            Fragment::column(0));
#pragma unroll
        for (int vector = 0; vector < kHeld / kVectorElements; ++vector) {
          held_[vector / 2][vector % 2 * 2 + half] =
              vector * kVectorElements < width ? __ldg(words + vector * 4) : 0;
        }
      }
    }

    uint32_t held_[greater(kHeld / 16, 1)][4];
    ColumnOperand<OwnedTile::kPanelBytes> rest_;
  };
};

}  // namespace seqweave::kernels::sm90
