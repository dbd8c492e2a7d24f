// Which of a caller's process groups carries each message.
#pragma once

#include <c10/core/Stream.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "comm/transport.h"

namespace seqweave::comm {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

enum class Ownership { kShared, kBorrowed };

class GroupHandle {
 public:
  GroupHandle(const Group& group, Ownership ownership);

  /// Throws if a borrowed group has been destroyed.
  [[nodiscard]] Group lock() const;

 private:
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  Group kept_;
};

struct MessageGroups {
  GroupHandle whole;
  /// This rank's Ulysses group, by its size, where the caller has one.
  std::map<int, GroupHandle> ulysses = {};
};

class MessageRouter {
 public:
  /// `groups` must outlive it, and may gain members.
  MessageRouter(const MessageGroups& groups, c10::Device device)
      : groups_(&groups), device_(device) {}

  /// As `DataChannel::start`.
  std::unique_ptr<detail::Transfer> start(const detail::Messages& messages);

 private:
  void connect(const Group& whole, const Group& ulysses, int ulysses_size);
  [[nodiscard]] std::unique_ptr<detail::Transfer> route(const Group& whole, const Group& ulysses,
                                                        const detail::Messages& messages);
  [[nodiscard]] std::unique_ptr<detail::Transfer> start_in(const Group& group,
                                                           const detail::Messages& messages) const;
  [[nodiscard]] bool goes_through_host(const Group& group) const;

  const MessageGroups* groups_;
  c10::Device device_;
  std::optional<c10::Stream> between_groups_;
  /// The sizes of Ulysses groups, each with the process group that it has.
  std::set<std::pair<int, const void*>> connected_;
};

}  // namespace seqweave::comm
