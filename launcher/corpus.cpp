#include "launcher/corpus.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <vector>

#include "support/check.h"
#include "support/hash.h"

namespace seqweave::launcher {
namespace {

namespace fs = std::filesystem;

std::ifstream open(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  require<ConfigError>(stream.is_open(), "train.data: cannot open {}", file.string());
  return stream;
}

bool looks_like_text(const fs::path& file) {
  std::array<char, 4096> start{};
  const std::streamsize length = open(file).read(start.data(), start.size()).gcount();
  return std::count(start.begin(), start.begin() + length, '\0') == 0;
}

std::vector<fs::path> text_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator
           entry(folder, fs::directory_options::follow_directory_symlink),
       end;
       entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file() && looks_like_text(entry->path())) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

Corpus::Corpus(const fs::path& path) {
  require<ConfigError>(fs::is_directory(path) || fs::is_regular_file(path),
                       "train.data: there is no file or folder {}", fs::absolute(path).string());
  for (const fs::path& file : fs::is_directory(path) ? text_files(path) : std::vector{path}) {
    std::ifstream stream = open(file);
    bytes_.append(std::istreambuf_iterator<char>(stream), {});
  }
  require<ConfigError>(!bytes_.empty(), "train.data: {} holds no text", path.string());
}

at::Tensor Corpus::samples(int64_t seed, int64_t first, int64_t count, int64_t length) const {
  at::Tensor tokens = at::empty({count, length}, at::kLong);
  auto rows = tokens.accessor<int64_t, 2>();
  for (int64_t sample = 0; sample < count; ++sample) {
    size_t offset = Hash(seed, first + sample).value() % bytes_.size();
    for (int64_t n = 0; n < length; ++n) {
      rows[sample][n] = static_cast<unsigned char>(bytes_[offset]);
      if (++offset == bytes_.size()) offset = 0;
    }
  }
  return tokens;
}

}  // namespace seqweave::launcher
