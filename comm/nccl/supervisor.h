#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "comm/nccl/api.h"
#include "comm/operation.h"

namespace seqweave::comm::nccl {

/// Owns the NCCL communicators of one rank of a mesh, and puts a deadline on all that they do. The
/// first failure is raised by every later call, and ends all of them: a kernel of one may be
/// queued behind that of another.
///
/// An abort lets the kernels behind a transfer run on data that never came. So it waits until the
/// caller has been given the error. If no call comes to raise it, because the caller is blocked in
/// CUDA or NCCL, a thread of ours throws it, which ends the process.
class Supervisor {
 public:
  using Seconds = std::chrono::duration<double>;
  using LastResort = std::function<void(const std::string& error)>;

  explicit Supervisor(Seconds timeout, LastResort last_resort = throw_error);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  /// Lets the transfers end first, unless an exception is on its way up.
  ~Supervisor();

  /// Makes a communicator by `begin(&handle)`, and waits for it.
  Handle connect(const Operation& operation, const std::shared_ptr<Api>& api,
                 const std::function<void(Handle*)>& begin, Handle parent = nullptr);
  /// Calls `begin`, and then waits on the host until `is_done`. Both may call NCCL, and may block.
  void run(const Operation& operation, const std::function<void()>& begin,
           const std::function<bool()>& is_done);
  /// The event must be reached within the timeout, from now or from when the one before it was.
  void watch(Operation operation, std::shared_ptr<Event> event);

  [[nodiscard]] bool has_failed() const { return has_failed_; }
  void raise_if_failed();
  /// Throws this error, or an earlier one.
  [[noreturn]] void give_up(const std::string& error);

 private:
  using Clock = std::chrono::steady_clock;
  struct Member {
    std::shared_ptr<Api> api;
    Handle handle = nullptr;
  };
  struct Watched {
    Operation operation;
    std::shared_ptr<Event> event;
    Clock::time_point since;
  };

  [[noreturn]] static void throw_error(const std::string& error);
  void enter(const Operation& operation);
  void keep_watch();

  // These need `mutex_`.
  void inspect(const Watched& oldest);
  void check_deadline(const Operation& operation, Clock::time_point since);
  void note(const std::string& error);
  [[noreturn]] void raise();
  void end_members(void (Api::*end)(Handle));

  Seconds timeout_;
  LastResort last_resort_;
  std::atomic<bool> has_failed_ = false;

  std::mutex
      nccl_mutex_;  // For NCCL's calls. It is taken first, and the watchdog never waits for it.
  std::mutex mutex_;
  std::condition_variable closing_;
  bool is_closing_ = false;
  std::string error_;
  Clock::time_point failed_at_;
  std::shared_ptr<std::deque<Member>> members_;  // Null once they are being ended.
  std::weak_ptr<void> ending_;
  std::deque<Watched> watched_;
  const Operation* calling_ = nullptr;
  Clock::time_point calling_since_;
  std::thread watchdog_;
};

}  // namespace seqweave::comm::nccl
