#include <cfloat>

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/common/rows.cuh"
#include "src/training/logits_kernel.h"

namespace seqweave::detail::logits_kernel {
namespace {

using kernels::Vector;
static_assert(kVector == kernels::kVectorElements);
constexpr int kThreads = 1024;

/// A block for each row, which it reads twice.
template <class Element>
__global__ __launch_bounds__(kThreads) void row_kernel(Arguments of) {
  const int columns = of.vocabulary / kVector;
  const int64_t row = int64_t{blockIdx.x} * columns;
  const int64_t label = of.labels[blockIdx.x];
  const auto capped = [&](float x) {
    return of.softcap > 0 ? of.softcap * tanhf(x / of.softcap) : x;
  };
  const auto read = [&](int column) {
    const Vector logits = Vector::read<Element>(of.logits, row + column);
    return Vector::of([&](int n) { return capped(logits[n]); });
  };

  // Not -inf, which a masked logit may be.
  float own_most = -FLT_MAX;
  float own_sum = 0;
#pragma unroll 2
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    const Vector x = read(column);
    const float before = own_most;
#pragma unroll
    for (const float value : x.at) own_most = fmaxf(own_most, value);
    own_sum = own_sum * __expf(before - own_most) +
              Vector::of([&](int n) { return __expf(x[n] - own_most); }).total();
  }
  const float most =
      kernels::over_block(own_most, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
  const float log_sum = logf(kernels::sum_over_block(own_sum * __expf(own_most - most)));
  const float loss = log_sum - (capped(of.picked[blockIdx.x]) - most);
  if (threadIdx.x == 0) of.losses[blockIdx.x] = label < 0 ? 0 : loss;
  if (of.scale == nullptr) return;

  const float scale = label < 0 ? 0 : *of.scale;
  const float of_label = expm1f(-loss);
  const float inverse_cap = of.softcap > 0 ? 1 / of.softcap : 0;
#pragma unroll 2
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    const Vector x = read(column);
    Vector::of([&](int n) {
      const float grad = column * kVector + n == label ? of_label : __expf(x[n] - most - log_sum);
      const float squashed = of.softcap > 0 ? x[n] * inverse_cap : 0;
      return grad * (1 - squashed * squashed) * scale;
    }).template write<Element>(of.logits, row + column);
  }
}

}  // namespace

bool runs_on_current_device() {
  return kernels::is_loadable(row_kernel<__half>);
}

cudaError_t run(const Arguments& arguments, cudaStream_t stream) {
  return kernels::launch(arguments.is_float16 ? row_kernel<__half> : row_kernel<__nv_bfloat16>,
                         {arguments.rows, kThreads}, stream, arguments);
}

}  // namespace seqweave::detail::logits_kernel
