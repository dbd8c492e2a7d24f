// A problem's results in float64, on the CPU.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "benchmarks/harness/problem.cuh"

namespace seqweave::harness {

class Reference {
 public:
  explicit Reference(const Problem& problem)
      : problem_(problem),
        q_(download(problem.params.q)),
        k_(download(problem.params.k)),
        v_(download(problem.params.v)),
        grad_out_(download(problem.grads.grad_out)),
        out_(q_.size()),
        dq_(q_.size()),
        dk_(k_.size()),
        dv_(k_.size()) {
    for (int query = 0; query < problem.of.tokens; ++query) {
      for (int head = 0; head < problem.of.heads; ++head) add_row(head, query);
    }
  }

  /// The largest relative error of any so many tokens of out, dq, dk or dv; NaN if an element is
  /// unwritten.
  double error(int tokens) const {
    const GradientParams& grads = problem_.grads;
    double worst = 0;
    for (const auto& [view, expected] : {std::pair{problem_.params.out, &out_},
                                         {grads.grad_q, &dq_},
                                         {grads.grad_k, &dk_},
                                         {grads.grad_v, &dv_}}) {
      const Values actual = download(view);
      const size_t size = size_t(tokens) * view.token_stride;
      for (size_t first = 0; first < actual.size(); first += size) {
        // Where the exact result is zero, so must ours be, but for float32 rounding.
        double difference = 0, norm = 1e-8 * size;
        for (size_t n = first; n < std::min(first + size, actual.size()); ++n) {
          difference += std::pow(actual[n] - (*expected)[n], 2);
          norm += std::pow((*expected)[n], 2);
        }
        if (std::isnan(difference)) return NAN;
        worst = std::max(worst, std::sqrt(difference / norm));
      }
    }
    return worst;
  }

 private:
  using Values = std::vector<double>;

  struct Pair {
    int key;  ///< Its offset in k and v.
    double unnormalised_weight;
    double slope;  ///< Of the score, against q . k.
    double gain;
  };

  static Values download(const TensorView& view) {
    std::vector<__nv_bfloat16> values(view.sample_stride);
    check(cudaMemcpy(values.data(), view.data, values.size() * 2, cudaMemcpyDeviceToHost));
    Values wide;
    for (const __nv_bfloat16 value : values) wide.push_back(static_cast<float>(value));
    return wide;
  }

  void add_row(int head, int query) {
    const Case& c = problem_.of;
    const double scale = problem_.params.scale;
    const auto dot = [&](const double* a, const double* b) {
      return std::inner_product(a, a + c.dim, b, 0.0);
    };
    const auto add = [&](double* to, double factor, const double* from) {
      for (int d = 0; d < c.dim; ++d) to[d] += factor * from[d];
    };
    const int i = (query * c.heads + head) * c.dim;
    std::vector<Pair> pairs;
    double sum = std::exp(problem_.sinks[head]);
    for (const int key : problem_.visible_keys(head, query)) {
      const int j = key * problem_.params.k.token_stride + head / c.group_size * c.dim;
      double score = dot(&q_[i], &k_[j]) * scale;
      const double squashed = c.softcap > 0 ? std::tanh(score / c.softcap) : 0;
      if (c.softcap > 0) score = c.softcap * squashed;
      score -= problem_.slopes[head] * std::abs(query - key);
      pairs.push_back(
          {j, std::exp(score), scale * (1 - squashed * squashed), gain(head, query, key)});
      sum += pairs.back().unnormalised_weight;
    }
    for (const Pair& pair : pairs)
      add(&out_[i], pair.unnormalised_weight / sum * pair.gain, &v_[pair.key]);
    const double out_dot_grad = dot(&grad_out_[i], &out_[i]);
    for (const Pair& pair : pairs) {
      const double weight = pair.unnormalised_weight / sum;
      const double grad =
          weight * (pair.gain * dot(&grad_out_[i], &v_[pair.key]) - out_dot_grad) * pair.slope;
      add(&dq_[i], grad, &k_[pair.key]);
      add(&dk_[pair.key], grad, &q_[i]);
      add(&dv_[pair.key], weight * pair.gain, &grad_out_[i]);
    }
  }

  double gain(uint32_t head, uint32_t query, uint32_t key) const {
    if (problem_.of.dropout == 0) return 1;
    const auto token_key = [&](Side side, uint32_t position) {
      return dropout::token_key(dropout::stream<uint32_t>(side, Problem::kSeed & dropout::kLow32,
                                                          Problem::kSeed >> 32, 0, head),
                                position);
    };
    const uint32_t draw =
        dropout::draw(token_key(Side::kQueries, query), token_key(Side::kKeys, key));
    return draw >= problem_.params.dropout.threshold ? problem_.params.dropout.keep_scale : 0;
  }

  const Problem& problem_;
  Values q_, k_, v_, grad_out_, out_, dq_, dk_, dv_;
};

}  // namespace seqweave::harness
