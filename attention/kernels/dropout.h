// Dropout as a pure function of (seed, sample, head, query position, key position), so that it does
// not depend on the mesh, the kernel or the tile shape.
#pragma once

#include <cstdint>

#include "attention/kernels/mask.h"

namespace seqweave::kernels::dropout {

// The functions are templates so that ATen code can run them on int64 tensors. For that the
// multipliers are below 2^31 and each product is cut to 32 bits.
constexpr uint32_t kLow32 = 0xffffffff;

/// A bijection of 32-bit words in which every input bit affects every output bit. The constants
/// come from Chris Wellons's public-domain hash-prospector.
template <class Word>
SEQWEAVE_HOST_DEVICE Word mix(Word x) {
  x = ((x ^ (x >> 16)) * 0x21f0aaad) & kLow32;
  x = ((x ^ (x >> 15)) * 0x735a2d97) & kLow32;
  return x ^ (x >> 15);
}

/// One side's key for a sample and a head. The sides take the halves of the seed in opposite order.
template <class Word>
SEQWEAVE_HOST_DEVICE Word stream(Side side, const Word& seed_low, const Word& seed_high,
                                 const Word& sample, const Word& head) {
  const bool queries = side == Side::kQueries;
  const Word seed = mix<Word>(mix<Word>((queries ? seed_low : seed_high) ^ (queries ? 1 : 2)) ^
                              (queries ? seed_high : seed_low));
  return mix<Word>(mix<Word>(seed ^ sample) ^ head);
}

template <class Word>
SEQWEAVE_HOST_DEVICE Word token_key(const Word& stream, const Word& position) {
  return mix<Word>(stream ^ mix<Word>(position));
}

/// A weight is kept if this is at least `threshold(probability)`.
template <class Word>
SEQWEAVE_HOST_DEVICE Word draw(const Word& token_key_a, const Word& token_key_b) {
  return mix<Word>(token_key_a ^ token_key_b);
}

inline uint32_t threshold(double probability) {
  return static_cast<uint32_t>(probability * 0x1p32);
}

}  // namespace seqweave::kernels::dropout
