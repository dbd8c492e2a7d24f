// A case's tensors and plans on the GPU.
#pragma once

#include <cuda_bf16.h>

#include <chrono>
#include <cmath>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "attention/kernels/dropout.h"
#include "attention/kernels/sm80/portable.h"
#include "attention/kernels/sm90/hopper.h"
#include "attention/layout/modes.h"
#include "attention/layout/strategy.h"

namespace seqweave::harness {

using namespace kernels;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
std::vector<T> download(const void* memory, size_t count) {
  std::vector<T> values(count);
  check(cudaMemcpy(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

/// All but the first are Hopper's: as the library would choose, or forced.
enum class Family { kPortable, kHopper, kOnePass, kTwoPasses, kNarrow };

/// Each head has its own. Only `kFixed` gets no gradient.
enum class Bias { kNone, kFixed, kRounded, kFloat32 };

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
  float softcap = 0;
  bool alibi = false;
  bool sinks = false;
  Bias bias = Bias::kNone;
  bool has_grad_lse = false;
  int keys = tokens;  ///< `tokens` is the number of queries.
  int value_dim = dim;
  float sharpness = 1;  ///< The scores' standard deviation.
};

class Problem {
 public:
  static constexpr int64_t kSeed = 0x123456789abcdef;

  explicit Problem(const Case& c) : of(c) {
    params = {.dtype = DataType::kBfloat16,
              .batch = 1,
              .scale = c.sharpness / std::sqrt(static_cast<float>(c.dim)),
              .heads = {c.heads, 0, c.group_size},
              .softcap = c.softcap,
              .query_offset = c.keys - c.tokens};
    check(cudaDeviceGetAttribute(&params.multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    describe_mask(params.mask);
    if (c.dropout > 0) {
      params.dropout = {upload(std::vector<int64_t>{kSeed}), dropout::threshold(c.dropout),
                        1 / (1 - c.dropout), 0};
    }
    for (int head = 0; head < c.heads; ++head) {
      slopes.push_back(c.alibi ? 0.1F / (head + 1) : 0);
      sinks.push_back(c.sinks ? 3.F - head : -INFINITY);
    }
    if (c.alibi) params.alibi_slopes = upload(slopes);
    if (c.sinks) params.sinks = upload(sinks);
    const int kv_heads = c.heads / c.group_size;
    params.q = input(tensor(c.tokens, c.heads, c.dim));
    params.k = input(tensor(c.keys, kv_heads, c.dim));
    params.v = input(tensor(c.keys, kv_heads, c.value_dim));
    grads.grad_out = input(tensor(c.tokens, c.heads, c.value_dim));
    grad_lse.resize(size_t(c.heads) * c.tokens);
    if (c.has_grad_lse) {
      for (float& value : grad_lse) value = std::normal_distribution<float>(0, 5)(random_);
      grads.grad_lse = upload(grad_lse);
    }
    if (c.bias != Bias::kNone) draw_bias();
    if (c.sparsity) {
      words_ = layout::encode_mode(*c.sparsity, c.heads, c.tokens);
      table_.emplace(words_);
    }
  }

  /// Makes new outputs, filled with NaN, and the plans. Returns false if the family has no kernel.
  bool prepare(Family family) {
    family_ = family;
    const size_t row_bytes = size_t(of.heads) * of.tokens * sizeof(float);
    const auto like = [&](const TensorView& view) {
      return tensor(view.sample_stride / view.token_stride, view.token_stride / view.width,
                    view.width);
    };
    params.out = like(grads.grad_out);
    params.lse = static_cast<float*>(allocate(row_bytes));
    grads.grad_q = like(params.q);
    grads.grad_k = like(params.k);
    grads.grad_v = like(params.v);
    grads.sink_shares = static_cast<float*>(allocate(row_bytes));
    if (!bias.empty()) grads.grad_bias = score_array(upload(std::vector<float>(bias.size())), true);
    plan_milliseconds = 0;
    if (family == Family::kPortable) {
      if (std::max(of.dim, of.value_dim) > sm80::kMaxHeadDim) return false;
      const auto own = [&](Pass pass) { return plan(pass, sm80::owned_slots(pass, params)); };
      forward_plan_ = own(Pass::kForward);
      backward_plans_ = {own(Pass::kKeyValueGradient), own(Pass::kQueryGradient)};
      workspace_ = allocate(2 * row_bytes);
      return true;
    }
    const std::optional<layout::HopperStrategy> chosen = strategy();
    if (!chosen) return false;
    forward_plan_ = plan(Pass::kForward, chosen->forward_slots);
    backward_plans_ = {plan(Pass::kKeyValueGradient, chosen->key_slots)};
    if (chosen->query_slots > 0) {
      backward_plans_.queries = chosen->query_slots == chosen->forward_slots
                                    ? forward_plan_
                                    : plan(Pass::kQueryGradient, chosen->query_slots);
    }
    workspace_ = allocate(std::max(sm90::forward_workspace_bytes(params, forward_plan_),
                                   sm90::backward_workspace_bytes(params, backward_plans_)));
    return true;
  }

  void forward() const {
    check(family_ == Family::kPortable ? sm80::forward(params, forward_plan_, nullptr)
                                       : sm90::forward(params, forward_plan_, workspace_, {}));
  }

  void backward() const {
    if (family_ != Family::kPortable) {
      return check(sm90::backward(params, grads, backward_plans_, workspace_, {}));
    }
    auto* statistics = static_cast<RowStatistics*>(workspace_);
    check(sm80::row_statistics(params, grads, statistics, nullptr));
    check(sm80::query_gradient(params, grads, statistics, *backward_plans_.queries, nullptr));
    check(sm80::key_value_gradient(params, grads, statistics, backward_plans_.keys, nullptr));
  }

  double attended_pairs() const {
    const int patterns = table_ ? table_->shape().num_patterns : 1;
    double pairs = 0;
    for (int head = 0; head < patterns; ++head) {
      for (int query = 0; query < of.tokens; ++query) {
        for_each_key_range(head, query, [&](Interval keys) { pairs += keys.size(); });
      }
    }
    return pairs * of.heads / patterns;
  }

  std::vector<int> visible_keys(int head, int query) const {
    std::vector<int> keys;
    for_each_key_range(head, query, [&](Interval range) {
      for (int key = range.begin; key < range.end; ++key) {
        if (!of.ragged || (real_keys_[key] && documents_[query].contains(key))) {
          keys.push_back(key);
        }
      }
    });
    return keys;
  }

  const Case of;
  AttentionParams params{};
  GradientParams grads{};
  std::vector<float> slopes, sinks, grad_lse;
  std::vector<float> bias;  ///< Empty for one that gets no gradient.
  double plan_milliseconds = 0;

 private:
  /// Calls `visit(keys)` for the ranges of keys that layout and band give a query.
  template <class Visit>
  void for_each_key_range(int head, int query, const Visit& visit) const {
    const Interval reach =
        params.mask.band.reach(Side::kQueries, {query, query + 1}).intersect({0, of.keys});
    if (!table_) return visit(reach);
    const int block = table_->shape().block;
    table_->for_each_block(table_->pattern(head), query / block, [&](int column) {
      visit(reach.intersect({column * block, (column + 1) * block}));
    });
  }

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

  TensorView tensor(int64_t tokens, int heads, int width) {
    const int64_t size = tokens * heads * width;
    return {static_cast<uint16_t*>(allocate(2 * size)), size, width, heads * width, width};
  }

  ScoreArray score_array(void* data, bool is_float32) const {
    return {.data = data,
            .is_float32 = is_float32,
            .is_vectorised = !is_float32 && of.keys % kVectorElements == 0,
            .head_stride = int64_t{of.tokens} * of.keys,
            .query_stride = of.keys,
            .key_stride = 1};
  }

  void draw_bias() {
    const TensorView rounded = input(tensor(of.tokens, of.heads, of.keys));
    params.bias = score_array(rounded.data, false);
    if (of.bias == Bias::kFixed) return;
    for (const __nv_bfloat16 value : download<__nv_bfloat16>(rounded.data, rounded.sample_stride)) {
      bias.push_back(value);
    }
    if (of.bias == Bias::kFloat32) params.bias = score_array(upload(bias), true);
  }

  TensorView input(const TensorView& view) {
    const int64_t size = view.sample_stride;
    // Drawing every element of a large tensor would take longer than the benchmark.
    std::vector<__nv_bfloat16> values(std::min<int64_t>(size, 200003));
    std::normal_distribution<float> normal;
    for (__nv_bfloat16& value : values) value = normal(random_);
    check(cudaMemcpy(view.data, values.data(), 2 * values.size(), cudaMemcpyHostToDevice));
    for (int64_t n = std::ssize(values); n < size; n *= 2) {
      check(cudaMemcpy(view.data + n, view.data, 2 * std::min(size - n, n),
                       cudaMemcpyDeviceToDevice));
    }
    return view;
  }

  void describe_mask(Mask& mask) {
    mask.queries.append({0, of.tokens});
    mask.keys.append({0, of.keys});
    mask.band = Band::of(of.causal, {of.window - 1, of.window - 1}, params.query_offset);
    mask.sequence_length = of.keys;
    if (!of.ragged) return;
    for (int t = 0; t < of.tokens; ++t) {
      documents_.push_back({t / 150 * 150, std::min(t / 150 * 150 + 150, of.tokens)});
      real_keys_.push_back(t % 150 > 20 && t % 7 != 0);
    }
    mask.documents = upload(documents_);
    mask.key_mask = reinterpret_cast<bool*>(upload(real_keys_));
  }

  std::optional<layout::HopperStrategy> strategy() const {
    const Terms terms = params.terms();
    const int dim = sm90::padded_head_dim(params);
    const auto wide = [&](Pass pass) { return sm90::wide_slots(pass, dim, terms); };
    const int key_slots = wide(Pass::kKeyValueGradient);
    if (dim > sm90::max_head_dim(terms) ||
        (family_ == Family::kNarrow && !sm90::has_narrow_items(dim, terms)) ||
        (family_ == Family::kOnePass && !sm90::has_one_pass(key_slots, dim, terms))) {
      return std::nullopt;
    }
    if (family_ == Family::kHopper) {
      return layout::hopper_strategy(params, table_ ? &*table_ : nullptr);
    }
    if (family_ == Family::kNarrow) {
      const auto narrow = [&](Pass pass) { return sm90::narrow_slots(pass, dim, terms); };
      return {
          {narrow(Pass::kForward), narrow(Pass::kKeyValueGradient), narrow(Pass::kQueryGradient)}};
    }
    return {{wide(Pass::kForward), key_slots,
             family_ == Family::kTwoPasses ? wide(Pass::kQueryGradient) : 0}};
  }

  PlanView plan(Pass pass, int owned_slots) {
    if (!table_) return {.owned_slots = owned_slots};
    const auto start = std::chrono::steady_clock::now();
    const layout::TilePlan built = layout::build_tile_plan(
        *table_, layout::PlanRequest::of(
                     params, owned_side(pass),
                     {owned_slots, family_ != Family::kPortable && params.may_split(pass)}));
    plan_milliseconds +=
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    return built.view([&](const auto& array) { return upload(array); });
  }

  Family family_{};
  std::mt19937 random_;
  std::vector<std::shared_ptr<void>> allocations_;
  std::vector<Interval> documents_;
  std::vector<uint8_t> real_keys_;
  std::vector<int32_t> words_;
  std::optional<layout::BlockTable> table_;
  PlanView forward_plan_{};
  sm90::BackwardPlans backward_plans_{};
  void* workspace_ = nullptr;
};

}  // namespace seqweave::harness
