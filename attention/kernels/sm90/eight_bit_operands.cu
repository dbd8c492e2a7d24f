// Quantises q, k and v: one pass for the statistics of each KV head, and one that rounds.
#include <cfloat>

#include "attention/kernels/sm90/eight_bit_operands.cuh"
#include "attention/kernels/sm90/variant.cuh"
#include "attention/kernels/workspace_cursor.h"

namespace seqweave::kernels::sm90 {

/// Of one column of a chunk.
struct alignas(16) ColumnStatistics {
  float key_sum;
  float key_squares;
  float value_max;
  int keys;

  __device__ __forceinline__ void add(const ColumnStatistics& other) {
    *this = {key_sum + other.key_sum, key_squares + other.key_squares,
             fmaxf(value_max, other.value_max), keys + other.keys};
  }
};

namespace {

constexpr int kThreads = 256;
/// The statistics are summed in chunks of so many slots, and those in order. So a head's result is
/// the same on every run, and beside any other heads.
constexpr int kChunkSlots = 32;
/// A column of the keys loses its mean only if that has this share of its energy.
constexpr float kLeastMeanShare = 1.F / 16;
/// How much coarser than its own a scale may be that a key shares with others.
constexpr float kMostCoarsening = 4;
constexpr float kMaxInt8 = 127;
constexpr float kMaxE4m3 = 448;
/// Stands in for a magnitude of zero, of which there is no inverse.
constexpr float kTiny = 1e-30F;

struct Arguments {
  AttentionParams params;
  QuantisedOperands operands;
};

SEQWEAVE_HOST_DEVICE int num_chunks(const QuantisedOperands& operands) {
  return ceil_div(operands.key_slots, kChunkSlots);
}

/// One head of a tensor. What is not there reads as zeros.
class Head {
 public:
  /// `index` counts the heads of all samples.
  __device__ __forceinline__ Head(const AttentionParams& params, const TensorView& tensor,
                                  Side side, int index)
      : sample(index / params.heads.count_on(side)),
        head(index % params.heads.count_on(side)),
        params_(params),
        tensor_(tensor),
        side_(side) {}

  __device__ __forceinline__ Slot slot(int number) const {
    const Tokens& tokens = params_.mask.tokens(side_);
    return tokens.slot(tokens.nth_slot(number));
  }

  /// Leaves a slot those of the given rows that it holds and that are no padding.
  __device__ __forceinline__ Slot real(Slot slot, uint32_t rows) const {
    slot.rows &= rows;
    return params_.mask.unpadded(side_, sample, slot);
  }

  template <int kCount>
  __device__ __forceinline__ void read(float* values, Slot slot, int row, int column) const {
    struct alignas(2 * kCount) Words {
      uint32_t at[kCount / 2];
    } words{};
    if ((slot.rows >> row & 1) != 0 && column < tensor_.width) {
      words = *reinterpret_cast<const Words*>(
          tensor_.head(sample, head) + int64_t{slot.token + row} * tensor_.token_stride + column);
    }
#pragma unroll
    for (int n = 0; n < kCount / 2; ++n) {
      const float2 pair = params_.dtype == DataType::kFloat16
                              ? ptx::unpack<__half>(words.at[n])
                              : ptx::unpack<__nv_bfloat16>(words.at[n]);
      values[2 * n] = pair.x;
      values[2 * n + 1] = pair.y;
    }
  }

  int sample;
  int head;

