#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "monarch/mesh/actor.h"
#include "monarch/mesh/ticket.h"

// These are the handles for C++ programs. They are values: any thread may use or copy them, and
// dropping one stops nothing. Everything starts at once, and only `Future::get` and a full send
// queue block.
namespace monarch {

/// A future stands for the results of a call or a stop.
class Future {
 public:
  Future(std::shared_ptr<Runtime> runtime, std::shared_ptr<actor::Call> call)
      : ticket_(std::move(runtime), std::move(call)) {}

  /// The results, by rank. Throws `Error`: `raised` with the lowest rank's exception, `unreachable`
  /// if a callee has ended, or `timeout`, after which it can be called again.
  std::vector<std::string> get(Instant deadline = kNever) const;

 private:
  Ticket ticket_;
};

/// An actor mesh is a handle for a view of actors of one type, one on each proc.
class ActorMesh {
 public:
  ActorMesh(Context context, Members members);

  const Shape& shape() const { return members_->view; }
  /// The same actors through another view, such as `shape().at("gpus", 0)`.
  ActorMesh view(Shape shape) const;

  Future call(const std::string& method, std::string_view argument = {}) const;
  void broadcast(const std::string& method, std::string_view argument = {}) const;
  /// Stops the whole mesh, whatever the view.
  Future stop() const;

 private:
  Message request(const std::string& method, std::string_view argument) const;

  Context context_;
  std::shared_ptr<const Members> members_;
};

/// A proc mesh is a handle for the processes on which actors are spawned.
class ProcMesh {
 public:
  /// Starts procs on this host that run this same executable, which must call `serve_if_proc`.
  ProcMesh(Context owner, const std::string& name, const Extent& extent,
           const control::Restart& restart = {});

  ActorMesh spawn(const std::string& name, const std::string& type,
                  std::string_view argument = {}) const;
  Future stop() const;

 private:
  Context context_;
  Members members_;
};

/// This makes the process a controller. Its destructor stops everything that it owns.
class Controller {
 public:
  /// `agent_program` is the path of `monarch-host`, CMake's target `monarch::host`.
  explicit Controller(const std::string& agent_program, const Limits& limits = {});
  Controller(const Controller&) = delete;
  Controller& operator=(const Controller&) = delete;
  ~Controller();

  const Context& context() const { return context_; }
  /// The next failure of a mesh that the controller owns, if one comes by `deadline`. Those that
  /// are never taken are printed at the end.
  std::optional<Failure> next_failure(Instant deadline);

 private:
  Context context_;
  std::thread printer_;
};

}  // namespace monarch
