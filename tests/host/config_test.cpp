#include "seqweave/config.h"

#include <unistd.h>

#include <fstream>

#include "attention/spec/option_table.h"
#include "src/config/attention_types.h"
#include "src/config/resume.h"
#include "src/config/to_json.h"
#include "tests/host/support.h"

namespace seqweave::test {
namespace {

namespace fs = std::filesystem;

void expect_refused(std::string_view json, std::initializer_list<std::string_view> parts) {
  SCOPED_TRACE(json.substr(0, 100));
  expect_error<ConfigError>([&] { Config::parse(json); }, parts);
}

TEST(Config, EveryKeyHasADefault) {
  const Config config = Config::parse(R"({"attention": {}, "model": {}, "train": {}})");
  EXPECT_EQ(config.sequence_parallel_size, 1);
  EXPECT_EQ(config.model_parallel_size, 1);
  EXPECT_FALSE(config.attention.causal.has_value());
  EXPECT_FALSE(config.sparse_attention.has_value());
  EXPECT_EQ(config.model.head_dim, ModelConfig().head_dim);
  EXPECT_EQ(config.model.intermediate_size, ModelConfig().intermediate_size);
  EXPECT_EQ(config.model.num_key_value_heads, ModelConfig().num_key_value_heads);
  EXPECT_TRUE(config.notices.empty());
}

TEST(Config, ReadsEverySection) {
  const Config config = Config::parse(R"({
    "sequence_parallel_size": "auto", "model_parallel_size": 2, "ring_size": "auto",
    "timeout_seconds": 1.5,
    "attention": {"type": ["mine", "block_sparse"], "causal": false, "window": 4096, "scale": 0.5,
                  "dropout": 0.25, "kernel": "tiled", "softcap": 50, "deterministic": true,
                  "extras": {"on": true, "count": 3, "gain": 3.0, "name": "x", "slopes": [1, 0.5]}},
    "sparse_attention": {"mode": "BigBird", "block": 64, "num_random_blocks": 3, "seed": 7},
    "model": {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2},
    "train": {"seq_len": 2048, "learning_rate": 1e-2, "dtype": "bfloat16", "recompute": true}})");
  EXPECT_FALSE(config.sequence_parallel_size.has_value());
  EXPECT_EQ(config.model_parallel_size, 2);
  EXPECT_EQ(config.timeout_seconds, 1.5);
  const AttentionConfig& attention = config.attention;
  EXPECT_EQ(attention.types, (std::vector<std::string>{"mine", "block_sparse"}));
  EXPECT_EQ(attention.causal, false);
  EXPECT_EQ(attention.window, 4096);
  EXPECT_EQ(attention.scale, 0.5);
  EXPECT_EQ(attention.dropout, 0.25);
  EXPECT_EQ(attention.softcap, 50);
  EXPECT_EQ(attention.deterministic, true);
  EXPECT_EQ(attention.kernel, Kernel::kTiled);
  const decltype(attention.extras) extras{
      {"on", true}, {"count", 3}, {"gain", 3.0}, {"name", "x"}, {"slopes", std::vector{1.0, 0.5}}};
  EXPECT_EQ(attention.extras, extras);
  const SparsityConfig sparse{
      .mode = SparsityMode::kBigBird, .block = 64, .num_random_blocks = 3, .seed = 7};
  EXPECT_EQ(config.sparse_attention, sparse);
  EXPECT_EQ(config.model.head_dim, 32);
  EXPECT_EQ(config.model.num_key_value_heads, 2);
  EXPECT_EQ(config.train.seq_len, 2048);
  EXPECT_EQ(config.train.learning_rate, 1e-2);
  EXPECT_EQ(config.train.dtype, Precision::kBfloat16);
  EXPECT_TRUE(config.train.recompute);
}

TEST(Config, TakesCommentsTrailingCommasAndWholeFloats) {
  const Config config = Config::parse(
      "\xEF\xBB\xBF{ // one\r\n \"sequence_parallel_size\": 4.0, /* \" */ # two\r\n"
      "\"train\": {\"data\": \"a//b#c,}\\\"\", /* , */ }, \"attention\": {\"type\": "
      "[\"flash\",],},}");
  EXPECT_EQ(config.sequence_parallel_size, 4);
  EXPECT_EQ(config.train.data, "a//b#c,}\"");
}

TEST(Config, NamesWhatIsWrongWithTheText) {
  expect_refused("{\n/* a\nb */\n\"a\" 1}", {"line 4"});
  expect_refused("{,}", {"line 1"});
  expect_refused("", {"is empty"});
  expect_refused("[]", {"must be an object"});
  expect_refused("{\n/* open", {"line 2", "never closed"});
  expect_refused(R"({"train": {"recompute": True}})", {"true, false and null"});
  expect_refused(R"({"train": {"offload": true}})", {"train.offload", "train.recompute"});
  expect_refused(R"({"train": {"steps": 1, "steps": 2}})", {"\"steps\" appears twice"});
  expect_refused(std::string_view("{\0}\0", 4), {"UTF-16"});
  expect_refused(R"({"attention": {"window": None}})", {"true, false and null"});
  expect_refused("{\u201ctrain\u201d: {}}", {"curly quote"});
  expect_refused(R"({"timeout_seconds": Infinity})", {"no NaN or Infinity"});
  expect_refused("{\u00a0}", {"no-break space"});
  expect_refused(std::string(100000, '['), {"nests"});
  expect_refused(R"({"timeout_seconds": 1e999})", {"overflow"});
}

TEST(Config, NamesTheKeyOfABadValue) {
  expect_refused(R"({"sequence_parallel_size": 0})", {"sequence_parallel_size", "at least 1"});
  expect_refused(R"({"sequence_parallel_size": "4"})", {"whole number", "in quotes"});
  expect_refused(R"({"sequence_parallel_size": 2.5})", {"whole number", "2.5"});
  expect_refused(R"({"train": {"seed": 1e300}})", {"train.seed"});
  expect_refused(R"({"train": {"dtype": "int8"}})", {"train.dtype", "bfloat16"});
  expect_refused(R"({"train": 3})", {"train must be an object"});
  expect_refused(R"({"attention": {"softcap": 0}})", {"attention.softcap", "at least"});
  expect_refused(R"({"attention": {"dropout": 1}})", {"attention.dropout", "below 1"});
  expect_refused(R"({"attention": {"window": 0}})", {"attention.window"});
  expect_refused(R"({"attention": {"type": []}})", {"attention.type"});
  expect_refused(R"({"ring_size": 0})", {"ring_size"});
  expect_refused(R"({"model": {"num_key_value_heads": 3}})", {"(3) must divide", "(8)"});
}

TEST(Config, SuggestsTheKeyThatWasMeant) {
  expect_refused(R"({"sequence_parallel_degree": 4})", {"\"sequence_parallel_size\""});
  expect_refused(R"({"sequence_paralel_size": 4})", {"\"sequence_parallel_size\""});
  expect_refused(R"({"model-parallel-size": 4})", {"\"model_parallel_size\""});
  expect_refused(R"({"output": "run1"})", {"\"train.output\""});
  expect_refused(R"({"output_dir": "run1"})", {"\"train.output\""});
  expect_refused(R"({"seq_len": 8})", {"\"train.seq_len\""});
  expect_refused(R"({"causal": true})", {"\"attention.causal\""});
  expect_refused(R"({"hidden_size": 8})", {"\"model.hidden_size\""});
  EXPECT_EQ(Config::parse(R"({"hidden_size": 8, "sparse_attention": {}})").notices.size(), 1U);
  expect_refused(R"({"trian": {}})", {"\"train\""});
  expect_refused(R"({"tensor_parallel": {"tp_size": 2}})", {"\"autotp_size\""});
  expect_refused(R"({"sparsity_config": {}})", {"\"sparse_attention\""});
  expect_refused(R"({"attention": {"casual": true}})", {"attention.casual", "causal"});
  expect_refused(R"({"sparse_attention": {"blocks": 16}})",
                 {"sparse_attention.blocks", "\"block\""});
  expect_refused(R"({"train": {"epochs": 1}})", {"train.epochs", "steps"});
}

TEST(Config, LeavesCommonWordsAtTheTopLevelToOtherTools) {
  for (const char* key : {"dropout", "scale", "extras", "type", "seed", "weight_decay",
                          "max_grad_norm", "gradient_accumulation_steps", "vocab_size"}) {
    EXPECT_EQ(Config::parse(config::Json{{key, 1}}.dump()).notices.size(), 1U) << key;
  }
}

TEST(Config, HasAKeyWithTheRuleOfEachAttentionOption) {
  const config::Json written = config::to_json(Config()).at("attention");
  attention::for_each_option_in<AttentionConfig>([&](const auto& option) {
    std::string name(option.name);
    if (name == "window_sides") name = "window";
    if (name == "top_k") name = "blocks";
    EXPECT_TRUE(written.contains(name)) << name;
    const auto section_with = [&](const config::Json& value) {
      return config::Json{{"attention", {{name, value}}}}.dump();
    };
    expect_refused(section_with("nonsense"), {"attention." + name});
    if constexpr (std::same_as<decltype(option.rule), attention::Range>) {
      const double least = option.rule.least;
      EXPECT_EQ(config::to_json(Config::parse(section_with(least))).at("attention").at(name),
                least);
      expect_refused(section_with(least - 1), {"attention." + name, option.rule.text});
    }
  });
}

TEST(Config, TakesAWindowWithTwoSides) {
  const Config config = Config::parse(R"({"attention": {"window": [128, -1]}})");
  EXPECT_EQ(config.attention.window_sides, (WindowSides{.left = 128, .right = -1}));
  EXPECT_FALSE(config.attention.window.has_value());
  EXPECT_EQ(config::to_json(config).at("attention").at("window"), config::Json::array({128, -1}));
  for (const std::string window : {"[]", "[1]", "[1, 2, 3]", "[0, -2]", "[1.5, 0]"}) {
    expect_refused(R"({"attention": {"window": )" + window + "}}", {"attention.window"});
  }
}

TEST(Config, TakesKeysAndValuesOfTheirOwnShape) {
  const Config config =
      Config::parse(R"({"model": {"v_head_dim": 8}, "train": {"kv_seq_len": 77}})");
  EXPECT_EQ(config.model.v_head_dim, 8);
  EXPECT_EQ(config.train.kv_seq_len, 77);
  EXPECT_FALSE(config::to_json(ModelConfig()).contains("v_head_dim"));
  expect_refused(R"({"model": {"v_head_dim": 0}})", {"model.v_head_dim"});
  expect_refused(R"({"train": {"kv_seq_len": 1e6, "batch_size": 1e6}})", {"x kv_seq_len"});
  expect_refused(R"({"sparse_attention": {}, "train": {"kv_seq_len": 77}})",
                 {"as many queries as keys"});
}

TEST(Config, GivesEachAttentionTypeOnlyTheSettingsThatItReads) {
  const auto takes = [](std::string_view type) {
    const auto reads = config::attention_type({.attention = {.top_k = TopK{2}}}, type);
    return std::array{reads.takes_sparsity, reads.takes_kernel, reads.takes_extras,
                      reads.takes_top_k};
  };
  EXPECT_EQ(takes("dense"), (std::array{false, false, false, false}));
  EXPECT_EQ(takes("flash"), (std::array{false, true, false, false}));
  EXPECT_EQ(takes("block_sparse"), (std::array{true, true, false, false}));
  EXPECT_EQ(takes("top_k"), (std::array{false, true, false, true}));
  EXPECT_EQ(takes("mine"), (std::array{true, true, true, true}));
}

TEST(Config, ReadsAndWritesTopK) {
  const Config config = Config::parse(R"({"attention": {"blocks": 16, "key_block": 128}})");
  EXPECT_EQ(config::attention_types(config), std::vector<std::string>{"top_k"});
  EXPECT_EQ(config.attention.top_k, (TopK{16, 1, 128}));
  EXPECT_EQ(Config::parse(config::to_json(config).dump()).attention.top_k, (TopK{16, 1, 128}));
  expect_refused(R"({"attention": {"blocks": 0}})", {"attention.blocks", "at least 1"});
  expect_refused(R"({"attention": {"blocks": 2, "key_block": 1}})",
                 {"key_block", "multiple of 16"});
  expect_refused(R"({"attention": {"blocks": 2, "query_block": 24}})", {"query_block", "24"});
  expect_refused(R"({"attention": {"key_block": 64}})", {"needs attention.blocks"});
  expect_refused(R"({"attention": {"type": "flash", "blocks": 2}})", {"blocks", "top_k", "flash"});
  expect_refused(R"({"attention": {"blocks": 2, "extras": {"a": 1}}})", {"extras", "top_k"});
}

TEST(Config, SaysWhatHasNoEffect) {
  const Config config = Config::parse(R"({"zero_optimization": {}, "train_batch_size": "auto",
      "sequence_parallel_communication_data_type": "fp32", "tensor_parallel": {"autotp_size": 2},
      "attention": {"type": "flash"}, "sparse_attention": {}})");
  EXPECT_EQ(config.model_parallel_size, 2);
  ASSERT_EQ(config.notices.size(), 2U);
  EXPECT_NE(config.notices[0].find("zero_optimization, train_batch_size"), std::string::npos);
  EXPECT_NE(config.notices[1].find("sparse_attention is ignored"), std::string::npos);
}

