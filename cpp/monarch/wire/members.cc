#include "monarch/wire/members.h"

#include <algorithm>

namespace monarch {
namespace {

// The longest step from one member to the next.
Index longest_step(const Slice& slice) {
  Index longest = 0;
  Index inner_span = 0;
  for (std::size_t i = slice.sizes().size(); i-- > 0;) {
    if (slice.sizes()[i] > 1) longest = std::max(longest, slice.strides()[i] - inner_span);
    inner_span += (slice.sizes()[i] - 1) * slice.strides()[i];
  }
  return longest;
}

}  // namespace

Members Members::gateways(HostId job, Shape hosts) {
  return {.host = host_at(job, 0),
          .mesh = kGatewayMesh,
          .view = std::move(hosts),
          .per_host = 1,
          .hosts = Slice::row_major({kHostsMax})};
}

Members Members::gateways() const {
  const Slice all = per_host == 0 ? Slice(index_of(host), {}, {}) : hosts;
  Labels labels;
  while (labels.size() < all.sizes().size()) labels.push_back(std::to_string(labels.size()));
  return gateways(host, {std::move(labels), all});
}

std::optional<Index> Members::position(const ProcId& member) const {
  if (member.mesh != mesh) return {};
  const auto found = view.slice().position(member.rank);
  return found && proc(member.rank) == member ? found : std::nullopt;
}

// The first position on that host or a later one.
Index Members::first_from(HostIndex index) const {
  Index low = 0;
  for (Index high = count(); low < high;) {
    const Index middle = low + ((high - low) / 2);
    if (index_of(at(middle).proc.host) < index) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

Ranges Members::on(const Ranges& some_hosts) const {
  Ranges positions;
  for (const auto [begin, end] : some_hosts.spans()) {
    positions.add(first_from(begin), first_from(end));
  }
  return positions;
}

Ranges Members::host_indices() const {
  const auto index_at = [&](Index position) { return index_of(at(position).proc.host); };
  if (per_host == 0 || (longest_step(view.slice()) <= per_host && longest_step(hosts) <= 1)) {
    return {index_at(0), index_at(count() - 1) + 1};
  }
  Ranges found;
  for (Index position = 0; position < count();) {
    const HostIndex index = index_at(position);
    found.add(index, index + 1);
    position = std::max(position + 1, first_from(index + 1));
  }
  return found;
}

}  // namespace monarch
