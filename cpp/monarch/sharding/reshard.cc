#include "monarch/sharding/reshard.h"

#include <algorithm>
#include <map>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::sharding {
namespace {

std::size_t part_of(const AxisSplit& split, std::uint32_t rank) {
  return rank / split.stride % (split.bounds.size() - 1);
}

}  // namespace

Sharding::Sharding(Indices shape, std::vector<AxisSplit> splits, std::vector<std::uint32_t> ranks)
    : shape_(std::move(shape)), splits_(std::move(splits)), ranks_(std::move(ranks)) {
  std::ranges::sort(ranks_);
  if (ranks_.empty()) throw Error(Code::invalid_argument, "no rank holds the tensor");
  for (const AxisSplit& split : splits_) {
    if (split.dim >= shape_.size() || split.stride == 0 || split.bounds.size() < 2 ||
        split.bounds.front() != 0 || split.bounds.back() <= 0 ||
        !std::ranges::is_sorted(split.bounds))
      throw Error(Code::invalid_argument, "a split needs a dimension, and bounds that rise from 0");
  }
  selection(ranks_.front());
}

bool Sharding::holds(std::uint32_t rank) const { return std::ranges::binary_search(ranks_, rank); }

Selection Sharding::selection(std::uint32_t rank) const {
  Selection selection(shape_);
  for (const AxisSplit& split : splits_) {
    const std::size_t part = part_of(split, rank);
    const Index period = split.bounds.back();
    const Index size = selection.local_size(split.dim);
    if (size % period != 0) {
      throw Error(Code::invalid_argument, "bounds up to ", period, " do not divide ", size);
    }
    std::vector<Selection::Interval> kept;
    for (Index base = 0; base < size; base += period) {
      kept.push_back({base + split.bounds[part], base + split.bounds[part + 1]});
    }
    selection.keep(split.dim, kept);
  }
  return selection;
}

std::vector<Piece> Sharding::pieces(std::uint32_t rank) const {
  return holds(rank) ? selection(rank).pieces() : std::vector<Piece>();
}

std::uint64_t Sharding::part(std::uint32_t rank) const {
  std::uint64_t number = 0;
  for (const AxisSplit& split : splits_)
    number = number * (split.bounds.size() - 1) + part_of(split, rank);
  return number;
}

bool Sharding::is_first_holder(std::uint32_t rank) const {
  const auto first =
      std::ranges::find(ranks_, part(rank), [&](std::uint32_t other) { return part(other); });
  return first != ranks_.end() && *first == rank;
}

std::vector<PieceTransfer> reshard(const Sharding& from, const Sharding& to,
                                   std::uint32_t first_receiver, std::uint32_t member) {
  if (from.shape() != to.shape())
    throw Error(Code::invalid_argument, "resharding cannot change a tensor's shape");
  std::map<std::uint64_t, std::vector<std::uint32_t>> holders;
  for (const std::uint32_t rank : from.ranks()) holders[from.part(rank)].push_back(rank);

  std::vector<PieceTransfer> transfers;
  const auto fetch = [&](const std::vector<std::uint32_t>& copies, std::uint32_t rank) {
    const std::uint32_t receiver = rank + first_receiver;
    const std::uint32_t sender =
        std::ranges::binary_search(copies, receiver) ? receiver : copies[rank % copies.size()];
    if (sender != member && receiver != member) return;
    for (Overlap& overlap : overlaps(from.pieces(sender), to.pieces(rank))) {
      transfers.push_back({sender, receiver, std::move(overlap.source_offset),
                           std::move(overlap.target_offset), std::move(overlap.size)});
    }
  };
  for (const std::uint32_t rank : to.ranks()) {
    if (rank + first_receiver == member) {
      for (const auto& [part, copies] : holders) fetch(copies, rank);
    } else if (from.holds(member)) {
      fetch(holders.at(from.part(member)), rank);
    }
  }
  return transfers;
}

}  // namespace monarch::sharding
