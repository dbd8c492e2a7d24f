// The running choice of one row, which a warp keeps in shared memory.
#pragma once

#include <cfloat>
#include <cstdint>

#include "attention/kernels/common/fragment.cuh"

namespace seqweave::kernels::top_k {

/// Ranks rise with the scores, which all lie between 0 and this.
constexpr uint32_t kFirstRank = ~0U;

__device__ __forceinline__ uint32_t rank_of(float score) {
  if (isnan(score) || score == 0) return 1U << 31;
  const uint32_t bits = __float_as_uint(fminf(fmaxf(score, -FLT_MAX), FLT_MAX));
  return score < 0 ? ~bits : bits | 1U << 31;
}

struct alignas(8) Candidate {
  uint32_t rank;
  int block;
};

/// Candidates in rising order of their blocks. When the room is full, the best k stay.
struct BestBlocks {
  SEQWEAVE_HOST_DEVICE static constexpr int room(int k) { return k + kLanes; }

  /// Each lane offers a block that follows those of the lanes and the calls before.
  __device__ void offer(Candidate own) {
    if (count + __popc(lanes_with(own.rank > worst_rank)) > room(k)) keep_best();
    append(own, own.rank > worst_rank);
  }

  /// With -1 for no block.
  __device__ void write(int* blocks) {
    if (count > k) keep_best();
    for (int n = lane(); n < k; n += kLanes) blocks[n] = n < count ? candidates[n].block : -1;
  }

  Candidate* candidates;
  int k;
  int count;
  uint32_t worst_rank;  ///< What a later block must exceed.

 private:
  __device__ static uint32_t lanes_with(bool is_so) { return __ballot_sync(ptx::kAllLanes, is_so); }
  __device__ static int lanes_before(uint32_t lanes) {
    return __popc(lanes & ((1U << lane()) - 1));
  }

  __device__ void append(Candidate own, bool is_kept) {
    const uint32_t kept = lanes_with(is_kept);
    __syncwarp();
    if (is_kept) candidates[count + lanes_before(kept)] = own;
    __syncwarp();
    count += __popc(kept);
  }

  __device__ int count_above(uint32_t rank) const {
    int above = 0;
    for (int n = lane(); n < count; n += kLanes) above += candidates[n].rank > rank ? 1 : 0;
    return __reduce_add_sync(ptx::kAllLanes, above);
  }

  /// Finds a bit at a time the highest rank that k reach. Among equals the earlier blocks stay.
  __device__ void keep_best() {
    uint32_t least = 0;
    int reaching = count;
    for (uint32_t bit = 1U << 31; bit != 0 && reaching > k; bit >>= 1) {
      if (const int still = count_above((least | bit) - 1); still >= k) {
        least |= bit;
        reaching = still;
      }
    }
    int ties = k - count_above(least);
    const int all = count;
    count = 0;
    for (int n = lane(); n - lane() < all; n += kLanes) {
      const Candidate own = n < all ? candidates[n] : Candidate{};
      const uint32_t tied = lanes_with(own.rank == least);
      append(own, own.rank > least || (own.rank == least && lanes_before(tied) < ties));
      ties -= __popc(tied);
    }
    worst_rank = least;
  }
};

}  // namespace seqweave::kernels::top_k