TEST(Config, RefusesSettingsThatContradictEachOther) {
  expect_refused(R"({"model_parallel_size": 2, "tensor_parallel": {"autotp_size": 4}})",
                 {"4", "2"});
  expect_refused(R"({"attention": {"type": "block_sparse"}})", {"sparse_attention"});
  expect_refused(R"({"train": {"save_every": 5}})", {"train.output"});
  expect_refused(R"({"model": {"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e4}}})",
                 {"model.rope_parameters.rope_theta"});
  expect_refused(R"({"attention": {"extras": {"a": 1}}})", {"plug-ins"});
  expect_refused(R"({"attention": {"type": "dense", "kernel": "cudnn"}})", {"attention.kernel"});
  expect_refused(R"({"sparse_attention": {"num_global_blocks": 1, "num_random_blocks": 3}})",
                 {"num_random_blocks", "\"mode\": \"bigbird\""});
}

TEST(Config, HonoursOrRefusesATransformersModel) {
  const Config config = Config::parse(R"({"model": {"architectures": ["LlamaForCausalLM"],
      "model_type": "llama", "hidden_act": "silu", "attention_bias": false, "attention_dropout": 0.1,
      "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "rope_theta": 1e5,
      "tie_word_embeddings": true, "torch_dtype": "bfloat16",
      "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                       "high_freq_factor": 4, "original_max_position_embeddings": 8192}}})");
  EXPECT_EQ(config.model.head_dim, 64);
  EXPECT_EQ(config.model.rope_theta, 1e5);
  EXPECT_EQ(config.model.rope_scaling.factor, 8);
  EXPECT_EQ(config.model.rope_scaling.original_max_position_embeddings, 8192);
  EXPECT_TRUE(config.model.tie_word_embeddings);
  EXPECT_EQ(config.attention.dropout, 0.1);
  expect_refused(R"({"model": {"hidden_act": "gelu"}})", {"model.hidden_act", "silu"});
  expect_refused(R"({"model": {"mlp_bias": true}})", {"model.mlp_bias"});
  expect_refused(R"({"model": {"rope_scaling": {"rope_type": "yarn"}}})", {"rope_type", "yarn"});
  expect_refused(R"({"model": {"rope_scaling": {"rope_type": "linear"}}})", {"need a factor"});
}

