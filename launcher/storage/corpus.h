#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "launcher/storage/token_array.h"

namespace seqweave::launcher {

/// Training data: token ids from .npy files, or text with a token per byte. A file is mapped only
/// while a sample is read from it, so neither its size nor the number of files matters.
class Corpus {
 public:
  static constexpr int64_t kByteVocabulary = 256;

  /// `kBinary` is read as text is, but has zero bytes.
  enum class Kind : uint8_t { kIds, kText, kBinary };

  /// A file, or a folder's files in the order of their names, less hidden ones and checkpoints: its
  /// .npy files if it has any, and else its text files. Throws a ConfigError.
  Corpus(const std::filesystem::path& path, int64_t vocabulary);

  /// In tokens.
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] Kind kind() const { return kind_; }
  /// Of the first 2^20 tokens, as 64-bit integers.
  [[nodiscard]] uint32_t start_crc32() const { return start_crc32_; }

  /// Fills `tokens` with a window of the data, which wraps round. A window depends only on the seed
  /// and on its number in the run, so every mesh trains on the same data. Throws if it holds an id
  /// outside the vocabulary.
  void read_sample(int64_t seed, int64_t number, std::span<int64_t> tokens) const;

 private:
  struct Part {
    std::filesystem::path file;
    int64_t first;
    TokenArray array;
  };

  void add(const std::filesystem::path& file);
  /// Reads from `first` on, and not past the end of the data.
  void read(int64_t first, std::span<int64_t> tokens) const;

  int64_t vocabulary_;
  Kind kind_ = Kind::kText;
  std::vector<Part> parts_;
  int64_t size_ = 0;
  uint32_t start_crc32_ = 0;
};

}  // namespace seqweave::launcher
