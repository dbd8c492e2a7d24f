// Checks and times our kernels without torch, so that it builds in seconds while tuning.
//
//   kernel_harness check FAMILY   small problems against float64; fit for compute-sanitizer
//   kernel_harness time FAMILY [CASES]   forward and backward of the cases that match a regex
#include <cuda_bf16.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <regex>
#include <stdexcept>
#include <string>
#include <vector>

#include "attention/kernels/dropout.h"
#include "attention/kernels/sm80/portable.h"
#include "attention/kernels/sm90/hopper.h"
#include "attention/layout/modes.h"
#include "attention/layout/tile_plan.h"

namespace {

using namespace seqweave;
using namespace seqweave::kernels;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

enum class Family { kPortable, kHopper };

struct Case {
  std::string name;
  int tokens;
  int heads;
  int group_size;
  int dim;
  bool causal = false;
  std::optional<SparsityConfig> sparsity{};
  int window = 0;
  bool ragged = false;  ///< Packed documents and key padding.
  float dropout = 0;
};

class Problem {
 public:
  Problem(const Case& c, Family family) : case_(c), family_(family) {
    params_ = {.dtype = DataType::kBfloat16,
               .batch = 1,
               .head_dim = c.dim,
               .scale = 1 / std::sqrt(static_cast<float>(c.dim)),
               .heads = {c.heads, 0, c.group_size}};
    Mask& mask = params_.mask;
    mask.queries.append({0, c.tokens});
    mask.keys = mask.queries;
    mask.band = Band::of(c.causal, c.window);
    mask.sequence_length = c.tokens;
    if (c.ragged) {
      for (int t = 0; t < c.tokens; ++t) {
        documents_.push_back({t / 150 * 150, std::min(t / 150 * 150 + 150, c.tokens)});
        real_keys_.push_back(t % 150 > 20 && t % 7 != 0);
      }
      mask.documents = upload(documents_);
      mask.key_mask = reinterpret_cast<bool*>(upload(real_keys_));
    }
    if (c.dropout > 0) {
      params_.dropout = {upload(std::vector<int64_t>{kSeed}), dropout::threshold(c.dropout),
                         1 / (1 - c.dropout), 0};
    }
    const int kv_heads = c.heads / c.group_size;
    params_.q = tensor(c.heads, true);
    params_.k = tensor(kv_heads, true);
    params_.v = tensor(kv_heads, true);
    params_.out = tensor(c.heads, false);
    params_.lse = upload(std::vector<float>(size_t(c.heads) * c.tokens, NAN));
    grads_ = {tensor(c.heads, true), tensor(c.heads, false), tensor(kv_heads, false),
              tensor(kv_heads, false),
              upload(std::vector<RowStatistics>(size_t(c.heads) * c.tokens, {NAN, NAN}))};
    if (c.sparsity) make_plans();
    if (family == Family::kHopper) {
      workspace_ = allocate(
          std::max(sm90::forward_workspace_bytes(params_, plan(Pass::kForward)),
                   sm90::backward_workspace_bytes(params_, plan(Pass::kKeyValueGradient))));
    }
  }

  void forward() const {
    const PlanView& view = plan(Pass::kForward);
    check(family_ == Family::kHopper ? sm90::forward(params_, view, workspace_, nullptr)
                                     : sm80::forward(params_, view, nullptr));
  }

  void backward() const {
    const PlanView& of_keys = plan(Pass::kKeyValueGradient);
    if (family_ == Family::kHopper) {
      return check(sm90::backward(params_, grads_, of_keys, workspace_, nullptr));
    }
    check(sm80::row_statistics(params_, grads_, nullptr));
    check(sm80::query_gradient(params_, grads_, plan(Pass::kQueryGradient), nullptr));
    check(sm80::key_value_gradient(params_, grads_, of_keys, nullptr));
  }

  double plan_milliseconds() const { return plan_milliseconds_; }

  /// Calls `visit(keys)` for the ranges of keys that layout and band give a query.
  template <class Visit>
  void for_each_key_range(int head, int query, const Visit& visit) const {
    const Interval reach =
        params_.mask.band.reach(Side::kQueries, {query, query + 1}).intersect({0, case_.tokens});
    if (!table_) return visit(reach);
    const int block = table_->shape().block;
    table_->for_each_block(table_->pattern(head), query / block, [&](int column) {
      visit(reach.intersect({column * block, (column + 1) * block}));
    });
  }

