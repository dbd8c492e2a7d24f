// `train.output`: a folder with a `step-N` folder for each checkpoint. A checkpoint gets that name,
// and loses it, in one rename, so whatever has it is whole.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "launcher/storage/file.h"

namespace seqweave::launcher {

/// Oldest first.
std::vector<std::filesystem::path> checkpoints_in(const std::filesystem::path& folder);

/// The right to write there, which one process has at a time.
class RunFolder {
 public:
  /// Makes the folder, and clears away what a killed run left unfinished.
  explicit RunFolder(const std::filesystem::path& folder);
  /// Discards the draft, if it was not committed.
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// An empty folder to write the next checkpoint in.
  [[nodiscard]] std::filesystem::path begin_draft() const;

  /// Makes the draft the checkpoint of `step`, and returns its path.
  [[nodiscard]] std::filesystem::path commit_draft(int64_t step) const;

  /// Returns what could not be deleted, and why. That is no reason to end a run.
  [[nodiscard]] std::vector<std::string> remove_all_but_newest(int64_t count) const;

 private:
  void point_latest_at(const std::filesystem::path& checkpoint) const;

  std::filesystem::path folder_;
  std::filesystem::path scratch_;
  Descriptor lock_;
};

}  // namespace seqweave::launcher
