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
};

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
};

/// A profile describes the model as one rank has it, at one degree of tensor parallelism.
struct Profile {
  std::vector<Block> blocks;
  std::vector<Weight> weights;
};

/// A grid gives the degree of each kind of parallelism. Rank `((stage * data + d) * shard + s) *
/// tensor + t` has those coordinates.
struct Grid {
  std::uint32_t data = 1;
  std::uint32_t shard = 1;
  std::uint32_t tensor = 1;
  std::uint32_t pipeline = 1;

  std::uint32_t data_ranks() const { return data * shard; }
  std::uint32_t stage_ranks() const { return data * shard * tensor; }
  friend auto operator<=>(const Grid&, const Grid&) = default;
};

/// The constraints are the parts of the strategy that the user has fixed.
struct Constraints {
  std::optional<std::uint32_t> data, shard, tensor, pipeline, micro_batches;
  std::optional<bool> recompute, reshard;
};

/// A problem is everything that the search needs.
struct Problem {
  Cluster cluster;
  std::map<std::uint32_t, Profile> profiles;  // by the number of tensor ranks
  std::uint32_t rows = 1;
  std::uint32_t micro_rows_min = 1;
  Constraints constraints;
};

}  // namespace monarch::planner
