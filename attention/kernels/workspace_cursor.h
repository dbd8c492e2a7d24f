#pragma once

#include <cstddef>
#include <cstdint>

namespace seqweave::kernels {

/// Hands out consecutive parts of scratch memory. A null one serves to find the size.
class WorkspaceCursor {
 public:
  explicit WorkspaceCursor(void* memory) : memory_(static_cast<char*>(memory)) {}

  template <class Value>
  Value* take(int64_t count) {
    constexpr size_t kAlignment = 256;
    char* first = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += (count * sizeof(Value) + kAlignment - 1) / kAlignment * kAlignment;
    return reinterpret_cast<Value*>(first);
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  char* memory_;
  size_t bytes_ = 0;
};

}  // namespace seqweave::kernels
