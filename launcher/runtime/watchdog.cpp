#include "launcher/runtime/watchdog.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "launcher/runtime/outcome.h"
#include "launcher/runtime/output.h"
#include "launcher/runtime/stop_signal.h"

namespace seqweave::launcher::watchdog {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// The launcher needs about 2 s more to end the other ranks, and all must be over within 10.
constexpr Seconds kGrace = 5s;
constexpr auto kPollInterval = 20ms;

struct State {
  std::mutex mutex;
  Seconds timeout{};
  std::string name = "a rank";
  bool is_alone = false;
  std::string operation;  ///< Empty in a pause.
  Seconds waited{};
  std::optional<Outcome> failure;

  [[nodiscard]] std::string whereabouts() const {
    return operation.empty() ? name : fmt::format("{}, in {}", name, operation);
  }
};

/// Never destroyed, because the exit handlers of CUDA and MPI are watched too.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

[[noreturn]] void exit_with(const Outcome& outcome) {
  alarm(2);  // Printing waits if nobody reads.
  if (!outcome.error.empty()) print_error(outcome.error);
  std::_Exit(outcome.status);
}

void check_deadline(const State& now) {
  if (now.failure) {
    if (now.waited > kGrace) exit_with(*now.failure);
  } else if (!now.is_alone && !now.operation.empty() && now.waited > now.timeout + kGrace) {
    exit_with({.status = kRunTimeFailure,
               .error = fmt::format("{} waited {:.0f} s in {}; another rank, a GPU or a disk has "
                                    "stopped (timeout_seconds sets the wait)",
                                    now.name, now.waited.count(), now.operation)});
  }
}

void watch() {
  State& now = state();
  bool told_of_signal = false;
  for (Clock::time_point last = Clock::now();;) {
    std::this_thread::sleep_for(kPollInterval);
    const Clock::time_point before = std::exchange(last, Clock::now());
    const std::scoped_lock lock(now.mutex);
    // Time in which this process was itself suspended does not count.
    now.waited += std::min<Seconds>(last - before, 1s);
    check_deadline(now);
    // When a rank dies, a launcher sends the others SIGTERM, and SIGKILL before any wait times out.
    const bool is_explained = now.failure && now.failure->error.empty();
    if (stop_signal() == SIGTERM && !is_explained && !std::exchange(told_of_signal, true)) {
      print_line(stderr, "seqweave: note: SIGTERM reached " + now.whereabouts());
    }
  }
}

/// The library's NCCL watchdog ends a process by throwing from a thread of its own.
[[noreturn]] void on_terminate() {
  const std::exception_ptr error = std::current_exception();
  if (!error) std::abort();
  Outcome outcome = outcome_of(error);
  outcome.error = fmt::format("{}: {}", whereabouts(), outcome.error);
  exit_with(outcome);
}

}  // namespace

void start(double timeout_seconds) {
  state().timeout = Seconds(timeout_seconds);
  std::set_terminate(on_terminate);
  std::thread(watch).detach();
}

void set_rank(int rank, int ranks) {
  const std::scoped_lock lock(state().mutex);
  state().name = fmt::format("rank {}", rank);
  state().is_alone = ranks == 1;
}

void begin(std::string operation) {
  const std::scoped_lock lock(state().mutex);
  state().operation = std::move(operation);
  if (!state().failure) state().waited = {};
}

void progress() {
  const std::scoped_lock lock(state().mutex);
  if (!state().failure) state().waited = {};
}

void pause() {
  begin({});
}

std::string whereabouts() {
  const std::scoped_lock lock(state().mutex);
  return state().whereabouts();
}

void expect_exit(int status, std::string error) {
  const std::scoped_lock lock(state().mutex);
  if (!state().failure) state().waited = {};
  state().failure = Outcome{.status = status, .error = std::move(error)};
}

}  // namespace seqweave::launcher::watchdog