 private:
  const AttentionParams& params_;
  const TensorView& tensor_;
  Side side_;
};

/// A block takes one chunk.
template <int kDim>
__global__ __launch_bounds__(kThreads) void chunk_statistics_kernel(
    const __grid_constant__ Arguments arguments) {
  constexpr int kRowThreads = kDim / kVectorElements;
  constexpr int kRows = kThreads / kRowThreads;
  const AttentionParams& params = arguments.params;
  const int chunks = num_chunks(arguments.operands);
  const Head k(params, params.k, Side::kKeys, blockIdx.x / chunks);
  const Head v(params, params.v, Side::kKeys, blockIdx.x / chunks);
  const int first_row = threadIdx.x / kRowThreads;
  const int row = first_row % kSlotTokens;
  const int column = threadIdx.x % kRowThreads * kVectorElements;

  __shared__ Slot slots[kChunkSlots];
  if (threadIdx.x < kChunkSlots) {
    slots[threadIdx.x] =
        k.real(k.slot(blockIdx.x % chunks * kChunkSlots + threadIdx.x), kWholeSlot);
  }
  __syncthreads();

  // Any vector may stand in for the keys' mean, so a sample will do if it is sure to be large.
  constexpr int kSampling = 4;
  const bool samples = params.mask.key_mask == nullptr && params.mask.keys.count >= 4096;
  ColumnStatistics own[kVectorElements] = {};
  const auto slot = [&](int n) { return slots[(n * kRows + first_row) / kSlotTokens]; };
#pragma unroll 2
  for (int first = 0; first < kChunkSlots * kSlotTokens / kRows; first += kSampling) {
    float values[kSampling][kVectorElements];
#pragma unroll
    for (int n = 0; n < kSampling; ++n)
      v.read<kVectorElements>(values[n], slot(first + n), row, column);
#pragma unroll 1
    for (int n = first; n < first + (samples ? 1 : kSampling); ++n) {
      float keys[kVectorElements];
      k.read<kVectorElements>(keys, slot(n), row, column);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        own[i].add({keys[i], keys[i] * keys[i], 0, static_cast<int>(slot(n).rows >> row & 1)});
    }
#pragma unroll
    for (int i = 0; i < kSampling * kVectorElements; ++i) {
      float& largest = own[i % kVectorElements].value_max;
      largest = fmaxf(largest, fabsf(values[i / kVectorElements][i % kVectorElements]));
    }
  }

  __shared__ ColumnStatistics all[kRows][kDim];
#pragma unroll
  for (int i = 0; i < kVectorElements; ++i) all[first_row][column + i] = own[i];
  __syncthreads();
  if (threadIdx.x >= kDim) return;
  ColumnStatistics sum{};
  for (const auto& of_row : all) sum.add(of_row[threadIdx.x]);
  arguments.operands.statistics[int64_t{blockIdx.x} * kDim + threadIdx.x] = sum;
}

/// A block takes one KV head, and a thread one column.
__global__ void head_statistics_kernel(const __grid_constant__ QuantisedOperands operands) {
  const int chunks = num_chunks(operands);
  const ColumnStatistics* column =
      operands.statistics + int64_t{blockIdx.x} * chunks * blockDim.x + threadIdx.x;
  ColumnStatistics sum{};
#pragma unroll 16
  for (int chunk = 0; chunk < chunks; ++chunk) sum.add(column[int64_t{chunk} * blockDim.x]);
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const float mean = sum.key_sum / sum.keys;
  // A mean that a few huge keys have made would drown all others. One that is not finite fails too.
  operands.key_means[index] = mean * mean > kLeastMeanShare * sum.key_squares / sum.keys ? mean : 0;
  operands.value_scales[index] = fmaxf(sum.value_max, kTiny) / kMaxE4m3;
}

/// A row of q or k. Each of kDim / 16 neighbouring lanes holds 16 columns.
template <int kDim>
struct Row {
  static constexpr int kRowLanes = kDim / kCoreDepth;
  float x[kCoreDepth];

  __device__ __forceinline__ static int column() { return threadIdx.x % kRowLanes * kCoreDepth; }

  template <class Join>
  __device__ __forceinline__ static float over_lanes(float value, Join join) {
#pragma unroll
    for (int bit = 1; bit < kRowLanes; bit *= 2)
      value = join(value, __shfl_xor_sync(ptx::kAllLanes, value, bit));
    return value;
  }

  /// Spreads each column over all, so that a few large ones do not decide the scale. Products of
  /// rows grow by kDim, and are otherwise the same. This is Hadamard's transform, after arbitrary
  /// signs that keep a constant row from ending up in one column.
  __device__ __forceinline__ void rotate() {
    const uint32_t signs = (column() + 16) * 0x9e3779b1U * (column() + 77) >> 12;
#pragma unroll
    for (int i = 0; i < kCoreDepth; ++i)
      x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (signs >> i << 31));
#pragma unroll
    for (int bit = 1; bit < kCoreDepth; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kCoreDepth; ++i) {
        if ((i & bit) != 0) continue;
        const float sum = x[i] + x[i + bit];
        x[i + bit] = x[i] - x[i + bit];
        x[i] = sum;
      }
    }
#pragma unroll
    for (int bit = 1; bit < kRowLanes; bit *= 2) {
      const float sign = (lane() & bit) != 0 ? -1 : 1;
#pragma unroll
      for (float& value : x) value = fmaf(value, sign, __shfl_xor_sync(ptx::kAllLanes, value, bit));
    }
  }

  /// The scale at which the row fills INT8. It is not finite if a rotated row is not.
  __device__ __forceinline__ float scale() const {
    float top = kTiny;
#pragma unroll
    for (const float value : x) top = fmaxf(top, fabsf(value));
    return over_lanes(top, fmaxf) * (1 / kMaxInt8) + 0 * x[0];
  }

