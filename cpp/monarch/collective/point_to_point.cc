#include "monarch/collective/point_to_point.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::collective {
namespace {

using namespace std::chrono_literals;

// Past it, a peer that does not read learns of this rank's end without the reason.
constexpr Duration kLastWordsTimeout = 1s;
constexpr Duration kNap = 250ms;
// So that one peer's data delays no other's.
constexpr int kFramesPerTurnMax = 8;
constexpr std::size_t kFailureBytesMax = 4096;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

void require(bool expected) {
  if (!expected) throw Error(Code::protocol, "it sent something that makes no sense");
}

template <class T>
T value_of(std::string_view bytes) {
  T value{};
  require(bytes.size() == sizeof value);
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

template <class T>
T pop(std::list<T>& list) {
  T first = std::move(list.front());
  list.pop_front();
  return first;
}

}  // namespace

Post::Post(Peers& peers, Finish finish)
    : peers_(peers),
      finish_(std::move(finish)),
      thread_(start_thread("monarch-post", [this] { run(); })) {}

void Post::close(std::uint64_t collectives) {
  std::unique_lock lock(mutex_);
  goodbye_ = collectives;
  lock.unlock();
  peers_.waiter(Use::post).ring();
  thread_.join();
}

void Post::add(Letter letter) {
  const std::scoped_lock lock(mutex_);
  added_.push_back(std::move(letter));
  peers_.waiter(Use::post).ring();
}

void Post::await_told() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kLastWordsTimeout, [this] { return all_told_; });
}

void Post::run() {
  Instant deadline = kNever;
  for (bool over = false; !over;) {
    const auto work = [&] {
      std::unique_lock lock(mutex_);
      const auto goodbye = goodbye_;  // before the last letters are taken
      lock.unlock();
      const bool moved = step();
      bool told = false;
      if (peers_.failed()) {
        const std::string why = peers_.failure();
        told = say_last_words(Word::failure, why.substr(0, kFailureBytesMax), why);
      } else if (goodbye) {
        told = say_last_words(Word::goodbye, bytes_of(*goodbye), "the group was destroyed");
      }
      if (goodbye) deadline = std::min(deadline, Clock::now() + kLastWordsTimeout);
      over = goodbye && (told || Clock::now() > deadline);
      return moved || over;
    };
    peers_.waiter(Use::post).until(pipes_, work, [this] { peers_.expire(); }, kNap);
  }
}

bool Post::step() {
  moved_ = false;
  for (const int peer : peers_.take_arrivals()) {
    pipes_.push_back(lines_[peer].pipe = peers_.pipe(peer, Use::post));
  }
  std::unique_lock lock(mutex_);
  const std::vector<Letter> added = std::exchange(added_, {});
  lock.unlock();
  for (const Letter& letter : added) take(letter);
  for (const auto& [peer, within] : peers_.take_demands()) {
    lines_[peer].notes.push_back({Word::verdict, bytes_of(within)});
  }
  for (auto& [peer, line] : lines_) {
    if (line.pipe != nullptr && !line.ended) serve(peer, line);
  }
  if (peers_.any_ended() && (moved_ || !added.empty() || peers_.ends().size() != known_ends_)) {
    const auto ends = peers_.ends();
    known_ends_ = ends.size();
    for (const auto& [peer, end] : ends) end_letters_with(peer, end);
  }
  return moved_;
}

void Post::take(const Letter& letter) {
  const int peer = letter->root;
  for (int rank = std::max(peer, 0); rank < (peer == kAnyRank ? peers_.ranks() : peer + 1);
       ++rank) {
    if (rank != peers_.rank()) peers_.pipe(rank, Use::post);
  }
  if (letter->verb == Verb::send) {
    const Offer offer{letter->id, letter->tag, letter->label};
    Line& line = lines_[peer];
    line.offered[letter->id] = letter;
    if (peer == peers_.rank())
      return read(peer, line, {std::uint64_t(Word::offer), bytes_of(offer)});
    line.notes.push_back({Word::offer, bytes_of(offer)});
    return;
  }
  for (auto& [from, line] : lines_) {
    for (auto offer = line.offers.begin(); offer != line.offers.end(); ++offer) {
      if (matches(from, *offer, letter)) return void(line.offers.erase(offer));
    }
  }
  receives_.push_back(letter);
}

// If it does, the transfer begins.
bool Post::matches(int from, const Offer& offer, const Letter& receive) {
  if ((receive->root != from && receive->root != kAnyRank) || receive->tag != offer.tag)
    return false;
  Line& line = lines_[from];
  receive->root = from;
  if (offer.label.bytes != receive->label.bytes || offer.label.type != receive->type) {
    peers_.fail(text("the ranks disagree: ", peers_.name(from), " called ", offer.label.describe(),
                     ", but ", peers_.name(peers_.rank()), " called ", receive->label.describe()));
    line.receiving.push_back(receive);
  } else if (from == peers_.rank()) {
    const Letter send = line.offered.extract(offer.id).mapped();
    std::ranges::copy(send->inputs[0], receive->outputs[0].begin());
    finish_(send, {});
    finish_(receive, {});
  } else {
    line.receiving.push_back(receive);
    line.notes.push_back({Word::accept, bytes_of(offer.id)});
  }
  return true;
}

void Post::serve(int peer, Line& line) {
  try {
    for (int count = 0; count < kFramesPerTurnMax; ++count) {
      const auto frame = line.pipe->peek();
      if (!frame) break;
      moved_ = true;
      read(peer, line, *frame);
      line.pipe->pop();
    }
    if (!line.ended) write(line);
  } catch (const Error& error) {
    line.ended = moved_ = true;
    if (error.code() == Code::unreachable) {
      peers_.note_end(peer, text("died, or its link broke: ", error.what()));
    } else {
      peers_.fail(text(peers_.name(peer), " was lost: ", error.what()));
    }
  }
}

