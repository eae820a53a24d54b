#include "monarch/mesh/actor.h"

#include <unistd.h>

#include <future>
#include <list>

#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch {
namespace {

// Call it in a `catch`.
std::string describe_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

actor::Delivery next_mail(Runtime& runtime, InboxId inbox) {
  std::optional<actor::Delivery> next;
  runtime.wait(signal_of(inbox), {}, [&](supervision::Node& node) {
    return (next = node.inboxes.take(inbox)).has_value();
  });
  return std::move(next).value();
}

void answer(Actor& actor, Context& context, const actor::Delivery& request) {
  const Header& header = request.message.header;
  const auto route = decode<Route>(request.message.route);
  context.rank = Point(header.rank, route.view);
  const auto reply = [&](Status status, std::string_view bytes) {
    Buffer body = context.runtime->body_of(bytes);
    context.runtime->lock()->inboxes.handled(context.actor, request.handler_id,
                                             status != Status::value);
    context.runtime->lock()->outbox.reply(
        context.actor, {request.from, header.call, {}, header.rank}, status, std::move(body));
  };
  try {
    const std::string result = actor.handle(context, route.method, request.message.body.view());
    if (header.call != kNoCall) reply(Status::value, result);
  } catch (...) {
    if (header.call == kNoCall) throw;
    reply(Status::raised, describe_exception());
  }
}

void read_mail(Actor& actor, Context& context) {
  for (;;) {
    const actor::Delivery mail = next_mail(*context.runtime, context.actor);
    const Message& message = mail.message;
    if (message.header.kind == Kind::stop) return;
    if (message.header.kind == Kind::request) answer(actor, context, mail);
    if (message.header.kind == Kind::returned) {
      throw Error(Code::unreachable,
                  "undeliverable message: ", decode<Returned>(message.route).reason);
    }
    if (message.header.kind == Kind::failed) {
      const auto failure = decode<Failure>(message.route);
      if (!failure.restarting && !actor.supervise(context, failure))
        throw Error(Code::unreachable, failure.report);
    }
  }
}

void run_actor(const std::shared_ptr<Runtime>& runtime, const ActorTypes& types, Message spawn) {
  const auto spawn_info = decode<SpawnInfo>(spawn.route);
  const Point home(spawn.header.rank, spawn_info.view);
  Context context{runtime, spawn.header.inbox, home};
  std::unique_ptr<Actor> actor;
  try {
    const ActorFactory* factory = find(types, spawn_info.type);
    if (factory == nullptr) throw Error(Code::invalid_argument, "no actor type ", spawn_info.type);
    actor = (*factory)(context, std::exchange(spawn.body, {}).view());
    read_mail(*actor, context);
  } catch (...) {
    runtime->lock()->actors.fail(context.actor,
                                 {.cause = Cause::error,
                                  .report = text("actor ", spawn_info.name, home.to_string(),
                                                 " failed: ", describe_exception()),
                                  .summary = describe_exception(),
                                  .host = io::host_name(),
                                  .pid = getpid()});
  }
  const auto stopped = runtime->lock()->actors.stop_owned(context.actor);
  runtime->wait(signal_of(stopped->id), {}, [&](supervision::Node&) { return stopped->done; });
  runtime->lock()->actors.begin_cleanup(context.actor);
  actor.reset();
  runtime->lock()->finish_actor(context.actor);
}

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): it is the first and the last thing that the process does.
void serve_if_proc(const ActorTypes& types) {
  if (std::getenv(control::kDescriptorVariable) == nullptr) return;
  unsetenv(control::kDescriptorVariable);
  const auto runtime = Runtime::join(io::Fd(control::kDescriptor)).first;
  setvbuf(stdout, nullptr, _IOLBF, 0);
  std::list<std::future<void>> actors;
  for (;;) {
    Message mail = next_mail(*runtime, kRootInbox).message;
    if (mail.header.kind == Kind::stop) {
      runtime->close(decode<Failure>(mail.route).report);
      break;
    }
    if (mail.header.kind == Kind::preempted) runtime->ready_to_leave(false);
    if (mail.header.kind != Kind::spawn) continue;
    actors.remove_if(
        [](const auto& actor) { return actor.wait_for(Duration(0)) == std::future_status::ready; });
    actors.push_back(
        std::async(std::launch::async, run_actor, runtime, std::cref(types), std::move(mail)));
  }
  if (runtime->lock()->actors.any_abandoned()) {
    std::fflush(nullptr);
    _exit(0);
  }
  actors.clear();
  std::exit(0);
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace monarch
