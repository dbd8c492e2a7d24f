#include "comm/nccl/channel.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <map>
#include <utility>
#include <vector>

#include "support/check.h"
#include "support/transfer_blocks.h"

namespace seqweave::comm::nccl {
namespace {

using detail::Message;
using detail::Messages;

constexpr const char* kConnecting = "connecting NCCL";

/// Evenly spaced ranks of a group, and their communicator.
struct Team {
  int first = 0;
  int stride = 1;
  int size = 1;
  Handle handle = nullptr;

  /// Those with the team's ranks, which are numbered as in the team.
  [[nodiscard]] std::vector<Message> share_of(const std::vector<Message>& messages) const {
    std::vector<Message> own;
    for (const auto& [peer, tensor, content] : messages) {
      const int offset = peer - first;
      if (offset < 0 || offset >= size * stride || offset % stride != 0) continue;
      own.push_back({offset / stride, tensor, content});
    }
    return own;
  }
};

struct Arrival final : detail::Transfer {
  void wait() override {
    if (event) event->block_current_stream();
  }

  std::shared_ptr<Event> event;
};

void check_not_capturing(Api& api) {
  require(!api.is_capturing(),
          "NCCL cannot connect while a CUDA graph is being captured; make the same calls once "
          "before the capture");
}

class Channel final : public detail::DataChannel {
 public:
  Channel(detail::Transport& host, ChannelOptions options)
      : options_(std::move(options)), rank_(host.rank()), whole_{.size = host.size()} {
    const Id id = open_on_all_ranks(host);
    whole_.handle = options_.supervisor->connect(
        named(kConnecting), api_, [&](Handle* made) { api_->join(made, id, whole_.size, rank_); });
  }

  void all_reduce_sum(const at::Tensor& tensor) override {
    if (tensor.numel() == 0) return;
    in_order("all_reduce_sum", [&] { api_->all_reduce_sum(whole_.handle, tensor); });
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    if (tensor.numel() == 0) return;
    in_order("broadcast", [&] { api_->broadcast(whole_.handle, tensor, root); });
  }

  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_counts,
                  at::IntArrayRef input_counts) override {
    start({.sends = detail::to_each_rank(input, input_counts),
           .receives = detail::to_each_rank(output, output_counts)})
        ->wait();
  }

  std::unique_ptr<detail::Transfer> start(const Messages& messages) override {
    const std::vector<Team> teams = teams_for(messages.ulysses_size);
    auto arrival = std::make_unique<Arrival>();
    if (messages.empty()) return arrival;
    std::vector<Messages> shares;
    size_t unassigned = messages.sends.size() + messages.receives.size();
    for (const Team& team : teams) {
      shares.push_back({team.share_of(messages.sends), team.share_of(messages.receives)});
      unassigned -= shares.back().sends.size() + shares.back().receives.size();
    }
    const Operation operation = named(messages.name());
    require(unassigned == 0, "{} has a peer outside its Ulysses group and ring", operation.name);
    api_->follow_current_stream();
    // On one stream, so that they never take blocks at the same time, and in one order on all
    // ranks, so that they cannot deadlock.
    for (size_t n = 0; n < teams.size(); ++n) {
      if (shares[n].empty()) continue;
      launch(operation, teams[n], [&] { api_->exchange(teams[n].handle, shares[n]); });
    }
    arrival->event = watched_end(operation);
    return arrival;
  }

 private:
  [[nodiscard]] Operation named(std::string name) const {
    return {.group = options_.group, .rank = rank_, .name = std::move(name)};
  }

