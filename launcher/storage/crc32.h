#pragma once

#include <cstdint>
#include <string_view>

namespace seqweave::launcher {

/// The CRC-32 of zip, gzip and Python's `zlib.crc32`, continued from that of the bytes before.
uint32_t crc32(std::string_view bytes, uint32_t before = 0);

}  // namespace seqweave::launcher
