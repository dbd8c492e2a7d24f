#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <string>

namespace seqweave::launcher {

/// Training text, one token per byte.
class Corpus {
 public:
  static constexpr int64_t kVocabulary = 256;

  /// A file, or the text files under a folder in the order of their names, less hidden ones.
  explicit Corpus(const std::filesystem::path& path);

  [[nodiscard]] int64_t size() const { return std::ssize(bytes_); }

  /// Int64 [count, length] windows of the text, which wraps round. A window depends only on the
  /// seed and on its number in the run, so every mesh trains on the same data.
  [[nodiscard]] at::Tensor samples(int64_t seed, int64_t first, int64_t count,
                                   int64_t length) const;

 private:
  std::string bytes_;
};

}  // namespace seqweave::launcher
