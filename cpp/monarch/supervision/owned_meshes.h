#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "monarch/actor/inboxes.h"
#include "monarch/actor/outbox.h"

namespace monarch::supervision {

/// This is a proc mesh's `MeshId` or an actor mesh's `InboxId`. Later meshes have larger ones.
enum class OwnedId : std::uint64_t {};
OwnedId owned_id(const Members& members);

/// This is the owner's side of supervision: it tracks the meshes that this proc's actors have
/// created.
///
/// An owner gets one `failed` notice for each member that fails. Its `inbox` is the `OwnedId`, its
/// `rank` the member's, its route the `Failure` and its body the mesh's `SpawnInfo`. The owner of
/// procs also gets one, marked `restarting`, for each dead proc that is replaced.
class OwnedMeshes {
 public:
  OwnedMeshes(actor::NodeContext& context, actor::Inboxes& inboxes, actor::Outbox& outbox)
      : context_(context), inboxes_(inboxes), outbox_(outbox) {}

  /// Takes charge of procs that host agents have been asked to start.
  void adopt_procs(InboxId owner, std::string name, const Members& procs);
  /// Creates an actor on each of `procs` from `constructor`, and returns their inbox.
  InboxId spawn_actors(InboxId owner, std::string name, std::string type, Members procs,
                       const Buffer& constructor);

  /// These always complete. Where several meshes are involved they stop newest first, one after
  /// the other, so that a cleanup can still use the meshes that its actor was given; once the
  /// time-out has passed, the rest stop together. Stopping procs stops the actors on them.
  /// Asking again can shorten the time-out.
  std::shared_ptr<actor::Call> stop(const std::vector<OwnedId>& targets, const StopRequest& request,
                                    std::function<void()> then = {});
  std::shared_ptr<actor::Call> stop_all(InboxId owner, const StopRequest& request);
  /// For an owner that has ended: nothing waits its turn.
  void abandon(InboxId owner, const StopRequest& request);
  bool owns(MeshId procs) const {
    return meshes_.contains(OwnedId{static_cast<std::uint64_t>(procs)});
  }
  std::vector<OwnedId> procs_on(const Members& hosts) const;
  bool empty() const { return meshes_.empty(); }

  /// For a `failed` or `finished`.
  void receive(const ProcId& from, const Message& message);
  void proc_lost(const ProcId& proc, const Failure& why);
  /// `for_good` gets those that a spare would not bring back.
  void list_peers(const HostLoss& loss, std::set<ProcId>& found, std::set<ProcId>& for_good) const;
  void tick(Instant now);

 private:
  enum class Phase : std::uint8_t { running, waiting_its_turn, stopping };
  enum class Health : std::uint8_t { alive, failed, gone };
  struct Mesh {
    InboxId owner{};
    SpawnInfo spawn_info;
    Members members;
    std::vector<Health> health;
    Index remaining = 0;
    Phase phase = Phase::running;
    StopRequest stop;
    Buffer constructor;  // kept only if the procs can restart
    OwnedId after{};
    Instant deadline = kNever;

    bool is_procs() const { return members.inbox == kRootInbox; }
  };
  struct Stop {
    std::shared_ptr<actor::Call> call;
    std::vector<OwnedId> meshes;
    std::function<void()> then;
  };

  Mesh& add(InboxId owner, SpawnInfo spawn_info, const Members& members);
  std::shared_ptr<actor::Call> stop_in_turn(std::vector<OwnedId> ids, const StopRequest& request,
                                            std::function<void()> then = {});
  void watch(const Members& procs);
  void count_out_the_lost(Mesh& mesh);
  void decide_to_stop(Mesh& mesh, const StopRequest& request);
  void hasten(Mesh& mesh, const StopRequest& request);
  void begin_stop(Mesh& mesh);
  static Message spawn_message(const Mesh& mesh, const Buffer& constructor);
  static Message stop_message(const Mesh& mesh, const StopRequest& request);
  void send(const Mesh& mesh, Index position, Message message);
  void send_to_the_rest(const Mesh& mesh, const Message& message);
  void restore(Mesh& mesh, Index position, const Failure& why);
  void notify_owner(const Mesh& mesh, Index position, const Failure& why);
  bool report(Mesh& mesh, Index position, const Failure& why);
  static void mark_gone(Mesh& mesh, Index position);
  void advance();

  actor::NodeContext& context_;
  actor::Inboxes& inboxes_;
  actor::Outbox& outbox_;
  std::map<OwnedId, Mesh> meshes_;
  std::vector<Stop> stops_;
};

}  // namespace monarch::supervision
