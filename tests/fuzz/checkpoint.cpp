// An input is tried as each kind of file in a checkpoint or a Transformers folder.
#include "launcher/storage/checkpoint_format.h"
#include "launcher/storage/safetensors.h"
#include "tests/fuzz/fuzz.h"

void seqweave::test::fuzz(std::string_view input) {
  accepts([&] { launcher::parse_manifest(input); });
  accepts([&] { launcher::parse_state(input); });
  accepts([&] { launcher::parse_shard_index(input); });
  accepts([&] {
    for (const auto& [name, tensor] : launcher::parse_safetensors(input)) {
      launcher::crc32(tensor.bytes);
    }
  });
}
