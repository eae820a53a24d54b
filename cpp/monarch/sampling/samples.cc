#include "monarch/sampling/samples.h"

#include <algorithm>
#include <bit>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch::sampling {
namespace {

// Few rounds leave small data sets visibly ordered.
constexpr std::uint64_t kFeistelRounds = 12;

/// The longer pieces come first.
Span piece(Span whole, std::uint64_t index, std::uint64_t pieces) {
  const std::uint64_t least = whole.count / pieces;
  const std::uint64_t longer = whole.count % pieces;
  return {whole.first + index * least + std::min(index, longer), least + (index < longer ? 1 : 0)};
}

std::uint64_t divide_up(std::uint64_t count, std::uint64_t by) { return (count + by - 1) / by; }

}  // namespace

Batching::Batching(std::uint64_t global_batch, std::uint64_t micro_batch, std::uint64_t data_ranks)
    : global_batch_(global_batch), micro_batch_(micro_batch), data_ranks_(data_ranks) {
  if (micro_batch == 0 || data_ranks == 0 || global_batch < data_ranks) {
    throw Error(Code::invalid_argument, "a global_batch of ", global_batch, " in micro-batches of ",
                micro_batch, " has no sample for each of a replica's ", data_ranks, " ranks");
  }
  if (micro_batch == 1 && global_batch % data_ranks != 0) {
    throw Error(Code::invalid_argument, "a replica's ", data_ranks,
                " ranks need equally many parts, so with micro_batch=1, global_batch must be a "
                "multiple of ",
                data_ranks, ", which ", global_batch, " is not");
  }
}

Span Batching::share(std::uint64_t step, std::uint64_t position, std::uint64_t members) const {
  MONARCH_CHECK(position < members);
  // Replicas take whole rows, with a sample for each rank. One that is short of a row adds the
  // rest.
  const std::uint64_t rows = global_batch_ / data_ranks_;
  const std::uint64_t rest = global_batch_ % data_ranks_;
  const std::uint64_t taker = rows < members ? 0 : rows % members;
  const Span own = piece({0, rows}, position, members);
  return {step * global_batch_ + own.first * data_ranks_ + (position > taker ? rest : 0),
          own.count * data_ranks_ + (position == taker ? rest : 0)};
}

std::vector<Span> Batching::parts(Span share, std::uint64_t data_rank) const {
  MONARCH_CHECK(data_rank < data_ranks_);
  const Span own = piece(share, data_rank, data_ranks_);
  std::vector<Span> parts(divide_up(divide_up(share.count, data_ranks_), micro_batch_));
  for (std::size_t index = 0; index < parts.size(); ++index)
    parts[index] = piece(own, index, parts.size());
  return parts;
}

std::uint64_t mix(std::uint64_t seed, std::uint64_t use) {
  const auto scramble = [](std::uint64_t bits) {  // SplitMix64
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  };
  return scramble(scramble(seed) ^ use);
}

std::uint64_t shuffled(std::uint64_t position, std::uint64_t dataset_size, std::uint64_t seed) {
  MONARCH_CHECK(dataset_size > 0);
  const std::uint64_t key = mix(seed, position / dataset_size);
  const auto half_bits = (std::bit_width(dataset_size) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  // A Feistel network permutes the next power of 4. It is repeated until it lands in the data set.
  std::uint64_t sample = position % dataset_size;
  do {
    for (std::uint64_t round = 0; round < kFeistelRounds; ++round) {
      const std::uint64_t low = sample & mask;
      sample = (low << half_bits) | (((sample >> half_bits) + mix(key + round, low)) & mask);
    }
  } while (sample >= dataset_size);
  return sample;
}

}  // namespace monarch::sampling
