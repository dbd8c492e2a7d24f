#pragma once

#include <functional>
#include <vector>

#include "comm/transport.h"
#include "support/held_exception.h"

namespace seqweave::detail {

/// Runs a pass in stages. In each, the messages queued since the last travel while one piece of
/// work computes. All ranks of the group run equally many stages.
class Pipeline {
 public:
  /// `await_transfer` is as in `StepContext`.
  using Work = std::function<void(const std::function<void()>& await_transfer)>;

  /// `ulysses_size` is as in `Messages`.
  Pipeline(const Communicator& group, c10::Device device, int ulysses_size = 0);

  [[nodiscard]] c10::Device device() const { return device_; }

  /// These leave out a tensor that is empty.
  void send(const Message& message);
  void receive(const Message& message);
  /// For when the messages queued so far have arrived.
  void then(std::function<void()> action);

  /// Once work has thrown, no more is run, but the messages still travel: other ranks wait for
  /// them.
  void stage(const Work& work = {});
  /// As if work had thrown this.
  void fail(HeldException error);
  /// Throws what the work threw, if it did.
  void rethrow() const;

 private:
  c10::Device device_;
  DataChannel& channel_;
  Messages queued_;
  std::vector<std::function<void()>> on_arrival_;
  HeldException failure_;
};

}  // namespace seqweave::detail
