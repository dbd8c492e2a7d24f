#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>
#include <utility>

namespace seqweave {

/// A thread-safe cache of values that are costly to make and cheap to copy.
template <class Key, class Value>
class LruCache {
 public:
  using Cost = std::function<size_t(const Value&)>;

  /// Old values go when the costs add up to more than `capacity`. The newest always stays.
  explicit LruCache(
      size_t capacity, Cost cost = [](const Value&) { return size_t{1}; })
      : capacity_(capacity), cost_(std::move(cost)) {}

  template <class Make>
  Value get(const Key& key, const Make& make) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
      return found->second;
    }
    used_ += cost_(entries_.emplace_front(key, make()).second);
    for (; used_ > capacity_ && entries_.size() > 1; entries_.pop_back()) {
      used_ -= cost_(entries_.back().second);
    }
    return entries_.front().second;
  }

 private:
  using Entry = std::pair<Key, Value>;

  size_t capacity_;
  Cost cost_;
  size_t used_ = 0;
  std::mutex mutex_;
  std::list<Entry> entries_;  // Most recently used first.
};

}  // namespace seqweave