  __device__ __forceinline__ void store(float scale, uint8_t* slot, int row) const {
    // The sum has the rounded integer in its last byte.
    constexpr float kRounder = 3 << 22;
    const float inverse = __fdividef(1, scale);
    const auto pair = [&](int i) {
      return __byte_perm(__float_as_uint(fmaf(x[i], inverse, kRounder)),
                         __float_as_uint(fmaf(x[i + 1], inverse, kRounder)), 0x40);
    };
    const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
    const int core = row / kCoreRows * kRowLanes + column() / kCoreDepth;
    *reinterpret_cast<uint4*>(slot + core * kCoreBytes + row % kCoreRows * kCoreDepth) = {
        word(0), word(4), word(8), word(12)};
  }
};

/// The rows of a step's slots whose scores one lane holds.
constexpr int kLaneRows = 4;
constexpr int kQuads = kSlotTokens / kLaneRows;

/// The scale that the block's keys share, which spares the main kernel a product for each score.
/// A key keeps its own if that is much finer.
template <int kDim>
__device__ __forceinline__ float shared_scale(float own, bool is_real) {
  constexpr int kWarps = Row<kDim>::kRowLanes * kStepSlots * kLaneRows / kLanes;
  __shared__ uint32_t of_warps[kWarps];
  // Positive floats compare as their bits do.
  of_warps[warp()] = __reduce_max_sync(ptx::kAllLanes, __float_as_uint(fmaxf(own, 0)));
  __syncthreads();
  const float largest =
      __uint_as_float(__reduce_max_sync(ptx::kAllLanes, of_warps[lane() % kWarps]));
  return !is_real || own * kMostCoarsening >= largest ? largest : own;
}

/// A block takes the kLaneRows rows of one quad from kStepSlots slots.
template <int kDim, Side kSide>
__global__ __launch_bounds__(2 * kDim) void round_rows_kernel(
    const __grid_constant__ Arguments arguments) {
  constexpr bool kIsQuery = kSide == Side::kQueries;
  const AttentionParams& params = arguments.params;
  const QuantisedOperands& operands = arguments.operands;
  const int slots = kIsQuery ? operands.query_slots : operands.key_slots;
  const int block_row = threadIdx.x / Row<kDim>::kRowLanes;
  const int steps = slots / kStepSlots;
  const int head = blockIdx.x / kQuads / steps;
  const int number = blockIdx.x / kQuads % steps * kStepSlots + block_row / kLaneRows;
  const int place = blockIdx.x % kQuads * kLaneRows + block_row % kLaneRows;
  const int row = key_at(place);
  const int column = Row<kDim>::column();
  const Head source(params, kIsQuery ? params.q : params.k, kSide, head);
  const Slot slot = source.real(source.slot(number), 1U << row);
  Row<kDim> values;
  source.read<kVectorElements>(values.x, slot, row, column);
  source.read<kVectorElements>(values.x + kVectorElements, slot, row, column + kVectorElements);

  const int kv_head =
      kIsQuery ? source.sample * operands.kv_heads + params.heads.kv_head(source.head) : head;
  const auto* means = reinterpret_cast<const float4*>(operands.key_means + kv_head * kDim + column);
  float offset = 0;
#pragma unroll
  for (int n = 0; n < kCoreDepth / 4; ++n) {
    const float4 four = __ldg(means + n);
    const float mean[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kIsQuery) offset += values.x[4 * n + i] * mean[i];
      if (!kIsQuery && slot.rows != 0) values.x[4 * n + i] -= mean[i];
    }
  }

  values.rotate();
  const float scale =
      kIsQuery ? values.scale() : shared_scale<kDim>(values.scale(), slot.rows != 0);
  const int64_t index = int64_t{head} * slots + number;
  values.store(scale, (kIsQuery ? operands.q : operands.k) + index * kSlotTokens * kDim, row);
  if constexpr (kIsQuery) {
    offset = Row<kDim>::over_lanes(offset, [](float a, float b) { return a + b; });
    const float factor = params.scale * kLog2E;
    if (column == 0) {
      operands.query_scales[index * kSlotTokens + row] = {scale * factor / kDim + FLT_MIN,
                                                          offset * factor};
    }
  } else if (column == 0) {
    operands.key_scales[index * kSlotTokens + place] = scale;
  }
}

__device__ __forceinline__ float nearest_e4m3(float value) {
  uint32_t halves;
  asm("{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, %1, %1;"
      " cvt.rn.f16x2.e4m3x2 %0, pair; }"
      : "=r"(halves)
      : "f"(value));
  return ptx::unpack<__half>(halves).x;
}

/// Leans each of a column's values against the rounding errors of those before, so that they cancel
/// for a query that spreads its weight. None moves by more than half a step of its own.
__device__ __forceinline__ void balance_errors(float (&values)[kSlotTokens]) {
  float owed = 0;
#pragma unroll
  for (float& value : values) {
    const float exact = value;
    const float limit = fabsf(exact) / 32;
    value += fminf(fmaxf(owed / 8, -limit), limit);
    owed += exact - nearest_e4m3(value);
  }
}

