#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "monarch/base/ids.h"

// These classes turn what many procs write into text for one stream.
namespace monarch::host {

/// A prefixer starts every line, and every redraw of one, with its writer's mark. No two writers
/// share a line.
class LinePrefixer {
 public:
  std::string draw(const ProcId& writer, std::string_view mark, std::string_view text);

 private:
  std::optional<ProcId> open_line_;  // whose line has not ended
  std::set<ProcId> interrupted_;
  bool marked_ = false;
  bool redrawing_ = false;
};

/// This counts lines that differ only in their digits.
class SimilarLines {
 public:
  /// With this many kinds of line, `take` them without waiting for the window to end.
  static constexpr std::size_t kKindsMax = 1024;

  void add(std::string_view mark, std::string_view text);
  bool full() const { return kinds_.size() >= kKindsMax; }
  /// The first line of each kind, marked, in the order of their arrival.
  std::string take();

 private:
  struct Kind {
    std::string mark;
    std::string sample;
    std::size_t count = 0;
  };

  std::vector<Kind> kinds_;
  std::map<std::string, std::size_t> positions_;
};

/// The last `count` lines that are not blank, each as it was last redrawn and cut to a sane length.
std::string last_lines(std::string_view text, std::size_t count);

}  // namespace monarch::host
