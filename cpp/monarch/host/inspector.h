#pragma once

#include <functional>

#include "monarch/host/proc_record.h"
#include "monarch/io/event_loop.h"

namespace monarch::host {

/// The inspector answers questions about the processes of one host, from its records and by asking
/// them.
class Inspector {
 public:
  /// A process that has not answered by then is reported without its answer.
  static constexpr Duration kAnswerTimeout = std::chrono::seconds(1);
  /// Past these, the oldest are forgotten.
  static constexpr std::size_t kEndedProcsMax = 256;
  static constexpr std::size_t kFailuresMax = 64;
  /// The events or pieces of output in one answer, of which each process gets an equal share.
  static constexpr std::uint64_t kItemsMax = 1U << 20U;

  using Ask = std::function<void(const ProcId& proc, const control::Inspect& request)>;
  /// What a proc's black box says that it is running.
  using Peek = std::function<std::vector<std::string>(const ProcId& proc)>;
  using Answer = std::function<void(control::Done)>;

  Inspector(io::EventLoop& loop, HostId host, Ask ask, Peek peek);

  /// Call it at the start of each incarnation.
  ProcRecord& open(const ProcId& proc, const std::string& mesh_name, const Extent& extent);
  ProcRecord& operator[](const ProcId& proc) { return procs_.at(proc); }
  void ended(const ProcId& proc, const Failure& why);

  void inspect(control::Inspect request, Answer answer);
  /// Throws `Error` if it is malformed.
  void answered(const ProcId& proc, const control::Done& done);

 private:
  struct Mesh {
    std::string name;
    Extent extent;
    Instant made = Clock::now();
  };
  struct Inquiry {
    CallId call{};  // the asker's
    Answer answer;
    Instant deadline;
    std::vector<control::InspectionResult> results;
    std::map<ProcId, std::size_t> awaited;  // with the positions of their findings
  };

  std::vector<ProcId> subjects(const control::Inspect& request) const;
  control::InspectionResult describe_host() const;
  void tick();

  HostId host_;
  Ask ask_;
  Peek peek_;
  io::Timer timer_;
  std::map<MeshId, Mesh> meshes_;
  std::map<ProcId, ProcRecord> procs_;
  std::deque<ProcId> ended_;
  std::deque<telemetry::Json> failures_;
  std::uint64_t last_call_ = 0;
  std::map<CallId, Inquiry> inquiries_;
};

}  // namespace monarch::host