void Post::read(int peer, Line& line, const bulk::Frame& frame) {
  require(frame.tag <= static_cast<std::uint64_t>(Word::goodbye));
  const auto word = static_cast<Word>(frame.tag);
  if (word == Word::failure) {
    require(!frame.bytes.empty());
    peers_.fail(std::string(frame.bytes));
  } else if (word == Word::goodbye) {
    peers_.note_end(peer, "has left the group: it destroyed the group, or exited",
                    value_of<std::uint64_t>(frame.bytes));
  } else if (peers_.failed() || line.told) {
    return;
  } else if (word == Word::offer) {
    const auto offer = value_of<Offer>(frame.bytes);
    for (auto receive = receives_.begin(); receive != receives_.end(); ++receive) {
      if (matches(peer, offer, *receive)) return void(receives_.erase(receive));
    }
    line.offers.push_back(offer);
  } else if (word == Word::verdict) {
    const auto within = value_of<Duration>(frame.bytes);
    require(within >= 0s && within < 1min);
    peers_.expect_verdict(Clock::now() + within);
  } else if (word == Word::accept) {
    auto entry = line.offered.extract(value_of<std::uint64_t>(frame.bytes));
    require(!entry.empty());
    line.sending.push_back(std::move(entry.mapped()));
  } else if (word == Word::received) {
    require(!line.sent.empty());
    finish_(pop(line.sent), {});
  } else {
    require(!line.receiving.empty());
    const Bytes rest = line.receiving.front()->outputs[0].subspan(line.received_bytes);
    require(frame.bytes.size() <= rest.size());
    line.received_bytes += frame.bytes.copy(rest.data(), rest.size());
    if (frame.bytes.size() < rest.size()) return;
    line.received_bytes = 0;
    line.notes.push_back({Word::received, {}, pop(line.receiving)});
  }
}

// The peer's last words may still be unread, so its end is left for the reading side to find.
void Post::write(Line& line) try {
  const auto try_send = [&](Word word, std::string_view bytes) {
    const bool taken = line.pipe->try_send({static_cast<std::uint64_t>(word), bytes});
    moved_ |= taken;
    return taken;
  };
  while (!line.notes.empty() && try_send(line.notes.front().word, line.notes.front().bytes)) {
    if (Letter letter = pop(line.notes).ends) line.ending.push_back(std::move(letter));
  }
  if (line.pipe->flush()) {
    for (const Letter& letter : std::exchange(line.ending, {})) finish_(letter, {});
  }
  for (int count = 0; count < kFramesPerTurnMax && line.notes.empty() && !line.sending.empty();
       ++count) {
    const Bytes rest = line.sending.front()->inputs[0].subspan(line.sent_bytes);
    const std::size_t size = std::min(rest.size(), bulk::kFrameBytesMax);
    if (!try_send(Word::data, {rest.data(), size})) break;
    line.sent_bytes = size < rest.size() ? line.sent_bytes + size : 0;
    if (size == rest.size()) line.sent.push_back(pop(line.sending));
  }
} catch (const Error& error) {
  if (error.code() != Code::unreachable) throw;
}

// A rank that has left fails only the letters that name it. One that has died fails the group.
void Post::end_letters_with(int peer, const Peers::End& end) {
  const bool all_gone = std::cmp_equal(known_ends_ + 1, peers_.ranks());
  std::vector<Letter> waiting;
  receives_.remove_if([&](const Letter& receive) {
    const bool hopeless =
        receive->root == peer || (receive->root == kAnyRank && (all_gone || !end.collectives));
    if (hopeless) waiting.push_back(receive);
    return hopeless;
  });
  Line& line = lines_[peer];
  line.receiving.insert(line.receiving.end(), waiting.begin(), waiting.end());
  const bool any = !line.offered.empty() || !line.sending.empty() || !line.sent.empty() ||
                   !line.receiving.empty();
  if (any && !end.collectives) peers_.fail(end.how);
  line.ended = true;
  if (!peers_.failed()) end_letters(line, end.how);
}

void Post::end_letters(Line& line, const std::string& error) {
  for (const Note& note : line.notes) {
    if (note.ends) finish_(note.ends, {});
  }
  for (const Letter& letter : std::exchange(line.ending, {})) finish_(letter, {});
  for (const auto& [id, letter] : std::exchange(line.offered, {})) finish_(letter, error);
  for (auto* letters : {&line.sending, &line.sent, &line.receiving}) {
    for (const Letter& letter : std::exchange(*letters, {})) finish_(letter, error);
  }
  line.notes.clear();
  line.offers.clear();
}

// True when every peer has them.
bool Post::say_last_words(Word word, const std::string& bytes, const std::string& error) {
  bool all_told = true;
  for (const Letter& letter : std::exchange(receives_, {})) finish_(letter, error);
  for (auto& [peer, line] : lines_) {
    end_letters(line, error);
    if (line.pipe == nullptr || line.ended) continue;
    try {
      line.told = line.told || line.pipe->try_send({static_cast<std::uint64_t>(word), bytes});
      all_told &= line.told && line.pipe->flush();
    } catch (const Error&) {
      line.ended = true;
    }
  }
  const std::scoped_lock lock(mutex_);
  all_told_ = all_told;
  changed_.notify_all();
  return all_told;
}

}  // namespace monarch::collective