  double attended_pairs() const {
    const int patterns = table_ ? table_->shape().num_patterns : 1;
    double pairs = 0;
    for (int head = 0; head < patterns; ++head) {
      for (int query = 0; query < case_.tokens; ++query) {
        for_each_key_range(head, query, [&](Interval keys) { pairs += keys.size(); });
      }
    }
    return pairs * case_.heads / patterns;
  }

  /// The largest relative error of out, dq, dk and dv; NaN if an element is unwritten.
  double error() const {
    const Values q = download(params_.q), k = download(params_.k), v = download(params_.v);
    const Values grad_out = download(grads_.grad_out);
    Values out(q.size()), dq(q.size()), dk(k.size()), dv(k.size());
    const int dim = case_.dim;
    const auto dot = [&](const double* a, const double* b) {
      return std::inner_product(a, a + dim, b, 0.0);
    };
    const auto add = [&](double* to, double factor, const double* from) {
      for (int d = 0; d < dim; ++d) to[d] += factor * from[d];
    };
    for (int row = 0; row < case_.tokens * case_.heads; ++row) {
      const int query = row / case_.heads, head = row % case_.heads, i = row * dim;
      const auto at = [&](int key) {
        return key * params_.k.token_stride + head / case_.group_size * dim;
      };
      const auto score = [&](int key) { return std::exp(dot(&q[i], &k[at(key)]) * params_.scale); };
      const std::vector<int> keys = visible_keys(head, query);
      double sum = 0;
      for (int key : keys) sum += score(key);
      for (int key : keys) add(&out[i], score(key) / sum * gain(head, query, key), &v[at(key)]);
      for (int key : keys) {
        const double weight = score(key) / sum, kept = gain(head, query, key);
        const double grad = kept * dot(&grad_out[i], &v[at(key)]) - dot(&grad_out[i], &out[i]);
        add(&dq[i], weight * grad * params_.scale, &k[at(key)]);
        add(&dk[at(key)], weight * grad * params_.scale, &q[i]);
        add(&dv[at(key)], weight * kept, &grad_out[i]);
      }
    }
    double worst = 0;
    for (const auto& [view, expected] : {std::pair{params_.out, &out},
                                         {grads_.grad_q, &dq},
                                         {grads_.grad_k, &dk},
                                         {grads_.grad_v, &dv}}) {
      const Values actual = download(view);
      double difference = 0, norm = 0;
      for (size_t n = 0; n < actual.size(); ++n) {
        difference += std::pow(actual[n] - (*expected)[n], 2);
        norm += std::pow((*expected)[n], 2);
      }
      if (std::isnan(difference)) return NAN;
      worst = std::max(worst, std::sqrt(difference / norm));
    }
    return worst;
  }

 private:
  using Values = std::vector<double>;
  static constexpr int64_t kSeed = 0x123456789abcdef;

