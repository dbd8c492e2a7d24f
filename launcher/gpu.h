// The program's few uses of CUDA itself.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace seqweave::launcher::gpu {

using Uuid = std::array<char, 16>;

/// Zero without a driver, and in a build without CUDA.
int count();
/// If the count is zero.
std::string why_none();
void make_current(int index);

// These are about the current GPU.
Uuid uuid();
std::string name();
int major_version();
void synchronize();
void reset_peak_memory();
int64_t peak_memory_bytes();

}  // namespace seqweave::launcher::gpu