TEST(Config, FindsTheOriginalLengthOfLlama3ScalingAsTransformersDoes) {
  const auto length_with = [](const std::vector<std::string>& overrides) {
    return Config::parse(R"({"model": {"rope_scaling": {"rope_type": "llama3", "factor": 8}}})",
                         overrides)
        .model.rope_scaling.original_max_position_embeddings;
  };
  const std::string context = "model.max_position_embeddings=1";
  const std::string inner = "model.rope_scaling.original_max_position_embeddings=2";
  EXPECT_EQ(length_with({context}), 1);
  EXPECT_EQ(length_with({context, inner}), 2);
  EXPECT_EQ(length_with({context, inner, "model.original_max_position_embeddings=3"}), 3);
  expect_error<ConfigError>([&] { length_with({}); }, {"original_max_position_embeddings"});
}

TEST(Config, TakesANameInAnyCaseAndBetweenSpaces) {
  const Config config = Config::parse(R"({"ring_size": "Auto", "train": {"dtype": "BF16 "},
      "attention": {"type": ["Flash", " flash", "DENSE\r", "Mine"], "kernel": "cuDNN"}})");
  EXPECT_EQ(config::attention_types(config),
            (std::vector<std::string>{"flash", "flash", "dense", "Mine"}));
  EXPECT_EQ(config.attention.kernel, Kernel::kCudnn);
  EXPECT_EQ(config.train.dtype, Precision::kBfloat16);
  EXPECT_FALSE(config.ring_size.has_value());
  expect_refused(R"({"attention": {"type": "Block_Sparse"}})", {"sparse_attention"});
  expect_refused(R"({"train": {"dtype": " "}})", {"train.dtype"});
}

