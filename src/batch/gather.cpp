// gather_sequence: an all-gather of unequal shards, each straight to its place in the sequence.
#include <c10/util/accumulate.h>

#include "attention/spec/options.h"
#include "src/batch/sharding_state.h"
#include "src/exchange/call.h"
#include "src/exchange/pipeline.h"
#include "src/mesh/mesh_state.h"
#include "support/check.h"
#include "support/differentiable.h"

namespace seqweave {
namespace {

using detail::Pipeline;
using Post = void (Pipeline::*)(const detail::Message&);

/// A lazy conjugation or negation is no part of the bytes.
at::Tensor as_message(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

/// For each other rank, posts this rank's runs in `own(peer)` and that rank's in `whole`. Both have
/// their tokens first.
template <class Own>
void swap_shards(const Communicator& group, const std::vector<Runs>& shards, Post post_own,
                 const Own& own, Post post_whole, const at::Tensor& whole) {
  constexpr const char* kContent = "the shards of gather_sequence";
  Pipeline pipeline(group, whole.device());
  for (int peer = 0; peer < group.size(); ++peer) {
    int64_t done = 0;
    for (const TokenRun& run : shards[group.rank()]) {
      const at::Tensor part = own(peer).narrow(0, done, run.length);
      const at::Tensor place = whole.narrow(0, run.first, run.length);
      done += run.length;
      if (peer != group.rank()) {
        (pipeline.*post_own)({peer, part, kContent});
      } else {
        post_own == &Pipeline::send ? place.copy_(part) : part.copy_(place);
      }
    }
    if (peer == group.rank()) continue;
    for (const TokenRun& run : shards[peer]) {
      (pipeline.*post_whole)({peer, whole.narrow(0, run.first, run.length), kContent});
    }
  }
  pipeline.stage();
}

/// `shard` has its tokens first.
at::Tensor join(const Communicator& group, const at::Tensor& shard,
                const std::vector<Runs>& shards) {
  std::vector<int64_t> sizes = shard.sizes().vec();
  sizes.front() = count_tokens(joined(shards));
  // Every rank holds the whole.
  const bool checks_memory = detail::is_worth_checking_memory(
      {.width = 1, .type = shard.scalar_type()}, c10::multiply_integers(sizes), /*ranks=*/1);
  const auto allocating = [group = group, checks_memory](const std::function<void()>& work) {
    if (!checks_memory) return work();
    comm::agree(group, "making room for gather_sequence", [&](comm::Proposal&) { work(); });
  };
  const auto forward = [&](const at::Tensor& own) {
    at::Tensor whole;
    at::Tensor sent;
    allocating([&] {
      whole = own.new_empty(sizes);
      sent = as_message(own);
    });
    const auto for_all = [&](int /*peer*/) { return sent; };
    swap_shards(group, shards, &Pipeline::send, for_all, &Pipeline::receive, whole);
    return whole;
  };
  std::vector<int64_t> copies = shard.sizes().vec();
  copies.insert(copies.begin(), group.size());
  return differentiable(
      shard, forward, [group = group, shards = shards, copies, allocating](const at::Tensor& grad) {
        at::Tensor from_each;
        at::Tensor sent;
        allocating([&] {
          from_each = grad.new_empty(copies);
          sent = as_message(grad);
        });
        const auto from = [&](int peer) { return from_each[peer]; };
        swap_shards(group, shards, &Pipeline::receive, from, &Pipeline::send, sent);
        return from_each.sum(0, /*keepdim=*/false, sum_type(grad.scalar_type()))
            .to(grad.scalar_type());
      });
}

at::Tensor gather(const Mesh& mesh, const at::Tensor& shard, const Sharding* sharding,
                  int64_t dim) {
  constexpr const char* kOperation = "gather_sequence";
  const Communicator& group = mesh.sequence();
  const comm::Agreement agreed = comm::agree(group, kOperation, [&](comm::Proposal& proposal) {
    require(shard.defined() && dim >= -shard.dim() && dim < shard.dim(),
            "cannot gather along dimension {} of {}", dim, shard);
    detail::check_device(mesh, shard);
    proposal.counts = {shard.size(dim)};
    detail::propose_sharding(proposal, mesh, sharding, shard.size(dim), kOperation);
    proposal.add("the other dimensions", shard.narrow(dim, 0, 0).sizes().vec());
    proposal.add("the dtype", c10::toString(shard.scalar_type()));
    proposal.add("whether it is on the CPU", shard.is_cpu());
    proposal.add("whether a gradient is needed", attention::needs_gradient(shard));
  });
  if (group.size() == 1) return shard;
  const std::vector<Runs> shards =
      sharding != nullptr ? sharding->state().shards : contiguous_shards(agreed.counts[0]);
  return join(group, shard.movedim(dim, 0), shards).movedim(0, dim).contiguous();
}

}  // namespace

at::Tensor gather_sequence(const Mesh& mesh, const at::Tensor& shard, int64_t dim) {
  return gather(mesh, shard, nullptr, dim);
}

at::Tensor gather_sequence(const Mesh& mesh, const at::Tensor& shard, const Sharding& sharding,
                           int64_t dim) {
  return gather(mesh, shard, &sharding, dim);
}

}  // namespace seqweave
