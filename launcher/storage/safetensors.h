// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "launcher/storage/file.h"

namespace seqweave::launcher {

using Shape = std::vector<int64_t>;

struct StoredTensor {
  std::string dtype;  ///< "F32", "BF16" and so on.
  Shape shape;
  std::string_view bytes;  ///< As many as the type and shape need, at any alignment.
};

/// Throws unless the tensors cover the rest of the file exactly.
std::map<std::string, StoredTensor> parse_safetensors(std::string_view file);

/// What a file starts with if these float32 tensors follow in this order.
std::string safetensors_header(const std::vector<std::pair<std::string, Shape>>& tensors);

/// The names of the files that a sharded model's index lists.
std::vector<std::string> parse_shard_index(std::string_view file);

/// The tensors of some mapped files.
class TensorFiles {
 public:
  explicit TensorFiles(const std::vector<std::filesystem::path>& files);

  /// The weights in a Transformers folder, sharded or not.
  static TensorFiles of_model(const std::filesystem::path& folder);

  [[nodiscard]] const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

 private:
  std::vector<MappedFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace seqweave::launcher
