#include "launcher/storage/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <charconv>
#include <map>
#include <optional>
#include <string>

#include "support/check.h"

namespace seqweave::launcher {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";

std::optional<uint64_t> step_of(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  const char* last = name.data() + name.size();
  uint64_t step = 0;
  const auto [end, error] = std::from_chars(name.data() + kPrefix.size(), last, step);
  return error == std::errc() && end == last ? std::optional(step) : std::nullopt;
}

fs::path created(fs::path folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot make the folder {}: {}", folder.string(), error.message());
  return folder;
}

}  // namespace

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  std::map<uint64_t, fs::path> by_step;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (const auto step = step_of(entry.path().filename().string())) by_step[*step] = entry.path();
  }
  std::vector<fs::path> checkpoints;
  checkpoints.reserve(by_step.size());
  for (const auto& [step, path] : by_step) checkpoints.push_back(path);
  return checkpoints;
}

RunFolder::RunFolder(const fs::path& folder)
    : folder_(created(folder)),
      scratch_(folder / ".unfinished"),
      lock_(folder / ".lock", O_RDWR | O_CREAT) {
  // Other errors mean that this file system has no locks.
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another job is writing to {}", folder.string());
  }
  fs::remove_all(scratch_);
  const std::vector<fs::path> checkpoints = checkpoints_in(folder_);
  if (!checkpoints.empty()) point_latest_at(checkpoints.back());
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

fs::path RunFolder::begin_draft() const {
  return created(scratch_);
}

fs::path RunFolder::commit_draft(int64_t step) const {
  fs::path checkpoint = folder_ / fmt::format("{}{:06}", kPrefix, step);
  sync_folder(scratch_);
  fs::rename(scratch_, checkpoint);
  point_latest_at(checkpoint);
  sync_folder(folder_);
  return checkpoint;
}

// A write-protected folder cannot be moved into another, so it stays whole and keeps its name.
std::vector<std::string> RunFolder::remove_all_but_newest(int64_t count) const {
  std::vector<std::string> failures;
  std::error_code error;
  const auto note = [&](const fs::path& path) {
    if (!error) return;
    failures.push_back(fmt::format("cannot delete {}: {}", path.string(), error.message()));
  };
  const fs::path discarded = folder_ / ".discarded";
  const std::vector<fs::path> checkpoints = checkpoints_in(folder_);
  for (int64_t n = 0; n < std::ssize(checkpoints) - count; ++n) {
    fs::create_directory(discarded, error);
    if (!error) fs::rename(checkpoints[n], discarded / checkpoints[n].filename(), error);
    note(checkpoints[n]);
  }
  fs::remove_all(discarded, error);
  note(discarded);
  return failures;
}

// The link is only for people and other tools, and some file systems have none.
void RunFolder::point_latest_at(const fs::path& checkpoint) const {
  const fs::path latest = folder_ / "latest";
  if (fs::exists(latest) && !fs::is_symlink(latest)) return;
  std::error_code error;
  fs::create_directory_symlink(checkpoint.filename(), scratch_, error);
  if (!error) fs::rename(scratch_, latest);
}

}  // namespace seqweave::launcher
