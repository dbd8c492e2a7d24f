#include "attention/backends/cuda/kernel_call.h"

#include <ATen/ops/where.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "attention/backends/cuda/fused.h"
#include "attention/kernels/dropout.h"
#include "attention/spec/selection.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

kernels::TensorView view_of(const at::Tensor& heads) {
  const bool holds_sums = heads.scalar_type() == at::kFloat;
  return {.data = holds_sums ? nullptr : static_cast<uint16_t*>(heads.data_ptr()),
          .sample_stride = heads.stride(0),
          .head_stride = heads.stride(2),
          .token_stride = static_cast<int>(heads.stride(1)),
          .width = static_cast<int>(heads.size(3)),
          .sums = holds_sums ? heads.data_ptr<float>() : nullptr};
}

/// Where a kernel leaves a result: in `sums` itself if it can reach them, else in new ones.
at::Tensor room_for_result(const at::Tensor& like, int64_t width, const at::Tensor& sums) {
  if (sums.defined() && is_vectorised(sums)) return sums;
  const at::Tensor room = empty_heads(
      {like.size(0), like.size(1), like.size(2), width},
      like.options().dtype(sums.defined() ? at::kFloat : like.scalar_type()), is_token_major(like));
  return sums.defined() ? room.zero_() : room;
}

/// Without the columns that `vectorised` added.
at::Tensor unpadded(const at::Tensor& heads, const Operand& operand) {
  return heads.size(3) == operand.width ? heads : heads.narrow(3, 0, operand.width).contiguous();
}

/// Of [batch, heads, queries, keys], where any size may be 1, from one of its heads on.
kernels::ScoreArray score_array(const at::Tensor& array, int64_t first_head) {
  const auto stride = [&](int64_t axis) { return array.size(axis) == 1 ? 0 : array.stride(axis); };
  void* data = static_cast<char*>(array.data_ptr()) + first_head * stride(1) * array.element_size();
  const bool is_float32 = array.scalar_type() == at::kFloat;
  const auto is_whole = [](int64_t count) { return count % kernels::kVectorElements == 0; };
  return {.data = data,
          .is_float32 = is_float32,
          .is_vectorised = !is_float32 && stride(3) == 1 && is_whole(array.size(3)) &&
                           is_whole(stride(0)) && is_whole(stride(1)) && is_whole(stride(2)) &&
                           reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0,
          .sample_stride = stride(0),
          .head_stride = stride(1),
          .query_stride = static_cast<int>(stride(2)),
          .key_stride = static_cast<int>(stride(3))};
}

std::string bias_refusal(const AttentionSpec& spec) {
  const AttentionOptions& options = spec.options;
  if (!options.bias.defined()) return {};
  if (options.softcap || options.sinks.defined()) return "takes no bias with a softcap or sinks";
  if (options.bias.scalar_type() != spec.q.type && options.bias.scalar_type() != at::kFloat) {
    return "needs a bias in float32 or in the type of q";
  }
  const std::array whole{spec.batch, spec.num_heads, spec.queries.length, spec.keys.length};
  // Several terms of its gradient would be added in any order.
  if (options.deterministic.value() && !options.bias.sizes().equals(whole)) {
    return "is not deterministic with a bias that is broadcast";
  }
  return {};
}

/// Int32 [batch, keys, 2, 2], within the queries. A single span stands twice.
at::Tensor spans_of(const AttentionSpec& spec) {
  const at::Tensor& given = spec.options.seen_by;
  return given.new_empty({spec.batch, spec.keys.length, 2, 2}, at::kInt)
      .copy_(given.to(at::kLong).clamp(0, spec.queries.length));
}

kernels::BlockSelection block_selection(const AttentionSpec& spec) {
  const Selection& selection = spec.options.selection.value();
  const at::Tensor& indices = selection.indices;
  // A longer block is no different, and its slots would all be walked.
  const auto at_most_all = [](int64_t block, const Extent& side) {
    const int64_t slots = count_blocks(side.length, kernels::kSlotTokens);
    return static_cast<int>(std::min(block, slots * kernels::kSlotTokens));
  };
  kernels::Heads heads = heads_of(spec);
  const int64_t all_heads = selection.sharded ? spec.heads.count : spec.num_heads;
  if (indices.size(1) == all_heads) heads.group_size = 1;
  if (indices.size(1) == 1) heads.group_size = static_cast<int>(spec.num_heads);
  return {.indices = indices.select(1, selection_head(spec, 0)).const_data_ptr(),
          .is_int64 = indices.scalar_type() == at::kLong,
          .strides = {indices.stride(0), indices.stride(1), indices.stride(2), indices.stride(3)},
          .width = static_cast<int>(indices.size(3)),
          .heads = heads,
          .query_block = at_most_all(selection.query_block, spec.queries),
          .key_block = at_most_all(selection.key_block, spec.keys)};
}

}  // namespace

