#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <type_traits>

namespace seqweave {

/// A 64-bit hash that is the same on every rank and platform, which std::hash does not promise.
class Hash {
 public:
  template <class... Values>
  explicit Hash(const Values&... values) {
    (add(values), ...);
  }

  template <class Value>
  Hash& add(const Value& value) {
    if constexpr (std::ranges::sized_range<Value>) {
      absorb(std::ranges::size(value));
      for (const auto& element : value) add(element);
    } else if constexpr (std::floating_point<Value>) {
      absorb(std::bit_cast<uint64_t>(static_cast<double>(value)));
    } else if constexpr (std::same_as<Value, char>) {
      absorb(static_cast<unsigned char>(value));
    } else {
      absorb(static_cast<uint64_t>(value));
    }
    return *this;
  }

  template <class Value>
  Hash& add(const std::optional<Value>& value) {
    add(value.has_value());
    return value ? add(*value) : *this;
  }

  [[nodiscard]] uint64_t value() const { return state_; }

 private:
  // The SplitMix64 step.
  void absorb(uint64_t word) {
    uint64_t x = (state_ ^ word) + 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
    state_ = x ^ (x >> 31U);
  }

  uint64_t state_ = 0;
};

}  // namespace seqweave