TEST(Config, SaysWhatAnEmptyPathMeans) {
  EXPECT_EQ(
      Config::parse(R"({"train": {"data": "", "output": "run"}})",
                    {"train.output=", "train.init_from="})
          .notices,
      (std::vector<std::string>{"train.data is empty, so the run trains on Seqweave's manual",
                                "train.init_from is empty, so a new run starts from random weights",
                                "train.output is empty, so nothing will be saved"}));
  EXPECT_TRUE(Config::parse("{}", {"train.output=null"}).notices.empty());
  for (const char* key :
       {"train.steps", "train.seed", "train.dtype", "attention.window", "model"}) {
    expect_error<ConfigError>([&] { Config::parse("{}", {std::string(key) + "="}); },
                              {key, "got \"\""});
  }
}

TEST(Config, AppliesOverridesInOrder) {
  const Config config = Config::parse(R"({"train": {"steps": 5}, "sparse_attention": {}})",
                                      {"train.steps=6", "train.steps=7", "train.data=a=b.txt",
                                       "attention.type=[\"dense\"]", "sparse_attention=null"});
  EXPECT_EQ(config.train.steps, 7);
  EXPECT_EQ(config.train.data, "a=b.txt");
  EXPECT_EQ(config.attention.types, std::vector<std::string>{"dense"});
  EXPECT_FALSE(config.sparse_attention.has_value());
  EXPECT_TRUE(Config::parse("{}", {"train.recompute=True"}).train.recompute);
  EXPECT_TRUE(Config::parse("{}", {"train.output=None"}).train.output.empty());
  expect_error<ConfigError>([] { Config::parse("{}", {"fp16.enabled=true"}); }, {"no effect"});
  for (const char* bad : {"steps", "=1", "train..steps=1", "timeout_seconds.a=1"}) {
    expect_error<ConfigError>([&] { Config::parse(R"({"timeout_seconds": 1})", {bad}); }, {bad});
  }
}

