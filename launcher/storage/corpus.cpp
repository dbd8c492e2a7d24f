#include "launcher/storage/corpus.h"

#include <algorithm>

#include "launcher/storage/checkpoint_format.h"
#include "launcher/storage/file.h"
#include "support/check.h"
#include "support/hash.h"

namespace seqweave::launcher {
namespace {

namespace fs = std::filesystem;

/// So many ids are checked at the start, which finds another tokeniser's data before any work.
constexpr int64_t kIdsCheckedAtOnce = 1 << 20;

bool holds_ids(const fs::path& file) {
  return file.extension() == ".npy" || is_npy(MappedFile(file).bytes());
}

bool holds_text(const fs::path& file) {
  return MappedFile(file).bytes().substr(0, 4096).find('\0') == std::string_view::npos;
}

std::vector<fs::path> visible_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator
           entry(folder, fs::directory_options::follow_directory_symlink),
       end;
       entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.') || is_checkpoint(entry->path())) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

Corpus::Corpus(const fs::path& path, int64_t vocabulary) : vocabulary_(vocabulary) {
  try {
    require(fs::exists(path), "there is no file or folder {}", fs::absolute(path).string());
    const std::vector files = fs::is_directory(path) ? visible_files(path) : std::vector{path};
    if (std::ranges::any_of(files, holds_ids)) {
      kind_ = Kind::kIds;
    } else if (!fs::is_directory(path) && !holds_text(path)) {
      kind_ = Kind::kBinary;
    }
    for (const fs::path& file : files) {
      if (kind_ == Kind::kBinary || (kind_ == Kind::kIds ? holds_ids : holds_text)(file)) add(file);
    }
    require(size_ > 0, "{} holds no text and no token ids", path.string());
    require(kind_ == Kind::kIds || vocabulary >= kByteVocabulary,
            "model.vocab_size must be at least {} to train on bytes, got {}", kByteVocabulary,
            vocabulary);
    std::vector<int64_t> start(std::min(size_, kIdsCheckedAtOnce));
    read(0, start);
    start_crc32_ =
        crc32({reinterpret_cast<const char*>(start.data()), std::span(start).size_bytes()});
  } catch (const std::runtime_error& error) {
    fail<ConfigError>("train.data: {}", error.what());
  }
}

void Corpus::add(const fs::path& file) {
  const MappedFile mapped(file);
  const TokenArray array = naming(file, [&] {
    return (kind_ == Kind::kIds ? TokenArray::of_npy : TokenArray::of_text)(mapped.bytes());
  });
  if (array.count == 0) return;
  parts_.push_back({.file = file, .first = size_, .array = array});
  size_ += array.count;
}

void Corpus::read(int64_t first, std::span<int64_t> tokens) const {
  auto part = std::ranges::upper_bound(parts_, first, {}, &Part::first) - 1;
  for (int64_t index = first - part->first; !tokens.empty(); ++part, index = 0) {
    const TokenArray& array = part->array;
    const MappedFile mapped(part->file);
    require(mapped.bytes().size() == array.offset + array.count * array.width,
            "{} has changed since the run began", part->file.string());
    for (; index < array.count && !tokens.empty(); ++index, tokens = tokens.subspan(1)) {
      const int64_t id = tokens.front() = array.at(mapped.bytes(), index);
      if (id >= 0 && id < vocabulary_) continue;
      fail("{} has the token id {} at index {}, but model.vocab_size is {}", part->file.string(),
           id, index, vocabulary_);
    }
  }
}

void Corpus::read_sample(int64_t seed, int64_t number, std::span<int64_t> tokens) const {
  const auto first = static_cast<int64_t>(Hash(seed, number).value() % size_);
  const int64_t once_round = std::min(std::ssize(tokens), size_);
  const int64_t to_end = std::min(once_round, size_ - first);
  read(first, tokens.first(to_end));
  read(0, tokens.subspan(to_end, once_round - to_end));
  for (int64_t n = once_round; n < std::ssize(tokens); ++n) tokens[n] = tokens[n - size_];
}

}  // namespace seqweave::launcher
