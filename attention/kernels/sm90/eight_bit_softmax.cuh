// The softmax for weights in E4M3, and the second level of their products' sum.
#pragma once

#include <cfloat>

#include "attention/kernels/common/softmax.cuh"
#include "attention/kernels/sm90/eight_bit_operands.cuh"
#include "attention/kernels/sm90/eight_bit_wgmma.cuh"

namespace seqweave::kernels::sm90 {

/// Rounds four floats, in units of 2^-24, into the bytes of one register. Negative ones give zero.
__device__ __forceinline__ uint32_t pack_bytes(float a, float b, float c, float d) {
  // That is the unit of a subnormal float16.
  uint32_t packed;
  asm("{ .reg .b32 low, high; cvt.rn.relu.f16x2.f32 low, %2, %1;"
      " cvt.rn.relu.f16x2.f32 high, %4, %3; prmt.b32 %0, low, high, 0x6420; }"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

/// The tensor cores sum E4M3 products to only 13 bits, so each step's product starts from zero and
/// is added to `out` in float32. That addition takes a factor for nothing, so each step has a shift
/// of its own: its largest weight is exact, and a large score in another step, such as an attention
/// sink's, cannot push its weights out of E4M3's narrow range.
///
/// Integer scores get no exponential. The byte of an E4M3 number is close to 8 times its logarithm,
/// so a weight's byte is a linear function of its score. That is off by up to 4%, and by nothing on
/// average if the largest weight is 448.
template <int kColumns>
class TwoLevelSoftmax {
 public:
  RegisterTile<1, kColumns> out;

  /// Scores in base 2 are these positive numbers times the products with scaled keys.
  __device__ __forceinline__ TwoLevelSoftmax(float scale_0, float scale_1)
      : rows_{{scale_0}, {scale_1}} {}

  /// Finds the shifts of a step. This lane's scores, which are integers or floats, still lack the
  /// factor `key_scale`. Floats may be -inf.
  template <class Scores>
  __device__ __forceinline__ void look_at(const Scores& scores, float key_scale) {
    constexpr bool kAreIntegers = std::is_same_v<Scores, wgmma::IntegerTile>;
    constexpr int kBias = kAreIntegers ? wgmma::IntegerTile::kBias : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto top = largest<0, 4 * kStepSlots>(
          [&](int i) { return scores.at[0][i / 4].x[2 * half + i % 2 + (i & 2) * 2]; });
      Row& row = rows_[half];
      row.step_scale = row.scale * key_scale;
      // Rounded down, so that even a huge score's weight is not lost. It saturates instead.
      const float own =
          __fmaf_rd(static_cast<float>(top - kBias), row.step_scale, -kTopWeightBase2);
      const auto other = [&](int lanes) { return __shfl_xor_sync(ptx::kAllLanes, own, lanes); };
      row.step_shift = fmaxf(fmaxf(fmaxf(own, -FLT_MAX), other(1)), fmaxf(other(2), other(3)));
      row.step_factor = ptx::exp2(row.step_shift - row.shift);
      if constexpr (kAreIntegers)
        row.bytes = ByteLine::through(top, own - row.step_shift, row.step_scale);
    }
    lacks_room_ = __any_sync(ptx::kAllLanes, rows_[0].passes() | rows_[1].passes());
  }

  /// That step's weights for the two slots from `first` on, as the left operand of a product.
  template <class Scores>
  __device__ __forceinline__ void weigh(const Scores& scores, int first,
                                        uint32_t (&weights)[4]) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const Row& row = rows_[n % 2];
      const auto score = [&](int i) { return scores.at[0][first + n / 2].x[n % 2 * 2 + i]; };
      if constexpr (std::is_same_v<Scores, wgmma::IntegerTile>) {
        const auto byte = [&](int i) { return row.bytes.at(score(i)); };
        weights[n] = pack_bytes(byte(0), byte(1), byte(4), byte(5));
      } else {
        const auto weight = [&](int i) {
          return ptx::exp2(fmaf(score(i), row.step_scale, -row.step_shift));
        };
        weights[n] = pack_e4m3(weight(0), weight(1), weight(4), weight(5));
      }
    }
  }