TEST(Config, FindsDataBesideTheFileAndNamesTheFile) {
  const fs::path folder = fs::path(testing::TempDir()) / ("seqweave_" + std::to_string(getpid()));
  fs::create_directories(folder / "text");
  const fs::path file = folder / "job.json";
  std::ofstream(file) << R"({"train": {"data": "text"}})";
  EXPECT_EQ(Config::load(file).train.data, folder / "text");
  EXPECT_EQ(Config::load(file, {"train.data=text"}).train.data, "text");
  expect_error<ConfigError>([&] { Config::load(file, {"train.steps=x"}); }, {"job.json", "steps"});
  expect_error<ConfigError>([&] { Config::load(folder); }, {"folder"});
  fs::remove_all(folder);
  expect_error<ConfigError>([&] { Config::load(file); }, {"job.json", "No such file"});
}

TEST(Config, WhatItWritesReadsBackTheSame) {
  const config::Json given = config::parse_json(R"({"sequence_parallel_size": "auto",
      "model_parallel_size": 2, "data_parallel_size": 3, "ring_size": 4, "timeout_seconds": 5.0,
      "attention": {"type": ["mine"], "causal": false, "scale": 0.5, "window": 6, "dropout": 0.25,
        "softcap": 7.0, "deterministic": true, "kernel": "tiled", "extras": {"a": [1.5], "b": 2}},
      "sparse_attention": {"mode": "variable", "block": 32, "seed": 8, "num_heads": 4,
        "head_numbering": "per_model_rank", "attention": "unidirectional", "num_random_blocks": 2,
        "different_layout_per_head": true, "local_window_blocks": [1, 2],
        "global_block_indices": [3], "global_block_end_indices": [5]},
      "model": {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 10, "intermediate_size": 11, "vocab_size": 12,
        "rms_norm_eps": 0.1, "rope_theta": 13.0, "initializer_range": 0.2, "bos_token_id": 1,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "tie_word_embeddings": true,
        "max_position_embeddings": 14, "eos_token_id": [2, 3], "pad_token_id": -1},
      "train": {"data": "données/文", "document_separator": 0, "seq_len": 15, "batch_size": 16,
        "steps": 17, "learning_rate": 0.3, "seed": -18, "dtype": "float16", "recompute": true,
        "offload": true,
        "gradient_accumulation_steps": 2, "warmup_steps": 19, "weight_decay": 0.4,
        "max_grad_norm": 0.5, "output": "run", "save_every": 20, "keep_checkpoints": 21}})");
  const config::Json written = config::to_json(Config::parse(given.dump()));
  const auto settings = config::settings_of(written);
  for (const auto& setting : config::settings_of(given)) {
    EXPECT_EQ(std::ranges::count(settings, setting), 1) << setting.first;
  }
  EXPECT_EQ(config::to_json(Config::parse(written.dump())), written);
}