  /// Filled with NaN.
  void* allocate(size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    allocations_.emplace_back(memory, cudaFree);
    check(cudaMemset(memory, 0xff, bytes));
    return memory;
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    void* memory = allocate(values.size() * sizeof(T));
    check(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return static_cast<T*>(memory);
  }

  /// Random for an input, NaN for an output.
  TensorView tensor(int heads, bool is_input) {
    const int64_t size = int64_t{case_.tokens} * heads * case_.dim;
    auto* data = static_cast<uint16_t*>(allocate(2 * size));
    // Drawing every element of a large tensor would take longer than the benchmark.
    std::vector<__nv_bfloat16> values(is_input ? std::min<int64_t>(size, 500009) : 0);
    std::normal_distribution<float> normal;
    for (__nv_bfloat16& value : values) value = normal(random_);
    for (int64_t n = 0; is_input && n < size; n += std::ssize(values)) {
      check(cudaMemcpy(data + n, values.data(), 2 * std::min<int64_t>(size - n, std::ssize(values)),
                       cudaMemcpyHostToDevice));
    }
    return {data, size, case_.dim, heads * case_.dim};
  }

  Values download(const TensorView& view) const {
    std::vector<__nv_bfloat16> values(size_t(case_.tokens) * view.token_stride);
    check(cudaMemcpy(values.data(), view.data, values.size() * 2, cudaMemcpyDeviceToHost));
    Values wide;
    for (const __nv_bfloat16 value : values) wide.push_back(static_cast<float>(value));
    return wide;
  }

  const PlanView& plan(Pass pass) const { return plans_[static_cast<int>(pass)]; }

  void make_plans() {
    const auto start = std::chrono::steady_clock::now();
    words_ = layout::encode_mode(*case_.sparsity, case_.heads, case_.tokens);
    table_.emplace(words_);
    const bool is_hopper = family_ == Family::kHopper;
    for (Pass pass : {Pass::kForward, Pass::kQueryGradient, Pass::kKeyValueGradient}) {
      if (is_hopper && pass == Pass::kQueryGradient) continue;
      const int slots = (is_hopper ? sm90::owned_slots : sm80::owned_slots)(pass, case_.dim);
      plans_[static_cast<int>(pass)] = layout::build_tile_plan(*table_, {owned_side(pass),
                                                                         {slots, is_hopper},
                                                                         params_.heads,
                                                                         params_.mask.queries,
                                                                         params_.mask.keys,
                                                                         params_.mask.band})
                                           .view([&](const auto& array) { return upload(array); });
    }
    plan_milliseconds_ =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }

  std::vector<int> visible_keys(int head, int query) const {
    std::vector<int> keys;
    for_each_key_range(head, query, [&](Interval range) {
      for (int key = range.begin; key < range.end; ++key) {
        if (!case_.ragged || (real_keys_[key] && documents_[query].contains(key))) {
          keys.push_back(key);
        }
      }
    });
    return keys;
  }

  double gain(uint32_t head, uint32_t query, uint32_t key) const {
    if (case_.dropout == 0) return 1;
    const auto token_key = [&](Side side, uint32_t position) {
      return dropout::token_key(
          dropout::stream<uint32_t>(side, kSeed & dropout::kLow32, kSeed >> 32, 0, head), position);
    };
    const uint32_t draw =
        dropout::draw(token_key(Side::kQueries, query), token_key(Side::kKeys, key));
    return draw >= params_.dropout.threshold ? params_.dropout.keep_scale : 0;
  }

  Case case_;
  Family family_;
  void* workspace_ = nullptr;
  std::mt19937 random_;
  std::vector<std::shared_ptr<void>> allocations_;
  std::vector<Interval> documents_;
  std::vector<uint8_t> real_keys_;
  std::vector<int32_t> words_;
  std::optional<layout::BlockTable> table_;
  AttentionParams params_{};
  GradientParams grads_{};
  PlanView plans_[3]{};
  double plan_milliseconds_ = 0;
};

SparsityConfig fixed(int block) {
  return {.block = block};
}

SparsityConfig per_head_causal() {
  return {.different_layout_per_head = true,
          .unidirectional = true,
          .num_local_blocks = 8,
          .num_different_global_patterns = 8};
}

SparsityConfig bigbird(int block) {
  return {.mode = SparsityMode::kBigBird, .block = block, .num_random_blocks = 3};
}

int check_all(Family family) {
  // bf16 operands give about 3e-3.
  constexpr double kTolerance = 6e-3;
  int failures = 0;
  for (const int dim : {40, 64, 104, 128, 256}) {
    for (const Case& c : {
             Case{"full", 201, 2, 1, dim},
             Case{"causal, dropout", 333, 2, 2, dim, true, {}, 0, false, 0.25F},
             Case{"window, documents, padding", 410, 2, 2, dim, false, {}, 70, true},
             Case{"causal, many items", 520, 60, 1, dim, true, {}, 40},
             Case{"causal, GQA", 700, 2, 2, dim, true},
             Case{"fixed 16", 403, 1, 1, dim, false, fixed(16)},
             Case{"per-head, GQA", 1100, 4, 2, dim, true, per_head_causal()},
             Case{"bigbird 48", 700, 1, 1, dim, false, bigbird(48)},
             Case{"long, split lists",
                  4400,
                  2,
                  2,
                  dim,
                  false,
                  {{.mode = SparsityMode::kLongformer}}},
             Case{"all at once", 500, 2, 2, dim, true, bigbird(32), 100, true, 0.1F},
         }) {
      if (family == Family::kHopper && (c.dropout > 0 || dim > sm90::kMaxHeadDim)) continue;
      const Problem problem(c, family);
      problem.forward();
      problem.backward();
      const double error = problem.error();
      const bool ok = error < kTolerance;
      std::printf("%-4s dim %3d  %-28s %.1e\n", ok ? "ok" : "FAIL", dim, c.name.c_str(), error);
      failures += ok ? 0 : 1;
    }
  }
  return failures == 0 ? 0 : 1;
}

/// The medians of forward and of backward. They alternate without a pause, as in training: a GPU at
/// its power limit runs a short burst several percent faster.
std::array<float, 2> median_milliseconds(const Problem& problem) {
  constexpr int kWarmUps = 6;
  constexpr int kRounds = 15;
  std::vector<cudaEvent_t> marks(2 * kRounds + 1);
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark));
  for (int n = -2 * kWarmUps; n < 2 * kRounds; ++n) {
    if (n == 0) check(cudaEventRecord(marks[0]));
    n % 2 == 0 ? problem.forward() : problem.backward();
    if (n >= 0) check(cudaEventRecord(marks[n + 1]));
  }
  check(cudaDeviceSynchronize());
  std::array<float, 2> medians{};
  for (int pass = 0; pass < 2; ++pass) {
    std::vector<float> times(kRounds);
    for (int n = 0; n < kRounds; ++n) {
      check(cudaEventElapsedTime(&times[n], marks[2 * n + pass], marks[2 * n + pass + 1]));
    }
    std::sort(times.begin(), times.end());
    medians[pass] = times[kRounds / 2];
  }
  for (const cudaEvent_t mark : marks) check(cudaEventDestroy(mark));
  return medians;
}

