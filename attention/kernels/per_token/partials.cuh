// How partial results lie in memory. Moving them takes most of the time, so bfloat16 ones shed four
// bits of each exponent: a row's 64 columns of a panel share that of the largest. Values down to
// 2^-14 of it lose nothing, and smaller ones at most 2^-22 of it.
#pragma once

#include "attention/kernels/common/fragment.cuh"
#include "attention/kernels/per_token/chunk.h"

namespace seqweave::kernels::per_token {

template <class Element>
constexpr bool kIsPacked = std::is_same_v<Element, __nv_bfloat16>;

/// The pairs of columns that one lane has of a row of a panel.
using Pairs = uint32_t[kPartialColumns / 8];

/// `Pairs` in memory. The heads of a team's lanes lie together, and then the tails.
template <class Element>
struct Piece {
  using Tail = std::conditional_t<kIsPacked<Element>, uint2, uint4>;
  uint4 head;
  Tail tail;
};

namespace packing {

/// The bits that a small exponent leaves free in both halves of a word.
constexpr uint32_t kFree = 0x78007800;
constexpr uint32_t kExponents = 0x7f807f80;

/// 2^n in both halves.
__device__ constexpr uint32_t power(int n) {
  return (127 + n) * 0x00800080U;
}

__device__ __forceinline__ uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product;
  // Before sm_90 there is no plain product, so it adds -0.
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}

/// With any sign. A NaN wins.
__device__ __forceinline__ uint32_t larger_size(uint32_t a, uint32_t b) {
  uint32_t larger;
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
#else
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
#endif
  return larger;
}

__device__ __forceinline__ uint32_t rotate(uint32_t word, int left) {
  return __funnelshift_l(word, word, left);
}

/// Of a lane's two rows, each in its half of the word.
__device__ __forceinline__ uint32_t largest_exponents(const Pairs (&rows)[2]) {
  uint32_t of_row[2]{power(-126), power(-126)};
#pragma unroll
  for (int n = 0; n < 16; ++n) of_row[n % 2] = larger_size(of_row[n % 2], rows[n % 2][n / 2]);
  uint32_t both = larger_size(__byte_perm(of_row[0], of_row[1], 0x5410),
                              __byte_perm(of_row[0], of_row[1], 0x7632));
  both = larger_size(both, __shfl_xor_sync(ptx::kAllLanes, both, 1));
  return larger_size(both, __shfl_xor_sync(ptx::kAllLanes, both, 2)) & kExponents;
}

/// `factor` brings the largest value into [2, 4). The last two words fill the others' free bits.
__device__ __forceinline__ void pack(Pairs& words, uint32_t factor) {
#pragma unroll
  for (uint32_t& word : words) word = multiply(multiply(word, factor), power(-113));
#pragma unroll
  for (int n = 0; n < 6; ++n) words[n] |= rotate(words[6 + n / 3], 4 + n % 3 * 4) & kFree;
}

/// The largest value is then in [1, 2).
__device__ __forceinline__ void unpack(Pairs& words) {
  words[6] = words[7] = 0;
#pragma unroll
  for (int n = 0; n < 6; ++n) {
    words[6 + n / 3] |= rotate(words[n] & kFree, 28 - n % 3 * 4);
    words[n] &= ~kFree;
  }
#pragma unroll
  for (uint32_t& word : words) word = multiply(word, power(112));
}

}  // namespace packing

/// One lane's view of a chunk's partial results, whose rows have `panels`.
template <class Element>
class Partials {
 public:
  __device__ __forceinline__ Partials(const Chunk& chunk, int panels)
      : chunk_(chunk), panels_(panels) {}

