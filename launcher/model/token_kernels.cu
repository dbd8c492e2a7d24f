#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/common/rows.cuh"
#include "launcher/model/token_kernels.h"

namespace seqweave::launcher::token_kernels {
namespace {

constexpr int kThreads = 256;
using kernels::sum_over_block;
using kernels::Vector;
static_assert(kVector == kernels::kVectorElements);

__device__ int64_t thread_number() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

template <class Element>
__global__ void rotate_kernel(Rotation of) {
  const int64_t half = of.pairs / kVector;
  const int64_t head = thread_number() / half;
  const int64_t column = thread_number() - head * half;
  if (head >= of.batch * of.tokens * of.heads) return;
  const int64_t place = 2 * head * half + column;
  const int64_t angle = head / of.heads % of.tokens * half + column;
  const Vector x = Vector::read<Element>(of.input, place);
  const Vector y = Vector::read<Element>(of.input, place + half);
  const Vector cos = Vector::read<float>(of.cos, angle);
  const Vector sin = Vector::read<float>(of.sin, angle);
  Vector::of([&](int n) {
    return x[n] * cos[n] - of.direction * y[n] * sin[n];
  }).template write<Element>(of.output, place);
  Vector::of([&](int n) {
    return y[n] * cos[n] + of.direction * x[n] * sin[n];
  }).template write<Element>(of.output, place + half);
}

template <class Element>
__global__ void gate_kernel(Gating of) {
  const int64_t place = thread_number();
  if (place * kVector >= of.size) return;
  const Vector gate = Vector::read<Element>(of.gate, place);
  const Vector up = Vector::read<Element>(of.up, place);
  const Vector sigmoid = Vector::of([&](int n) { return __frcp_rn(1 + __expf(-gate[n])); });
  const auto times_silu = [&](const Vector& factor) {
    return Vector::of([&](int n) { return gate[n] * sigmoid[n] * factor[n]; });
  };
  if (of.grad == nullptr) return times_silu(up).template write<Element>(of.output, place);
  const Vector grad = Vector::read<Element>(of.grad, place);
  times_silu(grad).template write<Element>(of.grad_up, place);
  Vector::of([&](int n) {
    return grad[n] * up[n] * sigmoid[n] * (1 + gate[n] * (1 - sigmoid[n]));
  }).template write<Element>(of.output, place);
}

/// A block for each row. Its second reading finds the row in the cache.
template <class Element>
__global__ void norm_kernel(Norm of) {
  const int columns = of.width / kVector;
  const int64_t row = int64_t{blockIdx.x} * columns;
  float squares = 0;
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    Vector x = Vector::read<float>(of.input, row + column);
    if (of.branch != nullptr) {
      const Vector branch = Vector::read<Element>(of.branch, row + column);
      x = Vector::of([&](int n) { return x[n] + branch[n]; });
      x.write<float>(of.sum, row + column);
    }
    squares += Vector::of([&](int n) { return x[n] * x[n]; }).total();
  }
  const float inverse_rms = rsqrtf(sum_over_block(squares) / of.width + of.epsilon);
  if (threadIdx.x == 0) of.inverse_rms[blockIdx.x] = inverse_rms;
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    const Vector x = Vector::read<float>(of.branch != nullptr ? of.sum : of.input, row + column);
    const Vector gain = Vector::read<float>(of.gain, column);
    Vector::of([&](int n) {
      return x[n] * inverse_rms * gain[n];
    }).template write<Element>(of.output, row + column);
  }
}

/// A block for each part of the rows.
template <class Element>
__global__ void norm_gradient_kernel(NormGradient of) {
  float* gain_terms = &kernels::shared_memory<float>();
  const int columns = of.width / kVector;
  const auto for_each_column = [&](auto visit) {
    for (int column = threadIdx.x; column < columns; column += kThreads) visit(column);
  };
  for_each_column([&](int column) { Vector{}.write<float>(gain_terms, column); });
  for (int64_t row = blockIdx.x; row < of.rows; row += of.parts) {
    const float inverse_rms = of.inverse_rms[row];
    const auto for_each_vector = [&](auto visit) {
      for_each_column([&](int column) {
        const int64_t place = row * columns + column;
        const Vector x = Vector::read<float>(of.sum, place);
        visit(column, place, Vector::of([&](int n) { return x[n] * inverse_rms; }),
              Vector::read<Element>(of.grad_output, place), Vector::read<float>(of.gain, column));
      });
    };
    float along = 0;
    for_each_vector([&](int column, int64_t, Vector unit, Vector grad, Vector gain) {
      const Vector terms = Vector::read<float>(gain_terms, column);
      Vector::of([&](int n) {
        return terms[n] + grad[n] * unit[n];
      }).template write<float>(gain_terms, column);
      along += Vector::of([&](int n) { return grad[n] * gain[n] * unit[n]; }).total();
    });
    along = sum_over_block(along) / of.width;
    for_each_vector([&](int, int64_t place, Vector unit, Vector grad, Vector gain) {
      const Vector direct =
          of.grad_sum != nullptr ? Vector::read<float>(of.grad_sum, place) : Vector{};
      const Vector all = Vector::of(
          [&](int n) { return direct[n] + inverse_rms * (grad[n] * gain[n] - unit[n] * along); });
      all.write<float>(of.grad_input, place);
      if (of.grad_branch != nullptr) all.write<Element>(of.grad_branch, place);
    });
  }
  for_each_column([&](int column) {
    Vector::read<float>(gain_terms, column)
        .write<float>(of.gain_terms, int64_t{blockIdx.x} * columns + column);
  });
}

template <class Arguments>
cudaError_t run(void (*float16)(Arguments), void (*bfloat16)(Arguments), const Arguments& arguments,
                Launch on, int64_t blocks, int shared_bytes = 0) {
  return kernels::launch(on.is_float16 ? float16 : bfloat16, {blocks, kThreads, shared_bytes},
                         on.stream, arguments);
}

int64_t blocks_for(int64_t elements) {
  return (elements / kVector + kThreads - 1) / kThreads;
}

}  // namespace

bool runs_on_current_device() {
  return kernels::is_loadable(gate_kernel<__half>);
}

cudaError_t rotate(const Rotation& of, Launch on) {
  return run(rotate_kernel<__half>, rotate_kernel<__nv_bfloat16>, of, on,
             blocks_for(of.batch * of.tokens * of.heads * of.pairs));
}

cudaError_t gate(const Gating& of, Launch on) {
  return run(gate_kernel<__half>, gate_kernel<__nv_bfloat16>, of, on, blocks_for(of.size));
}

cudaError_t normalise(const Norm& of, Launch on) {
  return run(norm_kernel<__half>, norm_kernel<__nv_bfloat16>, of, on, of.rows);
}

cudaError_t differentiate(const NormGradient& of, Launch on) {
  return run(norm_gradient_kernel<__half>, norm_gradient_kernel<__nv_bfloat16>, of, on, of.parts,
             of.width * sizeof(float));
}

}  // namespace seqweave::launcher::token_kernels
