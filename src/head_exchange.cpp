#include "src/head_exchange.h"

#include <numeric>
#include <utility>

#include "comm/agreement.h"

namespace seqweave {
namespace {

int64_t total(const std::vector<int64_t>& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{0});
}

/// The [batch, tokens, heads, dim] tensors inside a message.
Tensors parts_of(const at::Tensor& message, const std::vector<int64_t>& head_counts) {
  return message.transpose(0, 1).split_with_sizes(head_counts, 2);
}

}  // namespace

struct HeadExchange::Messages {
  at::Tensor buffer;
  std::vector<int64_t> counts;
  std::vector<Tensors> parts;  // By rank, then by tensor.
};

HeadExchange::HeadExchange(Communicator group, HeadPlan plan, std::vector<int64_t> tokens,
                           bool token_major)
    : group_(std::move(group)),
      plan_(std::move(plan)),
      tokens_(std::move(tokens)),
      token_major_(token_major) {}

HeadRange HeadExchange::heads_for(int rank, size_t n) const {
  const auto kind = n == 0 ? &HeadShare::query : &HeadShare::kv;
  const HeadRange heads = plan_.of_sequence_rank(rank).*kind;
  return {.first = heads.first - (plan_.of_model_rank().*kind).first, .count = heads.count};
}

std::vector<int64_t> HeadExchange::head_counts(int rank, size_t tensors) const {
  std::vector<int64_t> counts(tensors);
  for (size_t n = 0; n < tensors; ++n) counts[n] = heads_for(rank, n).count;
  return counts;
}

HeadExchange::Messages HeadExchange::token_side(const Tensors& like) const {
  const int64_t tokens = tokens_[group_.rank()];
  const int64_t batch = like.front().size(0);
  const int64_t dim = like.front().size(3);
  Messages messages;
  for (int rank = 0; rank < group_.size(); ++rank) {
    messages.counts.push_back(tokens * batch * total(head_counts(rank, like.size())) * dim);
  }
  messages.buffer = like.front().new_empty({total(messages.counts)});
  const Tensors flat = messages.buffer.split_with_sizes(messages.counts);
  for (int rank = 0; rank < group_.size(); ++rank) {
    const std::vector<int64_t> heads = head_counts(rank, like.size());
    messages.parts.push_back(parts_of(flat[rank].view({tokens, batch, total(heads), dim}), heads));
  }
  return messages;
}

std::vector<int64_t> HeadExchange::head_side_counts(const at::Tensor& joined) const {
  std::vector<int64_t> counts = tokens_;
  for (int64_t& count : counts) count *= joined.size(1) * joined.size(2) * joined.size(3);
  return counts;
}

Tensors HeadExchange::to_heads(const Tensors& shards) const {
  const Messages sent = token_side(shards);
  for (int rank = 0; rank < group_.size(); ++rank) {
    for (size_t n = 0; n < shards.size(); ++n) {
      const HeadRange heads = heads_for(rank, n);
      sent.parts[rank][n].copy_(shards[n].narrow(2, heads.first, heads.count));
    }
  }
  const at::Tensor& q = shards.front();
  const std::vector<int64_t> heads = head_counts(group_.rank(), shards.size());
  const at::Tensor joined = q.new_empty({total(tokens_), q.size(0), total(heads), q.size(3)});
  group_.all_to_all(joined, sent.buffer, head_side_counts(joined), sent.counts);
  return parts_of(joined, heads);
}

Tensors HeadExchange::to_tokens(const Tensors& heads) const {
  const at::Tensor& q = heads.front();
  at::Tensor joined = q.transpose(0, 1);
  if (heads.size() > 1 || !joined.is_contiguous()) {
    const std::vector<int64_t> counts = head_counts(group_.rank(), heads.size());
    joined = q.new_empty({q.size(1), q.size(0), total(counts), q.size(3)});
    const Tensors parts = parts_of(joined, counts);
    for (size_t n = 0; n < heads.size(); ++n) parts[n].copy_(heads[n]);
  }
  const Messages received = token_side(heads);
  group_.all_to_all(received.buffer, joined, received.counts, head_side_counts(joined));

  Tensors shards;
  for (size_t n = 0; n < heads.size(); ++n) {
    const HeadRange last = heads_for(group_.size() - 1, n);
    const at::Tensor shard = empty_heads(
        q, {q.size(0), tokens_[group_.rank()], last.first + last.count, q.size(3)}, token_major_);
    const bool sums = n > 0 && plan_.shares_kv_heads();
    const at::Tensor target =
        sums ? shard.new_zeros(shard.sizes(), sum_type(q.scalar_type())) : shard;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const HeadRange range = heads_for(rank, n);
      const at::Tensor place = target.narrow(2, range.first, range.count);
      sums ? place.add_(received.parts[rank][n]) : place.copy_(received.parts[rank][n]);
    }
    shards.push_back(sums ? shard.copy_(target) : shard);
  }
  return shards;
}

void HeadExchange::together(const char* operation, const std::function<void()>& work) const {
  comm::agree(group_, operation, [&](comm::Proposal& /*proposal*/) { work(); });
}

}  // namespace seqweave