  /// Returns the first rank's id. No rank enters NCCL unless all have come, and can.
  Id open_on_all_ranks(detail::Transport& host) {
    Id id{};
    std::exception_ptr failure;
    try {
      api_ = options_.open(options_.device);
      check_not_capturing(*api_);
      if (rank_ == 0) id = api_->new_id();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    const std::byte own{failure != nullptr};
    std::vector<std::byte> all(whole_.size);
    host.all_gather({&own, 1}, all, kConnecting);
    if (failure) std::rethrow_exception(failure);
    const auto failed = std::ranges::find(all, std::byte{1});
    require(failed == all.end(), "{} failed on rank {} of the {} group, whose own error says why",
            kConnecting, failed - all.begin(), options_.group);

    const at::Tensor bytes = at::empty({std::ssize(id)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), id.data(), id.size());
    host.channel(c10::kCPU).broadcast(bytes, 0);
    std::memcpy(id.data(), bytes.const_data_ptr(), id.size());
    return id;
  }

  /// In one communicator, the peers within a node would get as few blocks as those across nodes.
  std::vector<Team> teams_for(int ulysses_size) {
    if (ulysses_size == 0) return {whole_};
    const int ring_size = whole_.size / ulysses_size;
    std::vector<Team> teams;
    if (ulysses_size > 1) teams.push_back(team(1, ulysses_size, "a Ulysses group"));
    if (ring_size > 1) teams.push_back(team(ulysses_size, ring_size, "a ring"));
    return teams;
  }

  const Team& team(int stride, int size, const char* name) {
    if (const auto known = teams_.find({stride, size}); known != teams_.end()) return known->second;
    check_not_capturing(*api_);
    const Operation operation = named(fmt::format("{} for {} of {}", kConnecting, name, size));
    const int place = rank_ / stride % size;
    Team made{.first = rank_ - place * stride, .stride = stride, .size = size};
    // NCCL may deadlock if it splits a communicator that is at work.
    drain(operation);
    made.handle = options_.supervisor->connect(
        operation, api_,
        [&](Handle* handle) { api_->split(handle, whole_.handle, made.first, kTransferBlocks); },
        whole_.handle);
    greet_peers(operation, made, place);
    return teams_[{stride, size}] = made;
  }

  /// NCCL allocates a peer's buffers at its first message. Documents can put that off until
  /// PyTorch holds all memory.
  void greet_peers(const Operation& operation, const Team& team, int place) {
    const at::TensorOptions bytes = at::device(options_.device).dtype(at::kByte);
    const at::Tensor sent = at::empty({1}, bytes);
    const at::Tensor unread = at::empty({1}, bytes);
    Messages greetings;
    for (int peer = 0; peer < team.size; ++peer) {
      if (peer == place) continue;
      greetings.sends.push_back({peer, sent, "a greeting"});
      greetings.receives.push_back({peer, unread, "a greeting"});
    }
    api_->follow_current_stream();
    launch(operation, team, [&] { api_->exchange(team.handle, greetings); });
    drain(operation);
  }

  void drain(const Operation& operation) {
    const std::shared_ptr<Event> end = api_->record();
    options_.supervisor->run(operation, [] {}, [&] { return end->is_reached(); });
  }

  /// NCCL may launch from a thread of its own. An event recorded earlier would precede the data.
  void launch(const Operation& operation, const Team& team, const std::function<void()>& begin) {
    try {
      options_.supervisor->run(operation, begin, [&] { return api_->is_ready(team.handle); });
    } catch (const Error&) {
      // The caller frees its buffers now, and a kernel may write them until it is aborted.
      api_->record()->block_current_stream();
      throw;
    }
  }

  /// A captured event cannot be asked about, so the replays of a graph have no deadline.
  std::shared_ptr<Event> watched_end(const Operation& operation) {
    std::shared_ptr<Event> end = api_->record();
    if (!api_->is_capturing()) options_.supervisor->watch(operation, end);
    return end;
  }

  /// Runs a collective as if on the current stream.
  void in_order(const char* name, const std::function<void()>& begin) {
    const Operation operation = named(name);
    api_->follow_current_stream();
    launch(operation, whole_, begin);
    watched_end(operation)->block_current_stream();
  }

  ChannelOptions options_;
  int rank_;
  std::shared_ptr<Api> api_;
  Team whole_;                                 // Not capped, since gradients may be summed in it.
  std::map<std::pair<int, int>, Team> teams_;  // By stride and size.
};

}  // namespace

std::unique_ptr<detail::DataChannel> connect(detail::Transport& host,
                                             const ChannelOptions& options) {
  return std::make_unique<Channel>(host, options);
}

}  // namespace seqweave::comm::nccl
