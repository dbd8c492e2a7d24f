#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "seqweave/error.h"

namespace seqweave {

template <class Exception = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

/// The arguments are evaluated even when the condition holds: keep them cheap and safe.
template <class Exception = Error, class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail<Exception>(message, std::forward<Args>(args)...);
}

}  // namespace seqweave