/// A thread transposes two columns of a slot.
template <int kDim>
__global__ __launch_bounds__(kThreads) void round_values_kernel(
    const __grid_constant__ Arguments arguments) {
  const QuantisedOperands& operands = arguments.operands;
  constexpr int kSlotThreads = kDim / 2;
  constexpr int kBlockSlots = kThreads / kSlotThreads;
  const int blocks = operands.key_slots / kBlockSlots;
  const int head = blockIdx.x / blocks;
  const int number = blockIdx.x % blocks * kBlockSlots + threadIdx.x / kSlotThreads;
  const int thread = threadIdx.x % kSlotThreads;
  const Head source(arguments.params, arguments.params.v, Side::kKeys, head);
  const Slot slot = source.real(source.slot(number), kWholeSlot);
  const int column = 2 * thread;
  float values[kSlotTokens][2];
#pragma unroll
  for (int place = 0; place < kSlotTokens; ++place)
    source.read<2>(values[place], slot, key_at(place), column);

  uint4* rows = reinterpret_cast<uint4*>(operands.v) +
                (int64_t{head} * operands.key_slots + number) * value_rows(kDim);
  const uint32_t ones = pack_e4m3(1, 1, 1, 1);
  if (thread < kCoreRows) rows[kDim + thread] = {ones, ones, ones, ones};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float inverse = 1 / operands.value_scales[head * kDim + column + i];
    float x[kSlotTokens];
#pragma unroll
    for (int place = 0; place < kSlotTokens; ++place) x[place] = values[place][i] * inverse;
    balance_errors(x);
    const auto word = [&](int place) {
      return pack_e4m3(x[place], x[place + 1], x[place + 2], x[place + 3]);
    };
    rows[column + i] = {word(0), word(4), word(8), word(12)};
  }
}

template <int kDim>
cudaError_t quantise_at(const Arguments& arguments, cudaStream_t stream) {
  const QuantisedOperands& operands = arguments.operands;
  const int64_t heads = int64_t{arguments.params.batch} * arguments.params.heads.count;
  const int64_t kv_heads = int64_t{arguments.params.batch} * operands.kv_heads;
  const int64_t key_steps = kv_heads * operands.key_slots / kStepSlots;
  const int64_t query_steps = heads * operands.query_slots / kStepSlots;
  const auto start = [&](auto kernel, int64_t blocks, int threads) {
    return launch(kernel, {blocks, threads}, stream, arguments);
  };
  SEQWEAVE_TRY(start(chunk_statistics_kernel<kDim>, kv_heads * num_chunks(operands), kThreads));
  SEQWEAVE_TRY(launch(head_statistics_kernel, {kv_heads, kDim}, stream, operands));
  SEQWEAVE_TRY(
      start(round_values_kernel<kDim>, key_steps * kStepSlots * kDim / 2 / kThreads, kThreads));
  SEQWEAVE_TRY(start(round_rows_kernel<kDim, Side::kKeys>, key_steps * kQuads, 2 * kDim));
  return start(round_rows_kernel<kDim, Side::kQueries>, query_steps * kQuads, 2 * kDim);
}

}  // namespace

QuantisedOperands QuantisedOperands::in(void* memory, const AttentionParams& params) {
  const auto slots = [](const Tokens& tokens) {
    return ceil_div(tokens.num_slots() + 1, kStepSlots) * kStepSlots;
  };
  QuantisedOperands operands{.query_slots = slots(params.mask.queries),
                             .key_slots = slots(params.mask.keys),
                             .kv_heads = params.heads.count_on(Side::kKeys)};
  const size_t dim = padded_head_dim(params);
  const size_t batch = params.batch;
  const size_t kv_heads = batch * operands.kv_heads;
  const size_t queries = batch * params.heads.count * operands.query_slots * kSlotTokens;
  const size_t keys = kv_heads * operands.key_slots * kSlotTokens;
  WorkspaceCursor cursor(memory);
  operands.q = cursor.take<uint8_t>(queries * dim);
  operands.k = cursor.take<uint8_t>(keys * dim);
  operands.v = cursor.take<uint8_t>(keys * value_rows(dim));
  operands.query_scales = cursor.take<QueryScale>(queries);
  operands.key_scales = cursor.take<float>(keys);
  operands.key_means = cursor.take<float>(kv_heads * dim);
  operands.value_scales = cursor.take<float>(kv_heads * dim);
  operands.statistics = cursor.take<ColumnStatistics>(kv_heads * num_chunks(operands) * dim);
  operands.bytes = cursor.bytes();
  return operands;
}

cudaError_t quantise(const AttentionParams& params, const QuantisedOperands& operands,
                     cudaStream_t stream) {
  return padded_head_dim(params) == 64 ? quantise_at<64>({params, operands}, stream)
                                       : quantise_at<128>({params, operands}, stream);
}

}  // namespace seqweave::kernels::sm90
