#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace seqweave::launcher {

/// Where the token ids lie in a file's bytes, and their type.
struct TokenArray {
  size_t offset = 0;
  int64_t count = 0;
  int width = 1;  ///< Bytes per id.
  bool is_signed = false;
  bool is_big_endian = false;

  /// One token per byte.
  static TokenArray of_text(std::string_view file);
  /// A NumPy array of integers, read row by row. Throws unless the file holds exactly that.
  static TokenArray of_npy(std::string_view file);

  [[nodiscard]] int64_t at(std::string_view file, int64_t index) const;
};

/// Whether the file starts as a .npy file does.
bool is_npy(std::string_view file);

}  // namespace seqweave::launcher