int time_all(Family family, const std::regex& names) {
  constexpr int kTokens = 32768;
  std::printf("%-18s %8s %8s %8s %8s %8s\n", "", "plan ms", "forward", "backward", "sum",
              "TFLOP/s");
  for (const Case& c : {
           Case{"full", kTokens, 16, 1, 128},
           Case{"causal", kTokens, 16, 1, 128, true},
           Case{"causal, 8K", kTokens / 4, 64, 1, 128, true},
           Case{"full, dim 64", kTokens, 32, 1, 64},
           Case{"causal, dim 64", kTokens, 32, 1, 64, true},
           Case{"fixed 64", kTokens, 16, 1, 128, false, fixed(64)},
           Case{"fixed 16", kTokens, 16, 1, 128, false, fixed(16)},
           Case{"per-head causal", kTokens, 16, 1, 128, true, per_head_causal()},
           Case{"bigbird 64", kTokens, 16, 1, 128, false, bigbird(64)},
           Case{"bslongformer 16",
                kTokens,
                16,
                1,
                128,
                false,
                {{.mode = SparsityMode::kLongformer}}},
       }) {
    if (!std::regex_match(c.name, names)) continue;
    const Problem problem(c, family);
    const auto [forward, backward] = median_milliseconds(problem);
    std::printf("%-18s %8.1f %8.2f %8.2f %8.2f %8.0f\n", c.name.c_str(),
                problem.plan_milliseconds(), forward, backward, forward + backward,
                3.5 * 4 * c.dim * problem.attended_pairs() / (forward + backward) * 1e-9);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 2 || words.size() > 3 || (words[0] != "check" && words[0] != "time") ||
      (words[1] != "portable" && words[1] != "hopper")) {
    std::fputs("usage: kernel_harness check|time portable|hopper [CASES]\n", stderr);
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const Family family = words[1] == "hopper" ? Family::kHopper : Family::kPortable;
  try {
    return words[0] == "check" ? check_all(family)
                               : time_all(family, std::regex(words.size() == 3 ? words[2] : ".*"));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kernel_harness: %s\n", error.what());
    return 1;
  }
}
