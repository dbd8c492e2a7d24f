// An input is a config, and then perhaps a zero byte and an override.
#include "seqweave/config.h"

#include "attention/layout/modes.h"
#include "src/config/sections.h"
#include "src/config/to_json.h"
#include "tests/fuzz/fuzz.h"

void seqweave::test::fuzz(std::string_view input) {
  const std::string_view text = input.substr(0, input.find('\0'));
  std::vector<std::string> overrides;
  if (text.size() < input.size()) overrides.emplace_back(input.substr(text.size() + 1));

  accepts<ConfigError>([&] {
    std::vector<std::string> notices;
    config::pretrained_model_section(config::parse_json(text), notices);
  });
  Config read;
  if (!accepts<ConfigError>([&] { read = Config::parse(text, overrides); })) return;

  const std::string written = config::to_text(config::to_json(read));
  require(config::to_text(config::to_json(Config::parse(written))) == written,
          "this reads back differently: {}", written);
  if (read.sparse_attention) {
    accepts<ConfigError>([&] { layout::encode_mode(*read.sparse_attention, 4, 300, 2); });
  }
}
