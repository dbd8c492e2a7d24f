#include "launcher/storage/token_array.h"
#include "tests/fuzz/fuzz.h"

void seqweave::test::fuzz(std::string_view input) {
  launcher::TokenArray array;
  if (!accepts([&] { array = launcher::TokenArray::of_npy(input); })) return;
  for (int64_t index = 0; index < array.count; ++index) static_cast<void>(array.at(input, index));
}
