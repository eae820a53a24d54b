#pragma once

#include <condition_variable>
#include <list>

#include "monarch/collective/operation.h"
#include "monarch/collective/peers.h"

namespace monarch::collective {

/// Sends and receives between two ranks, and spreads the news of a failure, on a thread of its own.
///
/// A send is first offered, and its data follows when a receive has accepted it. So whatever
/// arrives can be read at once, and neither a slow program nor a collective holds anything up.
class Post {
 public:
  using Letter = std::shared_ptr<Operation>;
  /// Called once for each letter, with an error or with none.
  using Finish = std::function<void(const Letter&, const std::string& error)>;

  Post(Peers& peers, Finish finish);
  /// Tells the peers that this rank has left after so many collectives, unless the group has
  /// failed. Letters that are left end with an error.
  void close(std::uint64_t collectives);

  /// Any thread, before `close`.
  void add(Letter letter);
  /// After a failure, waits briefly until the peers have been told. Else this process could exit
  /// first, and take the blame.
  void await_told();

 private:
  enum class Word : std::uint8_t { offer, accept, data, received, verdict, failure, goodbye };
  struct Note {
    Word word;
    std::string bytes;
    Letter ends;  // is done once the note is on its way
  };
  struct Offer {
    std::uint64_t id = 0;
    std::int64_t tag = 0;
    Label label;
  };
  struct Line {
    bulk::Pipe* pipe = nullptr;
    std::list<Note> notes;
    std::vector<Letter> ending;
    std::list<Offer> offers;
    std::map<std::uint64_t, Letter> offered;
    std::list<Letter> sending;
    std::list<Letter> sent;
    std::list<Letter> receiving;
    std::size_t sent_bytes = 0;  // of the first
    std::size_t received_bytes = 0;
    bool told = false;  // of the failure, or of this rank's leaving
    bool ended = false;
  };

  void run();
  bool step();
  void take(const Letter& letter);
  bool matches(int from, const Offer& offer, const Letter& receive);
  void serve(int peer, Line& line);
  void read(int peer, Line& line, const bulk::Frame& frame);
  void write(Line& line);
  void end_letters_with(int peer, const Peers::End& end);
  void end_letters(Line& line, const std::string& error);
  bool say_last_words(Word word, const std::string& bytes, const std::string& error);

  Peers& peers_;
  Finish finish_;
  std::map<int, Line> lines_;
  std::vector<bulk::Pipe*> pipes_;
  std::list<Letter> receives_;  // that no offer has matched
  bool moved_ = false;          // in this step
  std::size_t known_ends_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Letter> added_;
  std::optional<std::uint64_t> goodbye_;
  bool all_told_ = false;
  std::thread thread_;
};

}  // namespace monarch::collective
