#include "monarch/host/output.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "monarch/base/recent.h"
#include "monarch/wire/codec.h"

namespace monarch::host {
namespace {

constexpr std::size_t kTailBytes = 16U << 10U;

// A restarted proc goes on in its predecessor's file.
io::Fd open_log(const std::string& directory, std::string mesh_name, const ProcId& proc,
                bool is_error) {
  constexpr std::size_t kNameBytesMax = 100;
  std::ranges::replace(mesh_name, '/', '_');
  const std::string folder = text(directory, "/", mesh_name.substr(0, kNameBytesMax), "-", std::hex,
                                  static_cast<std::uint32_t>(proc.mesh));
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string path = text(folder, "/", proc.rank, is_error ? ".stderr" : ".stdout");
  return io::Fd(or_throw(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600),
                         "open the log file ", path));
}

}  // namespace

Output::Output(io::EventLoop& loop, std::function<void()> on_flushed, OnText on_text)
    : loop_(loop),
      on_flushed_(std::move(on_flushed)),
      on_text_(std::move(on_text)),
      ticker_(loop, [this] { tick(); }) {}

void Output::connect(io::Fd controller) {
  controller_ = std::make_unique<io::Connection>(loop_, std::move(controller), [this] {
    controller_->receive();
    if (controller_->closed()) disconnect();
  });
  controller_->on_flushed([this] { resume(); });
}

void Output::disconnect() {
  controller_.reset();
  resume();
}

std::pair<io::Fd, io::Fd> Output::open(const ProcId& proc, const std::string& mesh_name,
                                       const control::OutputOptions& options) {
  const auto open_one = [&](bool is_error) {
    auto [ours, theirs] = io::make_pipe();
    const Key key{proc, is_error};
    Stream stream{.pipe = io::Watch(loop_, std::move(ours)),
                  .mark = options.mark_lines ? text("[", mesh_name, " ", proc.rank, "] ") : "",
                  .tail_lines = options.tail_lines};
    if (!options.directory.empty()) {
      stream.file = open_log(options.directory, mesh_name, proc, is_error);
    }
    stream.pipe.when_readable([this, key] { on_readable(key); });
    streams_.emplace(key, std::move(stream));
    return std::move(theirs);
  };
  return {open_one(false), open_one(true)};
}

std::string Output::close(const ProcId& proc) {
  std::string last;
  for (const bool is_error : {false, true}) {
    const auto entry = streams_.extract({proc, is_error});
    if (!entry) continue;
    Stream& stream = entry.mapped();
    read_all(entry.key(), stream);
    if (!stream.tail.empty() && !stream.tail.ends_with('\n')) stream.partial_line += '\n';
    show(entry.key(), stream, stream.partial_line.size());
    last += last_lines(stream.tail, stream.tail_lines);
    std::erase(turns_, entry.key());
  }
  return last;
}

void Output::on_readable(const Key& key) {
  Stream& stream = streams_.at(key);
  if (!flushed()) {
    turns_.push_back(key);
  } else if (read(key, stream) != 0) {
    stream.pipe.when_readable([this, key] { on_readable(key); });
  }
}

void Output::resume() {
  for (const auto& then : std::exchange(awaiting_room_, {})) then();
  while (!turns_.empty() && flushed()) {
    const Key key = turns_.front();
    turns_.pop_front();
    on_readable(key);
  }
  on_flushed_();
}

// Returns what the system call did: 0 at the end, and -1 if there is nothing now.
ssize_t Output::read(const Key& key, Stream& stream) {
  std::array<char, kChunkBytes> chunk;  // NOLINT(*-member-init): filled by the read
  const ssize_t size = ::read(stream.pipe.fd(), chunk.data(), chunk.size());
  if (size <= 0) return size;
  const std::string_view bytes(chunk.data(), size);
  if (stream.file && write(stream.file.get(), bytes.data(), bytes.size()) != size) {
    stream.file = {};
    warn(text("a log file of ", stream.mark, "could not be written, and ends here"));
  }
  stream.tail += bytes;
  if (stream.tail.size() > 2 * kTailBytes) stream.tail.erase(0, stream.tail.size() - kTailBytes);
  std::string& pending = stream.partial_line;
  pending += bytes;
  const std::size_t whole_lines = pending.rfind('\n') + 1;
  show(key, stream, pending.size() - whole_lines >= kChunkBytes ? pending.size() : whole_lines);
  return size;
}