  /// Gets ready for that step's product, which need not be finished.
  __device__ __forceinline__ void make_room() {
    if (__builtin_expect(lacks_room_, 0)) out.scale_rows({{rows_[0].raise(), rows_[1].raise()}});
  }

  __device__ __forceinline__ void add(const wgmma::SummedTile<kColumns>& product) {
    out.for_each([&](float& value, int, int n, int i) {
      value += rows_[Fragment::half(i)].step_factor * product.values.at[0][n].x[i];
    });
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half].sum += rows_[half].step_factor * product.sums[2 * half];
  }

  /// Normalises `out`. A row that saw no key gives zeros and -inf. The offsets, in base 2, are what
  /// the scores of each row lacked.
  __device__ __forceinline__ LogSumExp<1> finish(const float (&offsets)[2]) {
    LogSumExp<1> lse;
    float factor[1][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = rows_[half].sum;
      factor[0][half] = sum == 0 ? 0 : __fdividef(1, sum);
      lse.at[0][half] = (rows_[half].shift + __log2f(sum) + offsets[half]) * (1 / kLog2E);
    }
    out.scale_rows(factor);
    return lse;
  }

 private:
  /// In a tree, because a maximum takes several cycles. One of three integers is one instruction.
  template <int kFirst, int kCount, class At>
  __device__ __forceinline__ static auto largest(const At& at) {
    if constexpr (kCount == 1) {
      return at(kFirst);
    } else if constexpr (kCount == 2) {
      return max(at(kFirst), at(kFirst + 1));
    } else {
      constexpr int kThird = kCount >= 27 ? 9 : (kCount > 6 ? 3 : 1);
      const auto a = largest<kFirst, kThird>(at), b = largest<kFirst + kThird, kThird>(at);
      return max(max(a, b), largest<kFirst + 2 * kThird, kCount - 2 * kThird>(at));
    }
  }

  /// A step's largest weight is 448.
  static constexpr float kTopWeightBase2 = 8.807355F;
  /// With which a step's product may be added to `out`. Float32 has room for it.
  static constexpr float kLargestFactor = 0x1p32F;

  /// From a lane's integer scores to the bytes of their weights, as `pack_bytes` takes them.
  struct ByteLine {
    float slope = 0;
    float start = 0;

    /// The lane's `top` lies `gap` from the row's, and a unit is worth `scale`, both in base 2.
    __device__ __forceinline__ static ByteLine through(int top, float gap, float scale) {
      constexpr float kByte = 0x1p-24F;
      constexpr float kTopByte = 126 * kByte;
      constexpr float kDoubling = 8 * kByte;
      // Beyond this, `start` is too coarse to keep the top from the byte of NaN. Rounding q and k
      // has then moved each score by several doublings anyway.
      constexpr float kLargestScale = 1.F / 16;
      const float slope = fminf(scale, kLargestScale) * (kDoubling * 0x1p22F);
      return {slope, wgmma::scale_integer(top, -slope, fmaf(fmaxf(gap, -16), kDoubling, kTopByte))};
    }

    __device__ __forceinline__ float at(int score) const {
      return wgmma::scale_integer(score, slope, start);
    }
  };

  struct Row {
    float scale;
    float shift = -FLT_MAX;  ///< Of `out` and `sum`.
    float sum = 0 * scale;   ///< NaN for a query that is not finite: its bytes would not tell.
    float step_scale = 0;    ///< With that of the keys.
    float step_shift = 0;
    float step_factor = 0;  ///< From the shift of the step to that of `out`.
    ByteLine bytes{};

    __device__ __forceinline__ bool passes() const { return step_factor > kLargestFactor; }

    /// Returns the row's correction. No other row has a say, so none can change this one's bits.
    __device__ __forceinline__ float raise() {
      const float raised = passes() ? step_shift : shift;
      const float factor = ptx::exp2(shift - raised);
      shift = raised;
      sum *= factor;
      step_factor = ptx::exp2(step_shift - shift);
      return factor;
    }
  };

  Row rows_[2];
  bool lacks_room_ = false;
};

}  // namespace seqweave::kernels::sm90
