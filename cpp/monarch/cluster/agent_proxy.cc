#include "monarch/cluster/agent_proxy.h"

#include "monarch/base/overloaded.h"
#include "monarch/base/recent.h"
#include "monarch/telemetry/json.h"
#include "monarch/wire/codec.h"

namespace monarch::cluster {
namespace {

// What a piece of output takes beyond its bytes, so that short lines are bounded too.
constexpr std::size_t kOverheadBytes = 256;

}  // namespace

void AgentProxy::serve(const ProcId& from, const Message& message) {
  const Asked asked{from, message.header};
  if (message.header.kind == Kind::probe) return reply(asked);
  if (message.header.kind == Kind::reply && !showing_.empty()) {
    output_bytes_ -= showing_.front().bytes;
    showing_.pop_front();
    return answer_flushes();
  }
  if (message.header.kind != Kind::control) return;
  auto request = decode<control::ToGateway>(message.body.view());
  if (auto* for_agent = std::get_if<control::ToAgent>(&request)) {
    return pass_to_agent(asked, std::move(*for_agent));
  }
  if (std::holds_alternative<control::ListWorkers>(request)) return reply(asked, list_workers());
  if (std::holds_alternative<control::Retire>(request)) {
    environment_.retire();
  } else if (const auto* keep = std::get_if<control::Keep>(&request)) {
    kept_.add(keep->hosts);
  } else if (index_of(host_) != 0 || from.mesh != kControllerMesh) {
    throw Error(Code::protocol, "only the controller attaches and releases hosts");
  } else if (auto* attach = std::get_if<control::Attach>(&request)) {
    environment_.use_key(attach->group.first, attach->key);
    neighbours_.record(std::move(attach->group));
  } else if (auto* refill = std::get_if<control::Refill>(&request)) {
    neighbours_.record(std::move(*refill));
  } else {
    auto& release = std::get<control::Release>(request);
    neighbours_.record(HostsDead{std::move(release.hosts), std::move(release.failure)});
  }
  reply(asked);
}

void AgentProxy::pass_to_agent(const Asked& asked, control::ToAgent request) {
  const CallId call{++last_call_};
  const auto later = [&](auto& question) {
    question.call = call;
    asked_[call] = asked;
  };
  std::visit(Overloaded{[&](control::SpawnProcs& spawn) {
                          const Ranges here = spawn.procs.on(Ranges::only(index_of(host_)));
                          if (Ranges ranks = here.without(spawn.ended); !ranks.empty()) {
                            meshes_[spawn.procs.mesh] = {spawn.owner, std::move(ranks)};
                          }
                        },
                        [&](control::SignalProcs& question) { later(question); },
                        [&](control::FlushOutput& question) { later(question); },
                        [&](control::Preempt& question) { later(question); },
                        [&](control::Inspect& question) { later(question); },
                        [&](control::Show& question) { later(question); }, [](auto&) {}},
             request);
  environment_.tell_agent(std::move(request));
  if (!asked_.contains(call)) reply(asked);
}

void AgentProxy::agent_done(CallId call, std::string_view body) {
  if (const auto entry = asked_.extract(call)) reply(entry.mapped(), body);
}

void AgentProxy::reply(const Asked& asked, std::string_view body) {
  if (asked.header.call == kNoCall) return;
  send_(asked.from,
        {.header = {.kind = Kind::reply, .rank = asked.header.rank, .call = asked.header.call},
         .body = Buffer::copy_of(body)});
}

std::string AgentProxy::list_workers() const {
  using telemetry::Json;
  const MembershipLog& membership = neighbours_.membership();
  std::vector<Json> groups;
  std::vector<Json> losses;
  Ranges vacant;
  for (const Entry& entry : membership.log()) {
    if (const auto* group = std::get_if<control::Group>(&entry)) {
      groups.push_back(Json()
                           .set("first", group->first)
                           .set("count", group->count - group->spares)
                           .set("addresses", group->addresses));
    }
    const auto* death = std::get_if<HostsDead>(&entry);
    if (death == nullptr || death->failure.cause == Cause::stopped) continue;
    losses.push_back(Json().set("hosts", death->hosts).set("report", death->failure.report));
    if (membership.is_vacant(death->hosts.first())) vacant.add(death->hosts);
  }
  const Json all = Json()
                       .set("groups", groups)
                       .set("gone", membership.dead())
                       .set("vacant", vacant)
                       .set("losses", losses);
  return encode(std::vector{control::InspectionResult{gateway_of(host_), all.text()}});
}

void AgentProxy::take_output(control::Output output) {
  if (output.flushed != kNoCall) {
    showing_.push_back({.flush = output.flushed});
    return answer_flushes();
  }
  showing_.push_back({kOverheadBytes + output.text.size()});
  output_bytes_ += showing_.back().bytes;
  const control::ToGateway show = control::Show{{}, host_, output.is_error, std::move(output.text)};
  send_(gateway_of(host_at(host_, 0)),
        {.header = {.kind = Kind::control, .call = CallId{++last_call_}},
         .body = Buffer::copy_of(encode(show))});
}

void AgentProxy::answer_flushes() {
  for (; !showing_.empty() && showing_.front().flush != kNoCall; showing_.pop_front()) {
    agent_done(showing_.front().flush);
  }
}

std::optional<ProcId> AgentProxy::owner_of(MeshId mesh) const {
  const Mesh* found = find(meshes_, mesh);
  return found != nullptr ? std::optional(found->owner) : std::nullopt;
}

void AgentProxy::member_ended(const ProcId& member) {
  Mesh* mesh = find(meshes_, member.mesh);
  if (mesh == nullptr) return;
  mesh->remaining = mesh->remaining.without(Ranges::only(member.rank));
  if (mesh->remaining.empty()) meshes_.erase(member.mesh);
}

void AgentProxy::owners_ended(const std::function<bool(const ProcId&)>& has_ended) {
  std::erase_if(meshes_, [&](const auto& entry) {
    if (!has_ended(entry.second.owner)) return false;
    environment_.tell_agent(control::Orphan{entry.first});
    return true;
  });
}

}  // namespace monarch::cluster
