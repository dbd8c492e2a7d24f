// What a config asks of the attention layer on a mesh.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <string>
#include <vector>

#include "seqweave/attention.h"
#include "seqweave/mesh.h"
#include "seqweave/sharding.h"
#include "src/plan/schedule.h"

namespace seqweave::launcher {

/// Resolves `kAuto`.
Precision precision_on(c10::Device device, Precision precision);

/// For a precision other than `kAuto`.
at::ScalarType scalar_type(Precision precision);

/// The query heads of the first model rank.
int64_t heads_of_model_rank(const Config& config);

/// Throws a ConfigError unless the config's attention can run on so many ranks.
void check_mesh(const Config& config, int ranks);

/// The samples that one sequence group holds at a time. Throws unless the batch divides evenly.
int64_t micro_batch_size(const Config& config, const Mesh& mesh);

/// Of a whole sample.
detail::PerSide<int64_t> lengths_of(const Config& config);

/// Whether keys and values are shaped like the queries, as `train` needs.
bool has_decoder_shapes(const Config& config);

/// Whether `train`'s decoder hides later tokens, as it does unless the config says otherwise.
bool is_decoder_causal(const Config& config);

/// A call of the config's attention, of which only q, k, v and out are set.
AttentionSpec operands_of(const Config& config);

/// Which queries and keys each rank holds in `check` and `bench`: the shards of `shard_batch` or,
/// for two lengths, shards in rank order.
class Shards {
 public:
  Shards(const Config& config, const Mesh& mesh);

  [[nodiscard]] const Sharding& of(Side side) const {
    return side == Side::kQueries ? queries_ : keys_;
  }
  /// What the layer is given. Null for two lengths.
  [[nodiscard]] const Sharding* for_layer() const;
  /// Of each rank.
  [[nodiscard]] detail::PerSide<std::vector<int64_t>> tokens() const;

 private:
  Sharding queries_;
  Sharding keys_;
};

/// One attention for each different type among the model's layers.
std::vector<LocalAttention> distinct_attentions(const Config& config);

/// The kernel that the config's shapes get.
std::string explain(const LocalAttention& attention, const Config& config, const Mesh& mesh,
                    const AttentionOptions& options = {});

/// On the CPU, so that what it draws does not depend on the device.
at::Generator seeded_generator(uint64_t seed);

/// A `dropout_seed` option.
at::Tensor seed_tensor(uint64_t seed, c10::Device device);

/// The largest of all ranks' values; NaN if any is. The watchdog counts it as progress.
double largest_over_mesh(const Mesh& mesh, double value);

}  // namespace seqweave::launcher
