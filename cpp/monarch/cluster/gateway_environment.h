#pragma once

#include <memory>

#include "monarch/wire/cluster.h"

namespace monarch::cluster {

/// A link id names a link to another host. Two hosts have a link for each of them that has dialled
/// the other.
struct LinkId {
  HostIncarnation peer;
  bool outgoing = false;

  auto operator<=>(const LinkId&) const = default;
};

/// A dial error says why a host could not be connected.
enum class DialError : std::uint8_t {
  unreachable,   // also if the connection was refused, which a tunnel or a firewall can do
  gone,          // the worker says that it is not that host
  incompatible,  // another key or version, which trying again will not mend
};

/// A receipt stands for work that somebody waits to hear the end of. They hear when the last copy
/// is dropped.
using Receipt = std::shared_ptr<void>;

/// This gives a gateway's protocol code its clock and I/O. The real gateway provides one, and so
/// does the simulator. No method blocks or calls back in.
class GatewayEnvironment {
 public:
  virtual ~GatewayEnvironment() = default;

  virtual Instant now() = 0;
  /// Asks for a `tick` no later than `when`.
  virtual void tick_by(Instant when) = 0;
  virtual Buffer allocate(std::size_t size) = 0;

  /// Ends in `Neighbours::answered` or `dial_failed`, unless it is hung up first.
  virtual void dial(const LinkId& link, const std::string& address, const Greeting& greeting,
                    Duration timeout) = 0;
  /// Nothing more is heard of the link's present connection or dial, if it has one.
  virtual void hang_up(const LinkId& link) = 0;
  /// If not, `Neighbours::has_room` is called when there is.
  virtual bool has_room(const LinkId& link) = 0;
  virtual void write(const LinkId& link, std::string_view bytes) = 0;
  virtual void flush(const LinkId& link) = 0;

  /// As `Environment::transmit`, for a proc of this host.
  virtual void hand_over(const ProcId& to, Message message) = 0;
  virtual void tell_agent(control::ToAgent request) = 0;
  /// For dials to the hosts from `first` on.
  virtual void use_key(HostIndex first, const Key& key) = 0;
  /// This host is no longer part of the job. Unless it was `stopped`, its procs must end at once.
  virtual void leave(const Failure& why) = 0;
  /// The worker is to exit after that.
  virtual void retire() = 0;
};

}  // namespace monarch::cluster
