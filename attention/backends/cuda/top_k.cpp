#include "attention/backends/cuda/top_k.h"

#include <ATen/ops/constant_pad_nd.h>

#include "attention/backends/cuda/kernel_call.h"
#include "attention/kernels/top_k/top_k.h"
#include "support/gpu_memory.h"

namespace seqweave::attention {
namespace {

namespace top_k = kernels::top_k;

top_k::NumberType type_of(const at::Tensor& tensor) {
  using enum top_k::NumberType;
  if (tensor.scalar_type() == at::kBFloat16) return kBfloat16;
  if (tensor.scalar_type() == at::kHalf) return kFloat16;
  return tensor.scalar_type() == at::kFloat ? kFloat32 : kFloat64;
}

/// Calls `visit(rows, first)` for each run, which begins at row `first` of the tensor.
template <class Visit>
void for_each_run(const at::Tensor& tensor, const std::vector<TokenRun>& runs, const Visit& visit) {
  const auto size = [&](int64_t axis) { return static_cast<int>(tensor.size(axis)); };
  int64_t first = 0;
  for (const TokenRun& run : runs) {
    const top_k::Rows rows{
        .data = tensor.narrow(1, first, run.length).const_data_ptr(),
        .type = type_of(tensor),
        .strides = {tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.stride(3)},
        .batch = size(0),
        .run = {static_cast<int>(run.first), static_cast<int>(run.first + run.length)},
        .heads = size(2),
        .dim = size(3)};
    visit(rows, first);
    first += run.length;
  }
}

template <class Element>
const Element* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<const Element*>(tensor.const_data_ptr()) : nullptr;
}

}  // namespace

bool add_block_sums_on_gpu(const AttentionSpec& spec, Side side, const at::Tensor& tensor,
                           const at::Tensor& sums) {
  if (!is_in_gpu_memory(tensor)) return false;
  const c10::cuda::CUDAGuard device(tensor.device());
  if (top_k::most_blocks() == 0) return false;
  const TopK& rule = spec.options.top_k.value();
  const bool has_padding = side == Side::kKeys && spec.options.key_mask.defined();
  const at::Tensor key_mask = has_padding ? spec.options.key_mask.contiguous() : at::Tensor();
  for_each_run(tensor, spec.tokens(side).positions, [&](const top_k::Rows& tokens, int64_t) {
    check_launch(top_k::add_block_sums(
        {.tokens = tokens,
         .block = static_cast<int>(side == Side::kQueries ? rule.query_block : rule.key_block),
         .sequence_length = static_cast<int>(spec.tokens(side).length),
         .key_mask = data_or_null<bool>(key_mask),
         .sums = sums.data_ptr<double>()},
        KernelCall::stream()));
  });
  return true;
}

bool choose_on_gpu(const AttentionSpec& spec, const at::Tensor& queries,
                   const std::vector<TokenRun>& rows, const at::Tensor& key_sums,
                   const at::Tensor& best) {
  const AttentionOptions& options = spec.options;
  if (!is_in_gpu_memory(queries) || options.seen_by.defined()) return false;
  const c10::cuda::CUDAGuard device(queries.device());
  if (best.size(3) > top_k::most_blocks()) return false;

  at::Tensor documents;
  at::Tensor real_before;
  if (options.document_ids.defined()) documents = document_bounds(options.document_ids);
  if (options.key_mask.defined()) {
    real_before = at::constant_pad_nd(options.key_mask.cumsum(1, at::kInt), {1, 0}).contiguous();
  }
  const TopK& rule = options.top_k.value();
  const at::Tensor sums = key_sums.contiguous();
  top_k::ChoiceParams params{};
  params.key_sums = sums.const_data_ptr<double>();
  params.heads = heads_of(spec);
  params.mask.band = band_of(spec);
  params.mask.sequence_length = static_cast<int>(spec.keys.length);
  params.mask.documents = data_or_null<kernels::Interval>(documents);
  params.real_before = data_or_null<int>(real_before);
  params.query_length = static_cast<int>(spec.queries.length);
  params.query_block = static_cast<int>(rule.query_block);
  params.key_block = static_cast<int>(rule.key_block);
  params.k = static_cast<int>(best.size(3));
  params.chosen_head_stride = best.size(2) * best.size(3);
  for_each_run(queries, rows, [&](const top_k::Rows& part, int64_t first) {
    params.queries = part;
    params.chosen = best.data_ptr<int>() + first * params.k;
    const at::Tensor workspace =
        best.new_empty({static_cast<int64_t>(top_k::workspace_bytes(params))}, at::kByte);
    check_launch(top_k::choose(params, workspace.data_ptr(), KernelCall::stream()));
  });
  return true;
}

}  // namespace seqweave::attention
