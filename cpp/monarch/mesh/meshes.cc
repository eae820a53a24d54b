#include "monarch/mesh/meshes.h"

#include <algorithm>
#include <filesystem>

#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch {
namespace {

Future stop_mesh(const Context& context, const Members& members) {
  const auto node = context.runtime->lock();
  return {context.runtime,
          node->owned.stop({supervision::owned_id(members)}, node->stop_request("by its owner"))};
}

void print_output(const std::shared_ptr<Runtime>& runtime) {
  while (const auto output = runtime->next_output()) {
    std::FILE* stream = output->is_error ? stderr : stdout;
    std::fwrite(output->text.data(), 1, output->text.size(), stream);
    std::fflush(stream);
  }
}

}  // namespace

std::vector<std::string> Future::get(Instant deadline) const {
  if (!ticket_.wait({deadline})) throw Error(Code::timeout, "the call has not ended yet");
  if (const Failure* why = ticket_.failure()) throw Error(Code::unreachable, why->report);
  std::vector<actor::Reply> replies = ticket_.replies();
  std::ranges::sort(replies, {}, &actor::Reply::rank);
  std::vector<std::string> results;
  for (const actor::Reply& reply : replies) {
    if (reply.status == Status::raised) {
      throw Error(Code::raised, "rank ", reply.rank, " threw: ", reply.body.view());
    }
    results.insert(results.end(), reply.count, std::string(reply.body.view()));
  }
  return results;
}

ActorMesh::ActorMesh(Context context, Members members)
    : context_(std::move(context)), members_(std::make_shared<Members>(std::move(members))) {}

ActorMesh ActorMesh::view(Shape shape) const {
  const Slice& own = members_->view.slice();
  const Slice& asked = shape.slice();
  if (asked.count() == 0 || !own.position(asked.offset()) ||
      !own.position(asked.get(asked.count() - 1))) {
    throw Error(Code::invalid_argument, shape.to_string(), " is empty or is not a view of ",
                members_->view.to_string());
  }
  return {context_, members_->with_view(std::move(shape))};
}

Message ActorMesh::request(const std::string& method, std::string_view argument) const {
  return {.header = {.flags = kReturnable, .sender = context_.actor},
          .route = encode(Route{method, shape().extent(), {}}),
          .body = context_.runtime->body_of(argument)};
}

Future ActorMesh::call(const std::string& method, std::string_view argument) const {
  const auto recipients = actor::Recipients::all(members_);
  const Message message = request(method, argument);
  const auto send = [&](supervision::Node& node) { return node.outbox.call(recipients, message); };
  return {context_.runtime, context_.runtime->when_room(recipients, message, nullptr, send)};
}

void ActorMesh::broadcast(const std::string& method, std::string_view argument) const {
  const auto recipients = actor::Recipients::all(members_);
  const Message message = request(method, argument);
  context_.runtime->when_room(recipients, message, nullptr, [&](supervision::Node& node) {
    node.outbox.post(recipients, message);
  });
}

Future ActorMesh::stop() const { return stop_mesh(context_, *members_); }

ProcMesh::ProcMesh(Context owner, const std::string& name, const Extent& extent,
                   const control::Restart& restart)
    : context_(std::move(owner)) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const control::Command command{.program = program,
                                 .arguments = {program},
                                 .environment = io::environment_variables(),
                                 .directory = std::filesystem::current_path()};
  members_ =
      context_.runtime->spawn_procs(context_.actor, context_.runtime->this_host(), extent,
                                    {.name = name, .commands = {command}, .restart = restart});
}

ActorMesh ProcMesh::spawn(const std::string& name, const std::string& type,
                          std::string_view argument) const {
  const Buffer body = context_.runtime->body_of(argument);
  Members actors = members_;
  actors.inbox =
      context_.runtime->lock()->owned.spawn_actors(context_.actor, name, type, members_, body);
  return {context_, std::move(actors)};
}

Future ProcMesh::stop() const { return stop_mesh(context_, members_); }

Controller::Controller(const std::string& agent_program, const Limits& limits)
    : context_{.runtime = Runtime::start(agent_program, limits)},
      printer_(print_output, context_.runtime) {}

Controller::~Controller() {
  const std::string reason = "the controller is exiting";
  context_.runtime->stop(reason);
  while (const auto failure = next_failure(kNever)) {
    std::fprintf(stderr, "monarch: unhandled failure: %s\n", failure->report.c_str());
  }
  context_.runtime->close(reason);
  printer_.join();
}

std::optional<Failure> Controller::next_failure(Instant deadline) {
  std::optional<Failure> failure;
  context_.runtime->wait(signal_of(kRootInbox), {deadline}, [&](supervision::Node& node) {
    while (const auto mail = node.inboxes.take(kRootInbox)) {
      const Message& message = mail->message;
      if (message.header.kind == Kind::failed) failure = decode<Failure>(message.route);
      if (message.header.kind == Kind::returned) {
        failure = {Cause::undeliverable,
                   "undeliverable message: " + decode<Returned>(message.route).reason};
      }
      if (failure && failure->restarting) failure.reset();
      if (failure || message.header.kind == Kind::stop) return true;
    }
    return false;
  });
  return failure;
}

}  // namespace monarch
