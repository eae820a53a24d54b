#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "monarch/mesh/runtime.h"

namespace monarch {

/// A context names the actor that the calling code belongs to. It sends the messages and owns the
/// meshes.
struct Context {
  std::shared_ptr<Runtime> runtime;
  InboxId actor = kRootInbox;
  Point rank;  // in the view that the current message was sent to
};

/// This is the base class of actors written in C++. Each has a thread of its own and handles one
/// message at a time. Arguments and results are bytes; `encode` and `decode` in `wire/codec.h` make
/// them from values.
class Actor {
 public:
  virtual ~Actor() = default;

  /// What it throws goes to the caller. If nobody waits for a reply, the actor fails instead.
  virtual std::string handle(const Context& context, const std::string& method,
                             std::string_view argument) = 0;
  /// Hears that a member of a mesh that it owns has failed. Unless it returns true, it fails too.
  virtual bool supervise(const Context& /*context*/, const Failure& /*failure*/) { return false; }
};

using ActorFactory = std::function<std::unique_ptr<Actor>(const Context&, std::string_view)>;
using ActorTypes = std::map<std::string, ActorFactory>;

/// Call it first thing in `main`. In a process that was started as a proc, it runs actors of these
/// types until the proc is stopped, and then exits. In any other it returns at once.
void serve_if_proc(const ActorTypes& types);

}  // namespace monarch
