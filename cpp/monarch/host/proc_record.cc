#include "monarch/host/proc_record.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>

namespace monarch::host {
namespace {

using telemetry::Json;
constexpr std::size_t kEventBytes = sizeof(telemetry::Event);

struct Vitals {
  bool is_stopped = false;
  double cpu_seconds = 0;
  std::uint64_t memory_bytes = 0;
};

// The fields are those of proc_pid_stat(5), after the name, which may hold anything.
Vitals vitals_of(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(text("/proc/", pid, "/stat")), line, '\0');
  std::istringstream rest(line.substr(line.rfind(')') + 1));
  const std::vector<std::string> fields{std::istream_iterator<std::string>(rest), {}};
  const auto field = [&](std::size_t number) { return std::stoull(fields[number - 3]); };
  constexpr std::size_t kUserTime = 14;
  constexpr std::size_t kSystemTime = 15;
  constexpr std::size_t kResidentPages = 24;
  if (fields.size() < kResidentPages) return {};
  return {fields[0] == "T" || fields[0] == "t",
          static_cast<double>(field(kUserTime) + field(kSystemTime)) /
              static_cast<double>(sysconf(_SC_CLK_TCK)),
          field(kResidentPages) * getpagesize()};
}

std::size_t size_of(std::string_view piece) { return piece.size() + 64; }

}  // namespace

void ProcRecord::started(pid_t pid) {
  pid_ = pid;
  started_at_ = Clock::now();
}

void ProcRecord::reported_in(const io::Fd& history) { history_.emplace(history); }

void ProcRecord::wrote(bool is_error, std::string_view text) {
  if (text.empty()) return;
  output_.push_back({Clock::now(), is_error, std::string(text)});
  ++pieces_;
  for (output_bytes_ += size_of(text); output_bytes_ > kOutputBytesMax && output_.size() > 1;) {
    output_bytes_ -= size_of(output_.front().text);
    output_.pop_front();
  }
}

void ProcRecord::ended(const Failure& why) {
  if (history_) {
    const std::uint64_t count = history_->count();
    last_events_ += history_->read(count - std::min(count, kLastEventsMax), count);
    last_events_.erase(
        0, last_events_.size() - std::min(last_events_.size(), kLastEventsMax * kEventBytes));
    last_events_.shrink_to_fit();
    earlier_events_ += count;
  }
  history_.reset();
  if (!why.restarting) return void(end_ = Failure{.cause = why.cause, .summary = why.summary});
  pid_ = 0;
  ++restarts_;
}

bool ProcRecord::is_stopped() const { return vitals_of(pid_).is_stopped; }

void ProcRecord::describe(Json& out) const {
  out.set("pid", pid_).set("restarts", restarts_).set("age", Clock::now() - started_at_);
  if (end_) {
    out.set("state", end_->cause == Cause::stopped ? "stopped" : "dead").set("end", end_->summary);
    return;
  }
  const Vitals vitals = vitals_of(pid_);
  const char* running = is_running() ? "running" : "starting";
  out.set("state", vitals.is_stopped ? "suspended" : running)
      .set("cpu_seconds", vitals.cpu_seconds)
      .set("memory_bytes", vitals.memory_bytes);
}

std::uint64_t ProcRecord::advance(Cursors& cursors, std::uint64_t reader, std::uint64_t end) {
  if (reader == 0) return 0;
  if (cursors.size() >= kReadersMax && !cursors.contains(reader)) cursors.clear();
  return std::exchange(cursors[reader], end);
}

std::string ProcRecord::tell_events(const control::Inspect& request, Json& out) {
  const std::uint64_t end = earlier_events_ + (history_ ? history_->count() : 0);
  const std::uint64_t unread = std::min(advance(event_cursors_, request.reader, end), end);
  const std::uint64_t first = std::max(unread, end - std::min(end, request.count_max));
  const std::uint64_t old = earlier_events_ - std::min(earlier_events_, first);
  std::string bytes =
      last_events_.substr(last_events_.size() - std::min(last_events_.size(), old * kEventBytes));
  if (history_) bytes += history_->read(first + old - earlier_events_, end - earlier_events_);
  out.set("missed", end - unread - (bytes.size() / kEventBytes));
  return bytes;
}

void ProcRecord::tell_output(const control::Inspect& request, Json& out) {
  const std::uint64_t unread = pieces_ - advance(output_cursors_, request.reader, pieces_);
  const std::uint64_t count = std::min({unread, request.count_max, output_.size()});
  std::vector<Json> pieces;
  for (auto piece = output_.end() - static_cast<std::ptrdiff_t>(count); piece != output_.end();
       ++piece) {
    pieces.push_back(Json()
                         .set("at", piece->when.time_since_epoch())
                         .set("is_error", piece->is_error)
                         .set("text", piece->text));
  }
  out.set("output", pieces).set("missed", unread - count);
}

}  // namespace monarch::host