  /// Writes a panel of a warp's fragments, which begins at `fragments`. The `places` are of the
  /// lane's two rows, and negative for one that is not wanted. Only float16 needs the `factor` to
  /// stay in range. For bfloat16 it is left to the merge.
  __device__ __forceinline__ void store(int2 places, int panel, const Fragment* fragments,
                                        const float (&factor)[2]) {
    Pairs rows[2];
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const float* pair = fragments[n / 4].x + n % 4 * 2;
      const float own = kIsPacked<Element> ? 1 : factor[n % 2];
      rows[n % 2][n / 2] = ptx::pack<Element>(pair[0] * own, pair[1] * own);
    }
    if constexpr (kIsPacked<Element>) {
      const uint32_t exponents = packing::largest_exponents(rows);
      packing::pack(rows[0], __byte_perm(packing::kExponents ^ exponents, 0, 0x1010));
      packing::pack(rows[1], __byte_perm(packing::kExponents ^ exponents, 0, 0x3232));
      if (in_quad_ == panel) exponents_ = exponents;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = half == 0 ? places.x : places.y;
      const Location at = locate(place, panel);
      const Pairs& words = rows[half];
      Tail tail;
      memcpy(&tail, words + 4, sizeof(tail));
      if (place < 0) continue;
      // Streaming, so that they do not push the queries out of the L2 cache.
      __stcs(at.head, uint4{words[0], words[1], words[2], words[3]});
      __stcs(at.tail, tail);
    }
  }

  /// After the `panels` that a warp stores. Together their exponents take few requests.
  __device__ __forceinline__ void store_exponents(int2 places, Interval panels) const {
    const int panel = in_quad_;
    if (!kIsPacked<Element> || !panels.contains(panel)) return;
    if (places.x >= 0) chunk_.exponents[places.x * panels_ + panel] = exponents_ >> 7;
    if (places.y >= 0) chunk_.exponents[places.y * panels_ + panel] = exponents_ >> 23;
  }

  // Loads go past L1, which a merge that starts early may find as an earlier one has left it.
  __device__ __forceinline__ Piece<Element> load(int place, int panel) const {
    const Location at = locate(place, panel);
    return {__ldcg(at.head), __ldcg(at.tail)};
  }

  /// What packed values must be multiplied by. It is infinite if any was not finite.
  __device__ __forceinline__ float scale(int place, int panel) const {
    return __uint_as_float(uint32_t{__ldcg(chunk_.exponents + (place * panels_ + panel))} << 23);
  }

  __device__ __forceinline__ PartialSoftmax softmax(int place) const {
    const float2 both = __ldcg(reinterpret_cast<const float2*>(chunk_.softmaxes + place));
    return {both.x, both.y};
  }

  __device__ __forceinline__ static void pairs_of(const Piece<Element>& piece, Pairs& words) {
    memcpy(words, &piece.head, sizeof(piece.head));
    memcpy(words + 4, &piece.tail, sizeof(piece.tail));
    if constexpr (kIsPacked<Element>) packing::unpack(words);
  }

 private:
  using Tail = typename Piece<Element>::Tail;

  struct Location {
    uint4* head;
    Tail* tail;
  };

  __device__ __forceinline__ Location locate(int place, int panel) const {
    constexpr uint32_t kRowVectors = 4 + 4 * sizeof(Tail) / sizeof(uint4);
    const uint32_t in_team = chunk_.head_in_team(place);
    const uint32_t own = in_team * 4 + in_quad_;
    const uint32_t first =
        ((place - in_team) * panels_ + (panel << chunk_.team_bits)) * kRowVectors;
    constexpr uint32_t kVectorTails = sizeof(uint4) / sizeof(Tail);
    return {chunk_.partials + (first + own),
            reinterpret_cast<Tail*>(chunk_.partials) +
                ((first + (4 << chunk_.team_bits)) * kVectorTails + own)};
  }

  const Chunk& chunk_;
  int panels_;
  /// Read anew, because backward has no registers for what the compiler would derive from it.
  int in_quad_ = static_cast<int>(ptx::fresh_thread_index() % 4);
  uint32_t exponents_ = 0;  ///< Of the panel that has this lane's number among four.
};

}  // namespace seqweave::kernels::per_token
