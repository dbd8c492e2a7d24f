#include "seqweave/sharding.h"

#include <ATen/ops/arange.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "comm/agreement.h"
#include "src/head_plan.h"
#include "src/shard_lengths.h"
#include "support/check.h"
#include "support/differentiable.h"

namespace seqweave {
namespace {

void check_batch(const Batch& batch) {
  const auto is_integer = [](const at::Tensor& tensor) {
    return at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false);
  };
  const at::Tensor& tokens = batch.tokens;
  require(tokens.defined() && tokens.dim() == 2 && is_integer(tokens),
          "tokens must be integers of [batch, tokens], got {}", tokens);
  const auto check = [&](const char* name, const at::Tensor& tensor, bool is_mask) {
    if (!tensor.defined()) return;
    require(tensor.sizes() == tokens.sizes() &&
                (is_mask ? tensor.scalar_type() == at::kBool : is_integer(tensor)),
            "{} must be {} and shaped like the tokens, {}, got {}", name,
            is_mask ? "bool" : "integers", tokens, tensor);
  };
  check("labels", batch.labels, false);
  check("document_ids", batch.document_ids, false);
  check("key_mask", batch.key_mask, true);
}

at::Tensor next_token_labels(const at::Tensor& labels, const Sharding& sharding) {
  const auto next = [](const at::Tensor& tensor) { return tensor.roll(-1, 1); };
  at::Tensor shifted = next(labels.to(at::kLong));
  shifted.slice(1, -1).fill_(kIgnoredLabel);
  if (const at::Tensor& ids = sharding.document_ids(); ids.defined()) {
    shifted.masked_fill_(ids.ne(next(ids)), kIgnoredLabel);
  }
  if (const at::Tensor& real = sharding.key_mask(); real.defined()) {
    shifted.masked_fill_(real.logical_and(next(real)).logical_not(), kIgnoredLabel);
  }
  return shifted;
}

/// `shard` has its tokens first.
at::Tensor join(const Communicator& group, const at::Tensor& shard,
                const std::vector<int64_t>& tokens) {
  std::vector<int64_t> sizes = shard.sizes().vec();
  const int64_t token_elements =
      std::accumulate(sizes.begin() + 1, sizes.end(), int64_t{1}, std::multiplies{});
  sizes.front() = std::accumulate(tokens.begin(), tokens.end(), int64_t{0});
  std::vector<int64_t> shard_counts = tokens;
  for (int64_t& count : shard_counts) count *= token_elements;
  const std::vector<int64_t> own_counts(group.size(), shard.numel());
  std::vector<int64_t> copies = shard.sizes().vec();
  copies.insert(copies.begin(), group.size());

  return differentiable(
      shard,
      [&](const at::Tensor& own) {
        at::Tensor whole = own.new_empty(sizes);
        group.all_to_all(whole, own.expand(copies).contiguous(), shard_counts, own_counts);
        return whole;
      },
      [=](const at::Tensor& grad) {
        const at::Tensor from_each = grad.new_empty(copies);
        group.all_to_all(from_each, grad.contiguous(), own_counts, shard_counts);
        return from_each.sum(0, /*keepdim=*/false, sum_type(grad.scalar_type()))
            .to(grad.scalar_type());
      });
}

at::Tensor gather(const Mesh& mesh, const at::Tensor& shard, const Sharding* sharding,
                  int64_t dim) {
  const Communicator& group = mesh.sequence();
  const std::vector<int64_t> tokens =
      comm::agree(group, "gather_sequence", [&](comm::Proposal& proposal) {
        require(shard.defined() && dim >= -shard.dim() && dim < shard.dim(),
                "cannot gather along dimension {} of {}", dim, shard);
        require(shard.is_cpu() || shard.device() == mesh.device() || group.size() == 1,
                "the shard is on {}, but the mesh was made for {}", shard.device().str(),
                mesh.device().str());
        proposal.tokens = shard.size(dim);
        if (sharding != nullptr) check_shard_length(*sharding, group, proposal.tokens);
        proposal.add("the other dimensions", shard.narrow(dim, 0, 0).sizes().vec());
        proposal.add("the dtype", c10::toString(shard.scalar_type()));
        proposal.add("whether it is on the CPU", shard.is_cpu());
        proposal.add("whether a gradient is needed",
                     shard.requires_grad() && c10::GradMode::is_enabled());
      });
  if (group.size() == 1) return shard;
  return join(group, shard.movedim(dim, 0), tokens).movedim(0, dim).contiguous();
}

}  // namespace

int64_t Sharding::sequence_length() const {
  return runs_.back().first + runs_.back().length;
}

std::vector<TokenRun> Sharding::runs(int rank) const {
  require(rank >= 0 && rank < std::ssize(runs_), "the sharding has {} ranks and no rank {}",
          runs_.size(), rank);
  return {runs_[rank]};
}

at::Tensor Sharding::shard(const at::Tensor& whole, int64_t dim) const {
  require(whole.defined() && dim >= -whole.dim() && dim < whole.dim() &&
              whole.size(dim) == sequence_length(),
          "dimension {} of {} is not the sequence of {} tokens", dim, whole, sequence_length());
  return whole.narrow(dim, runs_[rank_].first, runs_[rank_].length);
}

void check_shard_length(const Sharding& sharding, const Communicator& group, int64_t tokens) {
  const TokenRun last = sharding.runs(group.size() - 1).back();
  require(last.first + last.length == sharding.sequence_length(),
          "the sharding was made for more ranks than this sequence group's {}", group.size());
  const int64_t expected = sharding.runs(group.rank()).front().length;
  require(tokens == expected, "the sharding gives this rank {} tokens, but the tensor has {}",
          expected, tokens);
}

ShardedBatch shard_batch(const Mesh& mesh, const Batch& batch) {
  check_batch(batch);
  const auto on_device = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(mesh.device()) : tensor;
  };
  const at::Tensor tokens = on_device(batch.tokens);
  const Communicator& group = mesh.sequence();

  Sharding sharding;
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto [first, length] = deal(tokens.size(1), group.size(), rank);
    sharding.runs_.push_back({.first = first, .length = length});
  }
  sharding.rank_ = group.rank();
  sharding.key_mask_ = on_device(batch.key_mask);
  sharding.document_ids_ = on_device(batch.document_ids);

  const at::Tensor labels = batch.labels.defined() ? on_device(batch.labels) : tokens;
  const at::Tensor positions = at::arange(tokens.size(1), tokens.options().dtype(at::kLong));
  return {.tokens = sharding.shard(tokens).contiguous(),
          .labels = sharding.shard(next_token_labels(labels, sharding)).contiguous(),
          .positions = sharding.shard(positions, 0),
          .sharding = sharding};
}

at::Tensor gather_sequence(const Mesh& mesh, const at::Tensor& shard, int64_t dim) {
  return gather(mesh, shard, nullptr, dim);
}

at::Tensor gather_sequence(const Mesh& mesh, const at::Tensor& shard, const Sharding& sharding,
                           int64_t dim) {
  return gather(mesh, shard, &sharding, dim);
}

}  // namespace seqweave
