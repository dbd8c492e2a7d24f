#pragma once

#include <stdexcept>

namespace seqweave {

/// A call that Seqweave refuses or cannot finish. The message gives the values at fault.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A config that cannot be read, or that does not fit the job.
class ConfigError : public Error {
 public:
  using Error::Error;
};

}  // namespace seqweave
