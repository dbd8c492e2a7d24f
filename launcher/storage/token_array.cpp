#include "launcher/storage/token_array.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "support/check.h"

namespace seqweave::launcher {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
/// NumPy's own limit.
constexpr size_t kMaxHeaderBytes = 10000;

uint64_t unsigned_integer(std::string_view bytes, bool is_big_endian) {
  uint64_t value = 0;
  for (size_t n = 0; n < bytes.size(); ++n) {
    value = value << 8U | static_cast<uint8_t>(bytes[is_big_endian ? n : bytes.size() - 1 - n]);
  }
  return value;
}

std::string_view without_leading(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

/// The header from the value of `key` on. It is a Python dict, in either kind of quotes.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  require(colon != std::string_view::npos, "its header has no {}", key);
  return without_leading(header.substr(colon + 1), " '\"");
}

void read_type(std::string_view header, TokenArray& array) {
  const std::string_view value = value_of(header, "descr");
  const std::string_view type = value.substr(0, value.find_first_of("'\""));
  const auto is_one_of = [&](size_t n, std::string_view letters) {
    return letters.find(type[n]) != std::string_view::npos;
  };
  require(type.size() == 3 && is_one_of(0, "<>|=") && is_one_of(1, "iu") && is_one_of(2, "1248"),
          "its type is \"{:.20}\", but token ids are integers; save one array of them, such as "
          "numpy.concatenate(documents).astype(\"uint32\")",
          type);
  array.is_big_endian = type[0] == '>';
  array.is_signed = type[1] == 'i';
  array.width = type[2] - '0';
}

std::vector<uint64_t> read_shape(std::string_view header) {
  std::string_view rest = value_of(header, "shape");
  require(rest.starts_with('('), "its shape is not a tuple");
  rest.remove_prefix(1);
  std::vector<uint64_t> shape;
  // Python 2 wrote an L after a long.
  while (!(rest = without_leading(rest, " ,L")).starts_with(')')) {
    const auto [end, error] =
        std::from_chars(rest.data(), rest.data() + rest.size(), shape.emplace_back());
    require(error == std::errc(), "its shape is not a tuple of sizes");
    rest.remove_prefix(end - rest.data());
  }
  return shape;
}

}  // namespace

bool is_npy(std::string_view file) {
  return file.starts_with(kMagic);
}

TokenArray TokenArray::of_text(std::string_view file) {
  return {.count = std::ssize(file)};
}

TokenArray TokenArray::of_npy(std::string_view file) {
  constexpr size_t kLengthOffset = 8;
  require(is_npy(file), "it is not a .npy file; write it with numpy.save");
  require(file.size() >= kLengthOffset + 4, "it is cut short in its header");
  const int version = static_cast<uint8_t>(file[kMagic.size()]);
  require(version >= 1 && version <= 3, "it has .npy version {}; 1 to 3 are known", version);
  const std::string_view length = file.substr(kLengthOffset, version == 1 ? 2 : 4);
  const size_t header_bytes = unsigned_integer(length, /*is_big_endian=*/false);
  require(header_bytes <= kMaxHeaderBytes, "its header is larger than the limit of {} bytes",
          kMaxHeaderBytes);
  TokenArray array{.offset = kLengthOffset + length.size() + header_bytes};
  require(array.offset <= file.size(), "it is cut short in its header");
  const std::string_view header = file.substr(array.offset - header_bytes, header_bytes);

  read_type(header, array);
  const std::vector<uint64_t> shape = read_shape(header);
  require(value_of(header, "fortran_order").starts_with("False") ||
              std::ranges::count_if(shape, [](uint64_t size) { return size > 1; }) <= 1,
          "it is stored column by column; save numpy.ascontiguousarray of it");
  uint64_t bytes = array.width;
  bool overflows = false;
  for (const uint64_t size : shape) overflows |= __builtin_mul_overflow(bytes, size, &bytes);
  require(!overflows && bytes == file.size() - array.offset,
          "its header says {} ids of {} bytes, but {} bytes follow; it is cut short, or holds "
          "several arrays",
          fmt::join(shape, " x "), array.width, file.size() - array.offset);
  array.count = static_cast<int64_t>(bytes / array.width);
  return array;
}

int64_t TokenArray::at(std::string_view file, int64_t index) const {
  const uint64_t bits = unsigned_integer(file.substr(offset + index * width, width), is_big_endian);
  const int unused = is_signed ? 64 - 8 * width : 0;
  return static_cast<int64_t>(bits << unused) >> unused;
}

}  // namespace seqweave::launcher
