// Stand-ins with which the threads of one process play ranks that use NCCL, on CPU tensors.
#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>
#include <vector>

#include "comm/nccl/api.h"
#include "support/check.h"

/// The stand-in's own meaning of NCCL's handle.
struct ncclComm {
  int meeting;  ///< Counts the rank's communicators, which all ranks make in the same order.
  int colour;
  int most_blocks = 0;
};

namespace seqweave::test {

/// What the ranks share.
struct Network {
  explicit Network(int ranks) : size(ranks), barrier(ranks), offers(ranks) {}

  int size;
  std::barrier<> barrier;
  std::vector<std::span<const std::byte>> offers;

  std::mutex mutex;
  std::map<int, int> arrivals;                                       ///< By meeting.
  std::map<std::pair<int, int>, std::vector<int>> members;           ///< By meeting and colour.
  std::multimap<std::tuple<int, int, int>, at::Tensor> undelivered;  ///< By meeting, from and to.
};

class SimulatedHost final : public detail::Transport, detail::DataChannel {
 public:
  SimulatedHost(Network& network, int rank) : network_(network), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return network_.size; }
  DataChannel& channel(c10::Device /*device*/) override { return *this; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  const char* /*operation*/) override {
    share(own, network_.offers, all);
  }

 private:
  void share(std::span<const std::byte> own, std::span<const std::span<const std::byte>> wanted,
             std::span<std::byte> to) {
    network_.offers[rank_] = own;
    network_.barrier.arrive_and_wait();
    auto next = to.begin();
    for (const auto& offer : wanted) next = std::ranges::copy(offer, next).out;
    network_.barrier.arrive_and_wait();
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    const std::span bytes(static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes());
    share(bytes, std::span(network_.offers).subspan(root, rank_ == root ? 0 : 1), bytes);
  }

  void all_reduce_sum(const at::Tensor& /*tensor*/) override { fail("not simulated"); }
  void all_to_all(const at::Tensor& /*output*/, const at::Tensor& /*input*/,
                  at::IntArrayRef /*output_counts*/, at::IntArrayRef /*input_counts*/) override {
    fail("not simulated");
  }
  std::unique_ptr<detail::Transfer> start(const detail::Messages& /*messages*/) override {
    fail("not simulated");
  }

  Network& network_;
  int rank_;
};

/// Its stream is a queue of receives, which moves on when someone asks about an event.
class SimulatedNccl final : public comm::nccl::Api {
 public:
  using Handle = comm::nccl::Handle;
  using Id = comm::nccl::Id;

  SimulatedNccl(Network& network, int rank) : network_(network), rank_(rank) {}

  Id new_id() override {
    enter("new_id");
    return kId;
  }

  void join(Handle* made, const Id& id, int size, int rank) override {
    enter("join");
    require(id == kId && size == network_.size && rank == rank_, "joined another group");
    *made = arrive(0, 0);
  }

  void split(Handle* made, Handle /*parent*/, int colour, int most_blocks) override {
    enter("split");
    *made = arrive(colour, most_blocks);
  }

  void exchange(Handle handle, const detail::Messages& messages) override {
    enter("exchange");
    const std::scoped_lock lock(network_.mutex);
    const std::vector<int>& members = network_.members.at({handle->meeting, handle->colour});
    for (const auto& [peer, tensor, content] : messages.sends) {
      network_.undelivered.emplace(Route{handle->meeting, rank_, members.at(peer)}, tensor);
    }
    for (const auto& [peer, tensor, content] : messages.receives) {
      stream_.emplace_back(Route{handle->meeting, members.at(peer), rank_}, tensor);
    }
    exchanges.emplace_back(members.size(), messages.sends.size());
    is_launching_ = true;
  }

  void all_reduce_sum(Handle /*handle*/, const at::Tensor& /*tensor*/) override {
    fail("not simulated");
  }
  void broadcast(Handle /*handle*/, const at::Tensor& /*tensor*/, int /*root*/) override {
    fail("not simulated");
  }

  bool is_ready(Handle handle) override {
    enter("is_ready");
    const std::scoped_lock lock(network_.mutex);
    return !std::exchange(is_launching_, false) &&
           network_.arrivals[handle->meeting] == network_.size;
  }

  void destroy(Handle /*handle*/) override { ++destroyed; }
  void abort(Handle /*handle*/) override { ++aborted; }
  bool is_capturing() override { return captures; }
  void follow_current_stream() override {}

  std::shared_ptr<comm::nccl::Event> record() override {
    const std::scoped_lock lock(network_.mutex);
    require(!is_launching_ || std::current_exception(),
            "an event was recorded ahead of its launch");
    return std::make_shared<Place>(*this, stream_.size());
  }

  std::atomic<const char*> failing_call = "";
  bool captures = false;
  std::deque<ncclComm> communicators;
  /// The size of each one's communicator, and its number of sends.
  std::vector<std::pair<size_t, size_t>> exchanges;
  std::atomic<int> destroyed = 0;
  std::atomic<int> aborted = 0;

 private:
  using Route = std::tuple<int, int, int>;
  static constexpr Id kId{std::byte{42}};

  struct Place final : comm::nccl::Event {
    Place(SimulatedNccl& of, size_t after) : nccl(of), receives(after) {}

    void block_current_stream() override {}
    [[nodiscard]] bool is_reached() const override { return nccl.deliver() >= receives; }

    SimulatedNccl& nccl;
    size_t receives;
  };

  void enter(std::string_view call) const {
    require<comm::nccl::CallError>(call != failing_call.load(), "{} is out of luck", call);
  }

  Handle arrive(int colour, int most_blocks) {
    const std::scoped_lock lock(network_.mutex);
    const auto meeting = static_cast<int>(communicators.size());
    ++network_.arrivals[meeting];
    std::vector<int>& members = network_.members[{meeting, colour}];
    members.insert(std::ranges::lower_bound(members, rank_), rank_);
    return &communicators.emplace_back(ncclComm{meeting, colour, most_blocks});
  }

  size_t deliver() {
    const std::scoped_lock lock(network_.mutex);
    for (; delivered_ < stream_.size(); ++delivered_) {
      const auto& [route, to] = stream_[delivered_];
      const auto [sent, end] = network_.undelivered.equal_range(route);
      if (sent == end) break;
      std::copy_n(static_cast<const char*>(sent->second.const_data_ptr()), to.nbytes(),
                  static_cast<char*>(to.data_ptr()));
      network_.undelivered.erase(sent);
    }
    return delivered_;
  }

  Network& network_;
  int rank_;
  bool is_launching_ = false;
  std::vector<std::pair<Route, at::Tensor>> stream_;
  size_t delivered_ = 0;
};

}  // namespace seqweave::test
