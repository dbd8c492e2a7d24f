// Holds what recomputed layers keep in host memory, and copies it beside the computation.
#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <optional>

#include "support/tensors.h"

namespace seqweave::detail {

/// For one forward pass and its backward. On a CPU the tensors are copied all the same.
///
/// Device memory belongs to the computing stream, which waits for each copy before it may use that
/// memory again. Telling the allocator of the copy would hold it for as long as the host runs
/// ahead.
class HostStore {
 public:
  HostStore() = default;
  HostStore(const HostStore&) = delete;
  HostStore& operator=(const HostStore&) = delete;
  ~HostStore();

  /// Starts to copy a layer's tensors, and lets go of the device's memory for the layer before.
  /// Returns the layer's number.
  size_t add(const Tensors& tensors);

  /// Starts the copy back, unless the layer's tensors are still on the device.
  void prefetch(size_t number);

  /// The tensors, ready for the computing stream. The host's stay for another backward.
  Tensors take(size_t number);

 private:
  struct Layer {
    c10::Stream computing;
    Tensors near{};
    Tensors far{};
    std::optional<c10::Event> copying{};

    void copy(const Tensors& to, const Tensors& from);
    Tensors release();
  };

  std::deque<Layer> layers_;
};

}  // namespace seqweave::detail