TEST(Config, StatesItsLimits) {
  expect_refused(R"({"train": {"seq_len": 1e12}})", {"train.seq_len", "at most 536870912"});
  expect_refused(R"({"train": {"seq_len": 1e6, "batch_size": 1e6}})", {"batch_size x seq_len"});
  expect_refused(R"({"model": {"num_attention_heads": 1e6}})", {"at most 65536"});
  expect_refused(R"({"model": {"num_hidden_layers": 1e6}})", {"at most 4096"});
  expect_refused(R"({"model": {"hidden_size": 1e6}})", {"at most 4096", "125000"});
  expect_refused(R"({"sparse_attention": {"mode": "bigbird", "num_random_blocks": 1000},
                     "train": {"seq_len": 16e6}})",
                 {"num_random_blocks 1000 x 1000000", "limit"});
  std::string keys = "{";
  for (int n = 0; n < 50000; ++n) keys += "\"k" + std::to_string(n) + "\": {},";
  expect_refused(keys + "}", {"more than 4096 keys"});
  std::string deep;
  for (int n = 0; n < 50000; ++n) deep += "model.";
  expect_error<ConfigError>([&] { Config::parse("{}", {deep + "a=1"}); }, {"nests"});
}

TEST(Config, TakesTheModelFromAPretrainedFolderUnderItsOwnKeys) {
  const fs::path folder = fs::path(testing::TempDir()) / ("seqweave_" + std::to_string(getpid()));
  fs::create_directories(folder / "llama");
  std::ofstream(folder / "job.json") << R"({"train": {"init_from": "llama"}})";
  const auto load = [&](const char* more_keys, const std::vector<std::string>& overrides = {}) {
    std::ofstream(folder / "llama" / "config.json")
        << R"({"model_type": "llama", "hidden_size": 96, "num_attention_heads": 6,
               "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500},)"
        << more_keys << "}";
    return Config::load(folder / "job.json", overrides);
  };
  const Config plain = load(R"("unsloth_version": "1", "attention_dropout": 0.5)");
  EXPECT_TRUE(plain.describes_model);
  EXPECT_EQ(plain.model.num_attention_heads, 6);
  EXPECT_EQ(plain.model.rope_theta, 500);
  EXPECT_EQ(plain.attention.dropout, 0.5);
  EXPECT_NE(plain.notices.at(0).find("unsloth_version"), std::string::npos);
  const ModelConfig longer = load("", {"model.rope_theta=1e6"}).model;
  EXPECT_EQ(longer.rope_theta, 1e6);
  EXPECT_EQ(longer.rope_scaling.factor, 2);
  const ModelConfig replaced = load("", {"model.rope_parameters.rope_theta=7"}).model;
  EXPECT_EQ(replaced.rope_theta, 7);
  EXPECT_EQ(replaced.rope_scaling.factor, 1);
  expect_error<ConfigError>([&] { load(R"("is_causal": false)"); }, {"is_causal must be true"});
  const auto original_length = [&](const std::string& more) {
    const std::string scaling = R"(model.rope_scaling={"type": "llama3", "factor": 2)" + more + "}";
    return load(R"("original_max_position_embeddings": 9)", {scaling})
        .model.rope_scaling.original_max_position_embeddings;
  };
  EXPECT_EQ(original_length(""), 9);
  EXPECT_EQ(original_length(R"(, "original_max_position_embeddings": 5)"), 5);

  const auto resumed = [&](const std::string& assignment) {
    return config::load_to_resume(
        folder / "job.json", {"train.init_from=gone", assignment},
        [&](const fs::path&) { return std::optional(config::to_json(plain)); });
  };
  EXPECT_EQ(config::to_json(resumed("train.steps=1").model), config::to_json(plain.model));
  EXPECT_EQ(resumed("train.steps=1").attention.dropout, 0.5);
  EXPECT_EQ(resumed("attention.dropout=0").attention.dropout, 0);
  EXPECT_EQ(resumed("model.rope_theta=7").model.rope_theta, 7);

  expect_error<ConfigError>([&] { load(R"("quantization_config": {})"); },
                            {"config.json", "quantization_config"});
  expect_error<ConfigError>([&] { load("", {"train.init_from=org/model"}); },
                            {"a model's folder", "org/model/config.json"});
  fs::remove_all(folder);
  EXPECT_FALSE(Config::parse(R"({"model": {"hidden_size": 64}})").describes_model);
}

TEST(Config, ReadsDeepSpeedConfigsFromTheField) {
  const auto folder = outside_data("configs");
  if (!folder) GTEST_SKIP() << "SEQWEAVE_TEST_DATA is unset";
  const auto sparse = [&](const char* name) {
    return Config::load(*folder / name).sparse_attention;
  };
  EXPECT_EQ(sparse("rugpts_gpt3_small_sparse.json").value().num_different_global_patterns, 8);
  EXPECT_EQ(sparse("dsexamples_bing_bert_seq128.json").value().unidirectional, false);
  EXPECT_FALSE(sparse("llamafactory_ds_z3_config.json").has_value());
  expect_error<ConfigError>([&] { sparse("genalm_sparse_lastln.json"); },
                            {"\"mode\": \"bigbird\""});
}

}  // namespace
}  // namespace seqweave::test
