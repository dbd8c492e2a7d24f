#include "comm/nccl/supervisor.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "seqweave/error.h"

namespace seqweave::comm::nccl {
namespace {

using namespace std::chrono_literals;
using Seconds = Supervisor::Seconds;

constexpr auto kWatchInterval = 100ms;
// Together these stay within 10 s of the timeout, and the first within the program's own grace.
constexpr Seconds kWaitForCaller = 3s;
constexpr Seconds kWaitForAbort = 5s;

/// Whether `holds` came true in time. A launch takes microseconds, and connecting seconds.
bool poll(Seconds limit, const std::function<bool()>& holds) {
  const auto start = std::chrono::steady_clock::now();
  while (!holds()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > limit) return false;
    waited < 2ms ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::min<Seconds>(waited / 16, 100ms));
  }
  return true;
}

/// A thread of NCCL's may be writing it.
Handle load(Handle& handle) {
  return std::atomic_ref(handle).load();
}

}  // namespace

Supervisor::Supervisor(Seconds timeout, LastResort last_resort)
    : timeout_(timeout),
      last_resort_(std::move(last_resort)),
      members_(std::make_shared<std::deque<Member>>()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only if no thread can be started.
Supervisor::~Supervisor() {
  std::unique_lock lock(mutex_);
  if (std::uncaught_exceptions() > 0) end_members(&Api::abort);
  is_closing_ = true;
  lock.unlock();
  closing_.notify_one();
  if (watchdog_.joinable()) watchdog_.join();
  lock.lock();
  const Seconds limit = members_ && !has_failed_ ? timeout_ : kWaitForAbort;
  end_members(has_failed_ ? &Api::abort : &Api::destroy);
  if (poll(limit, [&] { return ending_.expired(); })) return;
  TORCH_WARN("Seqweave waited ", limit.count(),
             " s for NCCL to close; a rank has stopped, or a CUDA graph outlives its mesh");
}

Handle Supervisor::connect(const Operation& operation, const std::shared_ptr<Api>& api,
                           const std::function<void(Handle*)>& begin, Handle parent) {
  Handle* made = nullptr;
  run(
      operation, [&] { begin(made = &members_->emplace_back(Member{.api = api}).handle); },
      [&] {
        return (parent == nullptr || api->is_ready(parent)) && load(*made) != nullptr &&
               api->is_ready(*made);
      });
  return *made;
}

void Supervisor::run(const Operation& operation, const std::function<void()>& begin,
                     const std::function<bool()>& is_done) {
  bool has_begun = false;
  const bool was_in_time = poll(timeout_, [&] {
    const std::scoped_lock in_nccl(nccl_mutex_);
    enter(operation);
    const auto leave = c10::make_scope_exit([&] {
      const std::scoped_lock lock(mutex_);
      calling_ = nullptr;
    });
    try {
      if (!std::exchange(has_begun, true)) begin();
      return is_done();
    } catch (const CallError& error) {
      const std::scoped_lock lock(mutex_);
      note(operation.failed(error.what()));
      raise();
    }
  });
  if (!was_in_time) give_up(operation.timed_out(timeout_.count()));
  raise_if_failed();
}

void Supervisor::enter(const Operation& operation) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) raise();
  if (!watchdog_.joinable()) watchdog_ = std::thread(&Supervisor::keep_watch, this);
  calling_ = &operation;
  calling_since_ = Clock::now();
}

void Supervisor::watch(Operation operation, std::shared_ptr<Event> event) {
  const std::scoped_lock lock(mutex_);
  watched_.push_back({std::move(operation), std::move(event), Clock::now()});
}

void Supervisor::raise_if_failed() {
  if (has_failed_) give_up({});
}

void Supervisor::give_up(const std::string& error) {
  const std::scoped_lock lock(nccl_mutex_, mutex_);
  note(error);
  raise();
}

void Supervisor::throw_error(const std::string& error) {
  throw Error(error);
}

void Supervisor::keep_watch() {
  std::unique_lock lock(mutex_);
  while (members_ && !(is_closing_ && watched_.empty() && !has_failed_)) {
    if (has_failed_) {
      if (Clock::now() - failed_at_ > kWaitForCaller) return last_resort_(error_);
    } else if (!watched_.empty()) {
      // CUDA may keep us waiting, and launches should not wait with us.
      Watched& oldest = watched_.front();
      lock.unlock();
      if (oldest.event->is_reached()) oldest.event.reset();
      lock.lock();
      if (!oldest.event) {
        watched_.pop_front();
        if (!watched_.empty()) watched_.front().since = Clock::now();
        continue;
      }
      if (members_) inspect(oldest);
    }
    if (calling_ != nullptr) check_deadline(*calling_, calling_since_);
    closing_.wait_for(lock, kWatchInterval);
  }
}

void Supervisor::inspect(const Watched& oldest) {
  check_deadline(oldest.operation, oldest.since);
  const std::unique_lock in_nccl(nccl_mutex_, std::try_to_lock);
  if (!in_nccl) return;
  try {
    for (auto& [api, handle] : *members_) {
      if (load(handle) != nullptr) static_cast<void>(api->is_ready(handle));
    }
  } catch (const CallError& error) {
    note(oldest.operation.failed(error.what()));
  }
}

void Supervisor::check_deadline(const Operation& operation, Clock::time_point since) {
  if (Clock::now() - since > timeout_) note(operation.timed_out(timeout_.count()));
}

void Supervisor::note(const std::string& error) {
  if (has_failed_.exchange(true)) return;
  error_ = error;
  failed_at_ = Clock::now();
}

void Supervisor::raise() {
  end_members(&Api::abort);
  throw Error(error_);
}

// Each on its own thread: it may never end, or only once another one's kernel has been aborted.
// The threads keep all members, since a split that is cut short still writes its handle.
void Supervisor::end_members(void (Api::*end)(Handle)) {
  const auto members = std::exchange(members_, nullptr);
  if (!members) return;
  ending_ = members;
  for (Member& member : *members) {
    Handle handle = load(member.handle);
    if (handle == nullptr) continue;
    std::thread([members, api = member.api, end, handle] { (*api.*end)(handle); }).detach();
  }
}

}  // namespace seqweave::comm::nccl
