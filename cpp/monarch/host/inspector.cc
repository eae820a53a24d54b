#include "monarch/host/inspector.h"

#include <algorithm>

#include "monarch/base/recent.h"
#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch::host {

using telemetry::Json;

Inspector::Inspector(io::EventLoop& loop, HostId host, Ask ask, Peek peek)
    : host_(host), ask_(std::move(ask)), peek_(std::move(peek)), timer_(loop, [this] { tick(); }) {}

ProcRecord& Inspector::open(const ProcId& proc, const std::string& mesh_name,
                            const Extent& extent) {
  meshes_.try_emplace(proc.mesh, Mesh{mesh_name, extent});
  return procs_[proc];
}

void Inspector::ended(const ProcId& proc, const Failure& why) {
  constexpr std::size_t kReportBytesMax = 16U << 10U;
  procs_.at(proc).ended(why);
  if (why.cause != Cause::stopped) {
    if (failures_.size() == kFailuresMax) failures_.pop_front();
    failures_.push_back(
        Json()
            .set("at", Clock::now().time_since_epoch())
            .set("mesh", proc.mesh)
            .set("name", meshes_.at(proc.mesh).name)
            .set("rank", proc.rank)
            .set("summary", why.summary)
            .set("report", std::string_view(why.report).substr(0, kReportBytesMax)));
  }
  for (auto& [call, inquiry] : inquiries_) inquiry.awaited.erase(proc);
  if (!inquiries_.empty()) timer_.fire_by(Clock::now());
  if (why.restarting) return;
  ended_.push_back(proc);
  if (ended_.size() <= kEndedProcsMax) return;
  const MeshId mesh = ended_.front().mesh;
  procs_.erase(ended_.front());
  ended_.pop_front();
  const auto sibling = procs_.lower_bound({host_, mesh, 0});
  if (sibling == procs_.end() || sibling->first.mesh != mesh) meshes_.erase(mesh);
}

std::vector<ProcId> Inspector::subjects(const control::Inspect& request) const {
  std::vector<ProcId> found;
  for (const auto& [proc, record] : procs_) {
    if (request.mesh.value_or(proc.mesh) != proc.mesh || proc.mesh == kGatewayMesh) continue;
    if (request.ranks.empty() || request.ranks.contains(proc.rank)) found.push_back(proc);
  }
  return found;
}

void Inspector::inspect(control::Inspect request, Answer answer) {
  using control::Topic;
  const CallId asked = std::exchange(request.call, CallId{++last_call_});
  Inquiry& inquiry = inquiries_[request.call] = {
      asked, std::move(answer), Clock::now() + kAnswerTimeout, {describe_host()}};
  const std::vector<ProcId> procs = subjects(request);
  request.count_max = std::min(request.count_max, kItemsMax / (procs.size() + 1));
  for (const ProcId& proc : procs) {
    ProcRecord& record = procs_.at(proc);
    Json outside;
    std::string data;
    if (request.topic == Topic::events) {
      data = record.tell_events(request, outside);
    } else if (request.topic == Topic::output) {
      record.tell_output(request, outside);
    } else {
      record.describe(outside);
      outside.set("last_seen_running", peek_(proc));
    }
    if (request.topic == Topic::procs && record.is_running() && !record.is_stopped()) {
      inquiry.awaited[proc] = inquiry.results.size();
      ask_(proc, request);
    }
    inquiry.results.push_back({proc, outside.text(), {}, std::move(data)});
  }
  tick();
}

control::InspectionResult Inspector::describe_host() const {
  std::vector<Json> meshes;
  meshes.reserve(meshes_.size());
  for (const auto& [id, mesh] : meshes_) {
    meshes.push_back(Json()
                         .set("id", id)
                         .set("name", mesh.name)
                         .set("labels", mesh.extent.labels())
                         .set("sizes", mesh.extent.sizes())
                         .set("at", mesh.made.time_since_epoch()));
  }
  const ProcRecord* controller = find(procs_, {host_, kControllerMesh, 0});
  const Json host = Json()
                        .set("name", io::host_name())
                        .set("clock", Clock::now().time_since_epoch())
                        .set("time", Duration(std::chrono::system_clock::now().time_since_epoch()))
                        .set("is_job", controller != nullptr && controller->is_running())
                        .set("has_workers", meshes_.contains(kGatewayMesh))
                        .set("heap_bytes", io::heap_bytes())
                        .set("meshes", meshes)
                        .set("failures", std::vector(failures_.begin(), failures_.end()));
  return {gateway_of(host_), host.text()};
}

void Inspector::answered(const ProcId& proc, const control::Done& done) {
  Inquiry* inquiry = find(inquiries_, done.call);
  if (inquiry == nullptr || !inquiry->awaited.contains(proc)) return;
  auto own = decode<control::InspectionResult>(done.body);
  control::InspectionResult& result = inquiry->results[inquiry->awaited.extract(proc).mapped()];
  result.inside = std::move(own.inside);
  result.data = std::move(own.data);
  if (inquiry->awaited.empty()) tick();
}

void Inspector::tick() {
  const Instant now = Clock::now();
  std::erase_if(inquiries_, [&](const auto& entry) {
    const Inquiry& inquiry = entry.second;
    if (!inquiry.awaited.empty() && inquiry.deadline > now) {
      timer_.fire_by(inquiry.deadline);
      return false;
    }
    inquiry.answer({inquiry.call, encode(inquiry.results)});
    return true;
  });
}

}  // namespace monarch::host
