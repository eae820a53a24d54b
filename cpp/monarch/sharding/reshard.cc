#include "monarch/sharding/reshard.h"

#include <algorithm>
#include <map>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::rdma {
namespace {

std::size_t part_of(const AxisSplit& split, std::uint32_t rank) {
  return rank / split.stride % (split.bounds.size() - 1);
}

void add_overlaps(const std::vector<Piece>& held, const std::vector<Piece>& wanted,
                  PieceTransfer transfer, std::vector<PieceTransfer>& transfers) {
  for (const Piece& source : held) {
    for (const Piece& target : wanted) {
      transfer.sender_offset = source.local_offset;
      transfer.receiver_offset = target.local_offset;
      transfer.size = source.size;
      for (std::size_t dim = 0; dim < transfer.size.size(); ++dim) {
        const std::int64_t first = std::max(source.offset[dim], target.offset[dim]);
        const std::int64_t end =
            std::min(source.offset[dim] + source.size[dim], target.offset[dim] + target.size[dim]);
        transfer.sender_offset[dim] += first - source.offset[dim];
        transfer.receiver_offset[dim] += first - target.offset[dim];
        transfer.size[dim] = end - first;
      }
      if (std::ranges::all_of(transfer.size, [](std::int64_t size) { return size > 0; }))
        transfers.push_back(transfer);
    }
  }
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
      throw Error(Code::invalid_argument, "a cut needs a dimension, and bounds that rise from 0");
  }
  runs(ranks_.front());
}

bool Sharding::holds(std::uint32_t rank) const { return std::ranges::binary_search(ranks_, rank); }

std::vector<std::vector<Sharding::Run>> Sharding::runs(std::uint32_t rank) const {
  std::vector<std::vector<Run>> all;
  all.reserve(shape_.size());
  for (const std::int64_t size : shape_) all.push_back({{0, size}});
  for (const AxisSplit& split : splits_) {
    const std::size_t part = part_of(split, rank);
    const std::int64_t period = split.bounds.back();
    std::vector<Run> kept;
    std::int64_t at = 0;
    for (const Run run : all[split.dim]) {
      for (std::int64_t base = at / period * period; base < at + run.count; base += period) {
        const std::int64_t first = std::max(at, base + split.bounds[part]);
        const std::int64_t end = std::min(at + run.count, base + split.bounds[part + 1]);
        if (first < end) kept.push_back({run.first + first - at, end - first});
      }
      at += run.count;
    }
    if (at % period != 0)
      throw Error(Code::invalid_argument, "bounds up to ", period, " do not divide ", at);
    all[split.dim] = std::move(kept);
  }
  return all;
}

Indices Sharding::local_shape(std::uint32_t rank) const {
  Indices shape;
  for (const auto& dimension : runs(rank)) {
    shape.push_back(0);
    for (const Run run : dimension) shape.back() += run.count;
  }
  return shape;
}

std::vector<Piece> Sharding::pieces(std::uint32_t rank) const {
  if (!holds(rank)) return {};
  std::vector<Piece> pieces(1);
  for (const auto& dimension : runs(rank)) {
    std::vector<Piece> longer;
    for (const Piece& piece : pieces) {
      std::int64_t local = 0;
      for (const Run run : dimension) {
        if (run.count == 0) continue;
        Piece& next = longer.emplace_back(piece);
        next.offset.push_back(run.first);
        next.size.push_back(run.count);
        next.local_offset.push_back(std::exchange(local, local + run.count));
      }
    }
    pieces = std::move(longer);
  }
  return pieces;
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
    if (sender == member || receiver == member)
      add_overlaps(from.pieces(sender), to.pieces(rank), {sender, receiver}, transfers);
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

}  // namespace monarch::rdma
