// What a config calls the values of each enumeration. The first name of a value is the one written.
#pragma once

#include "seqweave/config.h"
#include "src/config/section.h"

namespace seqweave::config {

inline Choices<SparsityMode> mode_names() {
  using enum SparsityMode;
  return {{"dense", kDense},
          {"fixed", kFixed},
          {"variable", kVariable},
          {"bigbird", kBigBird},
          {"bslongformer", kLongformer},
          {"local", kLocal}};
}

inline Choices<HeadNumbering> head_numbering_names() {
  return {{"global", HeadNumbering::kGlobal}, {"per_model_rank", HeadNumbering::kPerModelRank}};
}

/// For `SparsityConfig::unidirectional`.
inline Choices<std::optional<bool>> direction_names() {
  return {{"bidirectional", false}, {"unidirectional", true}};
}

inline Choices<Precision> precision_names() {
  using enum Precision;
  return {{"auto", kAuto},    {"float32", kFloat32}, {"bfloat16", kBfloat16}, {"float16", kFloat16},
          {"fp32", kFloat32}, {"bf16", kBfloat16},   {"fp16", kFloat16}};
}

}  // namespace seqweave::config