std::string own_refusal(const AttentionSpec& spec, int max_head_dim,
                        bool (*runs_on_current_device)()) {
  if (std::string refusal = fused_refusal(spec, max_head_dim); !refusal.empty()) return refusal;
  if (std::string refusal = bias_refusal(spec); !refusal.empty()) return refusal;
  if (spec.options.selection && spec.options.layout) return "takes no selection with a layout";
  if (spec.batch * spec.heads.count * max_head_dim >= kernels::kMaxTokenStride) {
    return "takes fewer samples times heads";
  }
  const c10::cuda::CUDAGuard device(spec.device);
  return std::string(runs_on_current_device() ? "" : kNoCodeForGpu);
}

void check_launch(cudaError_t status) {
  require(status == cudaSuccess, "an attention kernel did not start: {}",
          cudaGetErrorString(status));
}

KernelCall::KernelCall(const Problem& problem, const at::Tensor& k, const at::Tensor& v)
    : KernelCall(problem, k, v, nullptr) {}

KernelCall::KernelCall(const Problem& problem, const at::Tensor& k, const at::Tensor& v,
                       const BackwardInputs& inputs)
    : KernelCall(problem, k, v, &inputs.forward) {
  grad_out_ = vectorised(inputs.grad_out);
  const Gradients& sums = problem.context.gradient_sums;
  grads_ = {.q = room_for_result(q_, q_.size(3), sums.q),
            .k = room_for_result(k_, k_.size(3), sums.k),
            .v = room_for_result(v_, v_.size(3), sums.v)};
  if (sinks_.defined()) sink_shares_ = empty_lse(problem.spec);
  grad_lse_ = inputs.grad_lse;
  if (inputs.wants_bias_gradient) grads_.bias = bias_.new_zeros(bias_.sizes(), at::kFloat);
}

KernelCall::KernelCall(const Problem& problem, const at::Tensor& k, const at::Tensor& v,
                       const ForwardResult* given)
    : problem_(problem),
      device_(problem.q.device()),
      q_(vectorised(problem.q)),
      k_(vectorised(k)),
      v_(vectorised(v)) {
  if (given != nullptr) {
    result_ = {.out = vectorised(given->out), .lse = given->lse.contiguous()};
  } else {
    const ForwardResult& sums = problem.context.result_sums;
    result_.out = room_for_result(q_, v_.size(3), sums.out);
    result_.lse = result_.out.is_same(sums.out) ? sums.lse.contiguous() : empty_lse(problem.spec);
    if (sums.out.defined() && !result_.out.is_same(sums.out)) result_.lse.fill_(-INFINITY);
  }
  params_.dtype =
      q_.scalar_type() == at::kHalf ? kernels::DataType::kFloat16 : kernels::DataType::kBfloat16;
  params_.batch = static_cast<int>(q_.size(0));
  params_.scale = static_cast<float>(problem.spec.options.scale.value());
  params_.heads = heads_of(problem.spec);
  params_.q = view_of(q_);
  params_.k = view_of(k_);
  params_.v = view_of(v_);
  params_.out = view_of(result_.out);
  params_.lse = result_.lse.data_ptr<float>();
  params_.multiprocessors = device_attribute(q_.device(), cudaDevAttrMultiProcessorCount);
  params_.deterministic = problem.spec.options.deterministic.value();
  describe_mask(params_.mask);
  describe_scores();
}

void KernelCall::describe_scores() {
  const AttentionOptions& options = problem_.spec.options;
  params_.softcap = static_cast<float>(options.softcap.value_or(0));
  if (options.alibi_slopes.defined()) {
    alibi_slopes_ = of_own_heads(problem_.spec, options.alibi_slopes)
                        .expand({params_.batch, params_.heads.count})
                        .contiguous();
    params_.alibi_slopes = alibi_slopes_.const_data_ptr<float>();
    params_.query_offset = static_cast<int>(query_offset(problem_.spec));
  }
  if (options.bias.defined()) {
    const bool fits =
        std::max(options.bias.stride(2), options.bias.stride(3)) < kernels::kMaxTokenStride;
    bias_ = fits ? options.bias : options.bias.contiguous();
    params_.bias = score_array(bias_, params_.heads.first);
  }
  if (options.sinks.defined()) {
    sinks_ = of_own_heads(problem_.spec, options.sinks);
    params_.sinks = sinks_.const_data_ptr<float>();
  }
  if (options.dropout.value() > 0) {
    params_.dropout = {.seed = options.dropout_seed.const_data_ptr<int64_t>(),
                       .threshold = kernels::dropout::threshold(options.dropout.value()),
                       .keep_scale = static_cast<float>(1 / (1 - options.dropout.value())),
                       .first_sample = static_cast<int>(problem_.spec.first_sample)};
  }
}

