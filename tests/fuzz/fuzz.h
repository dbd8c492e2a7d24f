#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "seqweave/error.h"

namespace seqweave::test {

/// Each target defines it. A finding is a sanitizer's report, or any exception that leaves it.
void fuzz(std::string_view input);

/// Whether `read` accepts its input. It may refuse only with an `Exception`.
template <class Exception = Error, class Read>
bool accepts(const Read& read) {
  try {
    read();
    return true;
  } catch (const Exception&) {
    return false;
  }
}

}  // namespace seqweave::test

// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  seqweave::test::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
