#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

// These types are the planner's input. A "row" is one sample of the batch.
namespace monarch::planner {

/// A device is one rank's GPU or share of a CPU, with its measured speeds.
struct Device {
  std::uint32_t host = 0;
  double memory_bytes = 0;
  double flops = 0;        // of a large matrix product
  double bytes_per_s = 0;  // read and written by element-wise operations
  double operation_s = 0;  // to issue one, however small
  bool is_gpu = false;     // then issuing, computing and communicating overlap

  friend auto operator<=>(const Device&, const Device&) = default;
};

/// An interconnect is the measured network between two devices.
struct Interconnect {
  double latency_s = 0;
  double bytes_per_s = 0;
};

/// The cluster is all devices, and the interconnects between them.
struct Cluster {
  std::vector<Device> devices;  // by rank
  Interconnect inner;           // for each device of a host
  Interconnect outer;           // between hosts, shared by a host's devices
  /// Exceptions, by the lower and the higher host. The two are equal for an inner link.
  std::map<std::pair<std::uint32_t, std::uint32_t>, Interconnect> links;
  /// The share of their work that ranks lose to each other's hiccups, when they meet in each block.
  double jitter = 0;
};

/// This is the work of one pass over a block, by one rank.
struct Pass {
  double operations = 0;
  double flops_per_row = 0;
  double bytes_per_row = 0;
  double weight_bytes = 0;  // touched however many rows there are
  double collectives = 0;   // among the tensor ranks
  double sent_bytes_per_row = 0;
  double context_collectives = 0;
  double context_bytes_per_row = 0;
};

/// This says what a block computes again in its backward pass. `selective` keeps the results of
/// matrix products and of attention.
enum class Recompute : std::uint8_t { none, selective, all };

/// A block is a module of the model, and the code from its end to the next one. Bytes are for one
/// row.
struct Block {
  Pass forward;
  Pass backward;
  double kept_bytes = 0;          // from the forward pass until the backward pass
  double recomputable_bytes = 0;  // the part of that which recomputation frees
  double scratch_bytes = 0;       // on top of that, at the worst moment
  double arriving_bytes = 0;      // if a stage begins here
  double returning_bytes = 0;     // their gradients
  double cast_bytes = 0;          // copies of weights, kept for each micro-batch of any size
  bool can_begin_stage = true;
  /// The work that selective recomputation repeats, and what it frees, which is 0 if it cannot.
  Pass selective;
  double selective_bytes = 0;
  /// The tokens that go to experts, and to how many each does.
  double routed_bytes = 0;
  double experts_per_token = 1;
};

/// This says how a weight is sharded, and when it is gathered.
enum class Storage : std::uint8_t {
  block,  // sharded, and gathered for its one block
  stage,  // sharded, and gathered for a whole pass
  whole,
  table,  // sharded, and looked up where it is
};

/// A weight is one parameter of the model, as the planner sees it.
struct Weight {
  Storage storage = Storage::block;
  std::vector<std::uint32_t> blocks;  // that use it, in order
  double bytes = 0;                   // of one tensor rank
  bool is_trained = true;
  double state_ratio = 0;  // the optimizer's bytes for each of its own
  double lookup_bytes_per_row = 0;
  double gathered_share = 1;      // of its bytes, which is less if it is gathered in a narrow type
  bool is_expert = false;         // then the expert ranks divide it
  bool is_updated_whole = false;  // by one rank, since its optimizer cannot work on shards
};

/// A profile describes the model as one rank has it, for some numbers of tensor and context ranks.
struct Profile {
  std::vector<Block> blocks;
  std::vector<Weight> weights;
};

/// A grid gives the degree of each kind of parallelism. The ranks are numbered as a mesh of
/// pipeline, data, shard, context, expert and tensor, of which the last varies fastest.
struct Grid {
  std::uint32_t data = 1;
  std::uint32_t shard = 1;
  std::uint32_t tensor = 1;
  std::uint32_t pipeline = 1;
  std::uint32_t expert = 1;
  std::uint32_t context = 1;

  /// Those that take different samples.
  std::uint32_t data_ranks() const { return data * shard * expert; }
  /// Into how many parts a weight is sharded, unless it is an expert's.
  std::uint32_t shards() const { return shard * context * expert; }
  std::uint32_t stage_ranks() const { return data * shards() * tensor; }
  /// `rank` counts within its stage.
  std::uint32_t data_rank_of(std::uint32_t rank) const {
    return rank / (tensor * expert * context) * expert + rank / tensor % expert;
  }
  friend auto operator<=>(const Grid&, const Grid&) = default;
};

/// The constraints are the parts of the strategy that the user has fixed.
struct Constraints {
  std::optional<std::uint32_t> data, shard, tensor, pipeline, expert, context;
  std::optional<std::uint32_t> micro_batches, interleave;
  std::optional<Recompute> recompute;
  std::optional<bool> reshard;

  friend bool operator==(const Constraints&, const Constraints&) = default;
};

/// A problem is everything that the search needs.
struct Problem {
  Cluster cluster;
  /// By the numbers of tensor and context ranks.
  std::map<std::pair<std::uint32_t, std::uint32_t>, Profile> profiles;
  std::uint32_t rows = 1;
  std::uint32_t micro_rows_min = 1;
  Constraints constraints;
  /// The number of expert ranks must divide it.
  std::uint32_t experts = 1;

  const Profile& profile_for(Grid grid) const { return profiles.at({grid.tensor, grid.context}); }
};

}  // namespace monarch::planner