void KernelCall::describe_mask(kernels::Mask& mask) {
  const AttentionOptions& options = problem_.spec.options;
  mask.queries = tokens_of(problem_.spec.queries);
  mask.keys = tokens_of(problem_.spec.keys);
  mask.band = band_of(problem_.spec);
  mask.sequence_length = static_cast<int>(problem_.spec.keys.length);
  if (options.document_ids.defined()) {
    at::Tensor& bounds = problem_.context.kept != nullptr ? *problem_.context.kept : documents_;
    if (!bounds.defined()) bounds = document_bounds(options.document_ids);
    mask.documents = static_cast<const kernels::Interval*>(bounds.const_data_ptr());
  }
  if (options.key_mask.defined()) {
    key_mask_ = options.key_mask.contiguous();
    mask.key_mask = key_mask_.const_data_ptr<bool>();
  }
  if (options.seen_by.defined()) {
    spans_ = spans_of(problem_.spec);
    mask.spans = static_cast<const kernels::Spans*>(spans_.const_data_ptr());
  }
  if (options.selection) selection_ = block_selection(problem_.spec);
}

kernels::GradientParams KernelCall::gradient_params() const {
  return {.grad_out = view_of(grad_out_),
          .grad_q = view_of(grads_.q),
          .grad_k = view_of(grads_.k),
          .grad_v = view_of(grads_.v),
          .sink_shares = sinks_.defined() ? sink_shares_.data_ptr<float>() : nullptr,
          .grad_lse = grad_lse_.defined() ? grad_lse_.const_data_ptr<float>() : nullptr,
          .grad_bias = grads_.bias.defined() ? score_array(grads_.bias, params_.heads.first)
                                             : kernels::ScoreArray{}};
}

void KernelCall::shift_huge_rows(
    const std::function<void(const kernels::AttentionParams&)>& forward) {
  if (!bias_.defined()) return;
  // Below it, float32 rounds a log-sum-exp by less than float16 rounds a weight.
  constexpr float kHuge = 1 << 14;
  const at::Tensor lse = result_.lse.nan_to_num(0, 0, 0);
  const at::Tensor is_huge = lse.abs().gt(kHuge);
  row_shifts_ = lse.mul(is_huge).contiguous();
  has_row_shifts_ = is_huge.any();
  params_.row_shifts = row_shifts_.const_data_ptr<float>();
  params_.has_row_shifts = has_row_shifts_.const_data_ptr<bool>();

  const at::Tensor remainder = empty_lse(problem_.spec);
  kernels::AttentionParams only_lse = params_;
  only_lse.out.width = 0;
  only_lse.lse = remainder.data_ptr<float>();
  forward(only_lse);
  // Some of a row's keys may have less than all its weight, but never more.
  const Extent& keys = problem_.spec.keys;
  if (held_tokens(keys) < keys.length) remainder.clamp_min_(0);
  result_.lse = at::where(is_huge, remainder, result_.lse).contiguous();
  params_.lse = result_.lse.data_ptr<float>();
}

std::shared_ptr<const DevicePlan> KernelCall::plan(kernels::Pass pass,
                                                   layout::ItemShape shape) const {
  if (problem_.spec.options.layout) {
    return cached_plan(problem_, plan_request(problem_.spec, kernels::owned_side(pass), shape));
  }
  if (selection_.indices != nullptr || spans_.defined()) {
    return new_plan(q_.device(), kernels::planner::Request::of(params_, selection_, pass,
                                                               shape.owned_slots, shape.may_split));
  }
  const auto without_tables = std::make_shared<DevicePlan>();
  without_tables->view.owned_slots = shape.owned_slots;
  return without_tables;
}

at::Tensor KernelCall::workspace(size_t bytes) const {
  // As floats, which PyTorch's deterministic mode fills with NaN.
  return q_.new_empty({static_cast<int64_t>((bytes + 3) / 4)}, at::kFloat);
}

cudaStream_t KernelCall::stream() {
  return c10::cuda::getCurrentCUDAStream();
}

ForwardResult KernelCall::result() const {
  return {.out = unpadded(result_.out, problem_.spec.out), .lse = result_.lse};
}

Gradients KernelCall::gradients() const {
  return {.q = unpadded(grads_.q, problem_.spec.q),
          .k = unpadded(grads_.k, problem_.spec.k),
          .v = unpadded(grads_.v, problem_.spec.v),
          .bias = grads_.bias,
          .sinks = sinks_.defined() ? sinks_gradient(problem_.spec, sink_shares_) : at::Tensor()};
}

}  // namespace seqweave::attention
