#include "launcher/storage/data_format.h"

#include <algorithm>
#include <array>
#include <vector>

#include "launcher/storage/file.h"
#include "launcher/storage/json_lines.h"
#include "launcher/storage/token_array.h"
#include "src/config/spelling.h"

namespace seqweave::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr std::string_view kSaveIds = "load the ids in Python, and write them with numpy.save";

constexpr Container kLfsPointer{"a Git LFS pointer", "fetch the file with git lfs pull", true};
constexpr Container kBrokenLink{"a broken link", "fetch the file that it points to", true};

struct Signs {
  Container container;
  std::vector<std::string_view> starts;
  std::vector<std::string_view> extensions{};
};

const std::vector<Signs> kSigns{
    {{"Parquet", "convert it with datasets.Dataset.from_parquet(FILE).to_json(\"data.jsonl\")",
      true},
     {"PAR1"},
     {".parquet"}},
    {{"Arrow",
      "convert it with datasets.load_dataset(\"arrow\", data_files=FILE, "
      "split=\"train\").to_json(\"data.jsonl\")",
      true},
     {"ARROW1", "\xff\xff\xff\xff"},
     {".arrow", ".feather"}},
    {{"compressed with gzip", "unpack it with gunzip", false}, {"\x1f\x8b"}},
    {{"compressed with zstd", "unpack it with unzstd", false}, {"\x28\xb5\x2f\xfd"}, {".zst"}},
    {{"compressed with xz", "unpack it with unxz", false}, {"\xfd\x37zXZ"}},
    {{"compressed with bzip2", "unpack it with bunzip2", false}, {"BZh91AY"}, {".bz2"}},
    {{"compressed with LZ4", "unpack it with unlz4", false}, {"\x04\x22\x4d\x18"}},
    {{"a zip archive",
      "unpack it with unzip or, if NumPy or PyTorch wrote it, write the ids with numpy.save",
      false},
     {"PK\x03\x04"}},
    {{"a 7z archive", "unpack it with 7z x", false}, {"7z\xbc\xaf"}},
    {{"a tar archive", "unpack it with tar -xf", false}, {}, {".tar"}},
    {{"UTF-16 text", "convert it with iconv -f UTF-16 -t UTF-8", false}, {"\xff\xfe", "\xfe\xff"}},
    {{"HDF5", kSaveIds, true}, {"\x89HDF"}},
    {{"a Python pickle", kSaveIds, true}, {}, {".pkl", ".pickle", ".pt", ".pth"}},
    {{"safetensors", kSaveIds, true}, {}, {".safetensors"}},
    {{"TFRecord", kSaveIds, true}, {}, {".tfrecord", ".tfrecords"}},
    {{"a Mosaic MDS shard", kSaveIds, true}, {}, {".mds"}},
    {{"an SQLite database", "export its records as JSON Lines", true}, {"SQLite format 3\0"sv}},
    {{"a Megatron index without its .bin file", "put that beside it", true}, {"MMIDIDX"}},
    {{"a table",
      "convert it with datasets.Dataset.from_csv(FILE).to_json(\"data.jsonl\"), or name it .txt to "
      "train on its bytes",
      false},
     {},
     {".csv"}},
    {{"a table",
      "convert it with datasets.Dataset.from_csv(FILE, sep=\"\\t\").to_json(\"data.jsonl\"), or "
      "name it .txt to train on its bytes",
      false},
     {},
     {".tsv"}}};

constexpr Container kJson{
    "JSON without a record of \"text\" or \"input_ids\" on each line",
    "give each record one of those keys, convert a list of records with jq -c '.[]', or name it "
    ".txt to train on its bytes",
    false};
constexpr Container kRawIds{
    "a .bin file without Megatron's .idx file",
    "put that beside it, or convert raw ids with numpy.save(\"ids.npy\", numpy.memmap(FILE, TYPE, "
    "\"r\"))",
    true};

const Container* container_of(std::string_view bytes, std::string_view extension) {
  const auto starts = [&](std::string_view start) { return bytes.starts_with(start); };
  for (const Signs& signs : kSigns) {
    if (std::ranges::any_of(signs.starts, starts)) return &signs.container;
  }
  for (const Signs& signs : kSigns) {
    if (std::ranges::count(signs.extensions, extension) > 0) return &signs.container;
  }
  return nullptr;
}

bool is_lfs_pointer(const MappedFile& file) {
  return file.bytes().starts_with("version https://git-lfs");
}

}  // namespace

std::string_view DataFile::format_name() const {
  constexpr std::array kNames{"Megatron data"sv, "a NumPy array"sv, "JSON Lines"sv, "text"sv,
                              "binary"sv};
  return container != nullptr ? container->name : kNames.at(static_cast<size_t>(format));
}

bool looks_like_text(std::string_view bytes) {
  return bytes.substr(0, 4096).find('\0') == std::string_view::npos;
}

DataFile identify(const fs::path& file) {
  if (!fs::exists(file)) return {file, DataFormat::kContainer, 0, &kBrokenLink};
  const MappedFile mapped(file);
  const std::string_view bytes = mapped.bytes();
  const auto read_as = [&](DataFormat format) { return DataFile{file, format, std::ssize(bytes)}; };
  const auto refused_as = [&](const Container& container) {
    return DataFile{file, DataFormat::kContainer, std::ssize(bytes), &container};
  };
  const std::string extension = config::lower_case(file.extension().string());
  if (is_lfs_pointer(mapped)) return refused_as(kLfsPointer);
  if (extension == ".bin" && fs::exists(index_of(file))) {
    return is_lfs_pointer(MappedFile(index_of(file))) ? refused_as(kLfsPointer)
                                                      : read_as(DataFormat::kMegatron);
  }
  if (is_npy(bytes)) return read_as(DataFormat::kNpy);
  // Raw ids may start with any bytes, and need not hold a zero.
  if (extension == ".bin") return refused_as(kRawIds);
  if (const Container* container = container_of(bytes, extension)) return refused_as(*container);
  if (extension == ".npy") return read_as(DataFormat::kNpy);
  if (extension == ".jsonl" || extension == ".ndjson" || starts_with_record(bytes)) {
    return read_as(DataFormat::kJsonLines);
  }
  if (extension == ".json") return refused_as(kJson);
  return read_as(looks_like_text(bytes) ? DataFormat::kText : DataFormat::kBinary);
}

}  // namespace seqweave::launcher