// What is in the pipe now, and no more, however fast the proc writes.
void Output::read_all(const Key& key, Stream& stream) {
  int waiting = 0;
  ioctl(stream.pipe.fd(), FIONREAD, &waiting);
  for (ssize_t size = 1; waiting > 0 && size > 0; waiting -= static_cast<int>(size)) {
    size = read(key, stream);
  }
}

void Output::show(const Key& key, Stream& stream, std::size_t bytes) {
  const std::string_view text = std::string_view(stream.partial_line).substr(0, bytes);
  on_text_(key.first, key.second, text);
  if (Merger* merger = find(mergers_, key.first.mesh)) {
    merger->lines.at(key.second ? 1 : 0).add(stream.mark, text);
    merger->due = std::min(merger->due, Clock::now() + merger->window);
    ticker_.fire_by(merger->due);
    if (std::ranges::any_of(merger->lines, &SimilarLines::full)) show_merged(*merger);
  } else {
    send(key.first, key.second, stream.mark, text);
  }
  stream.partial_line.erase(0, bytes);
  if (bytes != 0) stream.partial_due = kNever;
  if (stream.partial_line.empty()) return;
  stream.partial_due = std::min(stream.partial_due, Clock::now() + kPartialLineDelay);
  ticker_.fire_by(stream.partial_due);
}

void Output::show_merged(Merger& merger) {
  merger.due = kNever;
  send({}, false, "", merger.lines[0].take());
  send({}, true, "", merger.lines[1].take());
}

void Output::send(const ProcId& writer, bool is_error, std::string_view mark,
                  std::string_view text) {
  if (text.empty() || !controller_) return;
  std::string drawn = prefixers_.at(is_error ? 1 : 0).draw(writer, mark, text);
  controller_->send({encode(control::Output{is_error, std::move(drawn)}), {}});
}

void Output::flush(const control::FlushOutput& request) {
  for (auto& [key, stream] : streams_) read_all(key, stream);
  for (auto& [mesh, merger] : mergers_) {
    if (request.ends_merging_windows) show_merged(merger);
  }
  if (controller_) controller_->send({encode(control::Output{.flushed = request.call}), {}});
}

void Output::merge(MeshId mesh, Duration window) {
  for (auto& [key, stream] : streams_) {
    if (key.first.mesh == mesh) read_all(key, stream);
  }
  if (auto old = mergers_.extract(mesh)) show_merged(old.mapped());
  if (window > Duration(0)) mergers_[mesh].window = window;
}

void Output::forward(const control::Show& shown, std::function<void()> then) {
  send(gateway_of(shown.host), shown.is_error, "", shown.text);
  if (flushed() && awaiting_room_.empty()) {
    then();
  } else {
    awaiting_room_.push_back(std::move(then));
  }
}

void Output::warn(const std::string& line) { send({}, true, "", text("monarch: ", line, "\n")); }

void Output::tick() {
  const Instant now = Clock::now();
  for (auto& [key, stream] : streams_) {
    // The end of the line may be in the pipe, or waiting for the controller to catch up.
    if (stream.partial_due <= now && flushed()) read_all(key, stream);
    if (stream.partial_due <= now) {
      stream.partial_due = kNever;
      show(key, stream, flushed() ? stream.partial_line.size() : 0);
    }
    ticker_.fire_by(stream.partial_due);
  }
  for (auto& [mesh, merger] : mergers_) {
    if (merger.due <= now) show_merged(merger);
    ticker_.fire_by(merger.due);
  }
}

}  // namespace monarch::host
