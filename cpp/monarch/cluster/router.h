#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "monarch/cluster/neighbours.h"

namespace monarch::cluster {

/// Gets content to any set of hosts, at least once and in any order, for as long as they live.
///
/// Each host on the way splits the set among its neighbours, and keeps each part until that
/// neighbour reports it done. If the neighbour dies or is suspect, the part takes another way.
class Router final : private Neighbours::Listener {
 public:
  struct Parcel {
    std::shared_ptr<const Content> content;
    Buffer body;
    Receipt receipt;
  };
  class Listener {
   public:
    virtual ~Listener() = default;
    /// Must pass it on to the rest of its scope. May throw `Error` if it makes no sense.
    virtual void arrived(const LinkId& from, const Errand& errand, Parcel parcel) = 0;
    virtual void accuse(Accusation accusation) = 0;
    virtual void ruled(const Verdict& verdict, std::uint32_t epoch) = 0;
  };

  Router(World& world, Listener& listener, HostId job, Seat self, Duration liveness_timeout)
      : listener_(listener), neighbours_(world, *this, job, self, liveness_timeout) {}

  /// `action` runs in the first `settle` after the receipt has been dropped.
  Receipt receipt(std::function<void()> action);
  /// By the tree. This host is left out.
  void send(const Ranges& hosts, const Parcel& parcel);
  /// The same from one worker to others, whose traffic should not pass the controller: straight to
  /// a single host, and else to the tops of their trees.
  void send_across(const Ranges& hosts, const Parcel& parcel);
  /// To `host`, starting on the link by which its cast came.
  void send_back(const LinkId& link, HostIndex host, const Parcel& parcel);
  /// Call after each event.
  void settle();

  Neighbours& neighbours() { return neighbours_; }
  const Neighbours& neighbours() const { return neighbours_; }
  std::size_t unfinished() const { return parts_.size(); }

 private:
  struct Part {
    Ranges hosts;
    Parcel parcel;
    std::optional<LinkId> link;  // none while there is no way
  };

  void errand(const LinkId& from, Errand errand, Content content, Buffer body) override;
  void done(std::uint64_t ticket) override { parts_.erase(ticket); }
  void accuse(Accusation accusation) override { listener_.accuse(std::move(accusation)); }
  void ruled(const Verdict& verdict, std::uint32_t epoch) override {
    listener_.ruled(verdict, epoch);
  }
  void routes_changed() override;

  Ranges others(const Ranges& hosts) const;
  std::vector<Part> split(const Ranges& hosts, const Parcel& parcel) const;
  void hand_on(Part part, bool retraces = false);

  Listener& listener_;
  std::shared_ptr<std::vector<std::function<void()>>> due_ =
      std::make_shared<std::vector<std::function<void()>>>();
  Neighbours neighbours_;
  std::map<std::uint64_t, Part> parts_;  // by ticket
  std::uint64_t last_ticket_ = 0;
};

}  // namespace monarch::cluster
