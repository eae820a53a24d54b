#pragma once

#include <map>
#include <string>
#include <vector>

namespace monarch::collective {

/// The topology says which ranks share a host. Hosts are numbered in the order of their first
/// ranks.
class Topology {
 public:
  Topology() = default;
  explicit Topology(const std::vector<std::string>& host_of_rank) {
    std::map<std::string, int> numbers;
    for (const std::string& name : host_of_rank) {
      const int host = numbers.try_emplace(name, hosts()).first->second;
      if (host == hosts()) members_.emplace_back();
      places_.push_back({host, members_[host].size()});
      members_[host].push_back(ranks() - 1);
    }
  }

  int ranks() const { return static_cast<int>(places_.size()); }
  int hosts() const { return static_cast<int>(members_.size()); }
  int host_of(int rank) const { return places_[rank].host; }
  const std::vector<int>& members(int host) const { return members_[host]; }
  /// Returns the rank of `host` that sends and receives for that whole host in its dealings with
  /// `rank`. On its own host, that is `rank` itself.
  int local_leader(int rank, int host) const {
    return members_[host][places_[rank].position % members_[host].size()];
  }

 private:
  struct Place {
    int host;
    std::size_t position;
  };

  std::vector<Place> places_;
  std::vector<std::vector<int>> members_;
};

}  // namespace monarch::collective
