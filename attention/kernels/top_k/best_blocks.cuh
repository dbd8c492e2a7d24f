// The running choice of one row, which one thread keeps in shared memory.
#pragma once

#include <cfloat>
#include <cstdint>

namespace seqweave::kernels::top_k {

/// Ranks rise with the scores, which all lie between 0 and this.
constexpr uint32_t kFirstRank = ~0U;

__device__ __forceinline__ uint32_t rank_of(float score) {
  if (isnan(score) || score == 0) return 1U << 31;
  const uint32_t bits = __float_as_uint(fminf(fmaxf(score, -FLT_MAX), FLT_MAX));
  return score < 0 ? ~bits : bits | 1U << 31;
}

/// Of a rank that a finite score has.
__device__ __forceinline__ float score_of(uint32_t rank) {
  return __uint_as_float(rank >> 31 != 0 ? rank ^ 1U << 31 : ~rank);
}

/// A heap with the worst block at its root. Its entries lie kStride apart.
template <int kStride>
class BestBlocks {
 public:
  __device__ BestBlocks(uint64_t* entries, int k) : entries_(entries), k_(k) {}

  __device__ void clear() {
    for (int n = 0; n < k_; ++n) at(n) = 0;
  }

  /// What a later block must exceed.
  __device__ uint32_t worst_rank() const { return at(0) >> 32; }

  /// Among equal ranks the later block is the worse.
  __device__ void replace_worst(uint32_t rank, int block) {
    sink(0, uint64_t{rank} << 32 | ~static_cast<uint32_t>(block));
  }

  __device__ void remove_worst() { sink(0, at(--k_)); }

  /// In rising order. It uses the heap up.
  __device__ void write(int* blocks) {
    for (int n = k_ - 1; n >= 0; --n) sink(n, ~static_cast<uint32_t>(at(n)) + 1U);
    for (int n = 0; n < k_; ++n) {
      blocks[n] = static_cast<int>(at(0)) - 1;
      sink(0, ~uint64_t{0});
    }
  }

 private:
  __device__ uint64_t& at(int n) const { return entries_[n * kStride]; }

  /// Overwrites entry n, and restores the order below it.
  __device__ void sink(int n, uint64_t entry) {
    for (int child = 2 * n + 1; child < k_; n = child, child = 2 * n + 1) {
      const uint64_t left = at(child);
      const uint64_t right = child + 1 < k_ ? at(child + 1) : left;
      if (entry <= min(left, right)) break;
      at(n) = min(left, right);
      if (right < left) ++child;
    }
    at(n) = entry;
  }

  uint64_t* entries_;
  int k_;
};

}  // namespace seqweave::kernels::top_k
