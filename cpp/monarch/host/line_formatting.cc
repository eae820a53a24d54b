#include "monarch/host/line_formatting.h"

#include <algorithm>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::host {

std::string LinePrefixer::draw(const ProcId& writer, std::string_view mark, std::string_view text) {
  std::string out;
  // Its line has been ended for it.
  if (interrupted_.erase(writer) != 0 && text.starts_with('\n')) text.remove_prefix(1);
  if (open_line_ && open_line_ != writer && !text.empty()) {
    interrupted_.insert(*open_line_);
    // Progress bars take turns on one line. Anything else keeps its own.
    if (!(redrawing_ && text.starts_with('\r'))) out += '\n';
    open_line_.reset();
    marked_ = redrawing_ = false;
  }
  while (!text.empty()) {
    const std::size_t length = std::min(text.find_first_of("\r\n"), text.size());
    const bool blank_line = !open_line_ && text.starts_with('\n');
    if ((length != 0 || blank_line) && !std::exchange(marked_, true)) out += mark;
    const std::string_view piece = text.substr(0, length + 1);
    out += piece;
    text.remove_prefix(piece.size());
    open_line_ = writer;
    if (piece.ends_with('\n')) open_line_.reset();
    if (piece.size() == length) break;
    marked_ = false;
    redrawing_ = piece.ends_with('\r');
  }
  return out;
}

void SimilarLines::add(std::string_view mark, std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    std::string key(line);
    std::erase_if(key, [](char c) { return c >= '0' && c <= '9'; });
    const auto [position, is_new] = positions_.try_emplace(std::move(key), kinds_.size());
    if (is_new) kinds_.push_back({std::string(mark), std::string(line)});
    ++kinds_[position->second].count;
  }
}

std::string SimilarLines::take() {
  std::string out;
  for (const Kind& kind : std::exchange(kinds_, {})) {
    if (kind.count > 1) out += text("[", kind.count, " similar log lines] ");
    out += kind.mark + kind.sample + '\n';
  }
  positions_.clear();
  return out;
}

std::string last_lines(std::string_view text, std::size_t count) {
  constexpr std::size_t kLineBytesMax = 300;
  std::string out;
  for (; count > 0; --count) {
    text = text.substr(0, text.find_last_not_of(" \r\n") + 1);
    if (text.empty()) break;
    const std::string_view line = text.substr(text.find_last_of("\r\n") + 1);
    out.insert(0, std::string(line.substr(0, kLineBytesMax)) + '\n');
    text = text.substr(0, text.rfind('\n') + 1);
  }
  return out;
}

}  // namespace monarch::host
