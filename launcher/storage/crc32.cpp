#include "launcher/storage/crc32.h"

#include <array>

namespace seqweave::launcher {
namespace {

constexpr size_t kStride = 16;

/// Entry [n][b] is the remainder of the byte b followed by n zero bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<uint32_t, 256>, kStride> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0xedb88320U);
      table[byte] = crc;
    }
  }
  return tables;
}();

}  // namespace

uint32_t crc32(std::string_view bytes, uint32_t before) {
  uint32_t crc = ~before;
  for (; bytes.size() >= kStride; bytes.remove_prefix(kStride)) {
    uint32_t next = 0;
    for (size_t n = 0; n < kStride; ++n, crc >>= 8U) {
      next ^= kRemainders[kStride - 1 - n][static_cast<uint8_t>(crc ^ bytes[n])];
    }
    crc = next;
  }
  for (const char byte : bytes)
    crc = (crc >> 8U) ^ kRemainders[0][static_cast<uint8_t>(crc ^ byte)];
  return ~crc;
}

}  // namespace seqweave::launcher
