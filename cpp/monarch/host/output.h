#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "monarch/host/line_formatting.h"
#include "monarch/io/connection.h"
#include "monarch/wire/control.h"

namespace monarch::host {

/// This reads the procs' stdout and stderr and sends them to the controller, on a socket of their
/// own. While the controller lags, the pipes are read in turn, so only a proc that fills its own
/// waits.
class Output {
 public:
  /// A line without an end is shown after this long, or at this size.
  static constexpr Duration kPartialLineDelay = std::chrono::milliseconds(200);
  static constexpr std::size_t kChunkBytes = 64U << 10U;

  using OnText = std::function<void(const ProcId& writer, bool is_error, std::string_view text)>;

  /// `on_flushed` is called when `flushed` may have become true, and `on_text` with all that is
  /// shown.
  Output(io::EventLoop& loop, std::function<void()> on_flushed, OnText on_text);

  void connect(io::Fd controller);
  /// From now on, output is only kept for files and reports.
  void disconnect();
  bool flushed() const { return !controller_ || controller_->flushed(); }

  /// Returns the ends that the proc writes to. Throws `Error`.
  std::pair<io::Fd, io::Fd> open(const ProcId& proc, const std::string& mesh_name,
                                 const control::OutputOptions& options);
  /// Passes on what is left, and returns its last lines.
  std::string close(const ProcId& proc);

  void flush(const control::FlushOutput& request);
  void merge(MeshId mesh, Duration window);
  /// Calls `then` when there is room for more.
  void forward(const control::Show& shown, std::function<void()> then);
  void warn(const std::string& line);

 private:
  using Key = std::pair<ProcId, bool>;  // true for stderr
  struct Stream {
    io::Watch pipe;
    std::string mark;
    std::size_t tail_lines = 0;
    io::Fd file;
    std::string partial_line;
    Instant partial_due = kNever;
    std::string tail;
  };
  struct Merger {
    Duration window{};
    Instant due = kNever;
    std::array<SimilarLines, 2> lines;
  };

  void on_readable(const Key& key);
  void resume();
  ssize_t read(const Key& key, Stream& stream);
  void read_all(const Key& key, Stream& stream);
  void show(const Key& key, Stream& stream, std::size_t bytes);
  void show_merged(Merger& merger);
  void send(const ProcId& writer, bool is_error, std::string_view mark, std::string_view text);
  void tick();

  io::EventLoop& loop_;
  std::function<void()> on_flushed_;
  OnText on_text_;
  io::Timer ticker_;
  std::unique_ptr<io::Connection> controller_;
  std::map<Key, Stream> streams_;
  std::deque<Key> turns_;
  std::vector<std::function<void()>> awaiting_room_;
  std::map<MeshId, Merger> mergers_;
  std::array<LinePrefixer, 2> prefixers_;
};

}  // namespace monarch::host
