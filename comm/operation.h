#pragma once

#include <fmt/format.h>

#include <string>

namespace seqweave::comm {

/// Something for which a rank of a mesh made from MPI waits, as errors describe it.
struct Operation {
  std::string group;  ///< "sequence", say.
  int rank;
  std::string name;

  [[nodiscard]] std::string timed_out(double seconds) const {
    return fmt::format(
        "rank {} of the {} group waited {} s for the others in {}; one of them has stopped, or "
        "makes other calls (timeout_seconds sets the wait)",
        rank, group, seconds, name);
  }

  [[nodiscard]] std::string failed(const char* cause) const {
    return fmt::format("{} failed on rank {} of the {} group: {}", name, rank, group, cause);
  }
};

}  // namespace seqweave::comm
