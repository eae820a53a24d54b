#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "monarch/tls/dial.h"
#include "monarch/tls/tls_acceptor.h"

namespace monarch {

/// Small messages between programs that share a key but are no part of one job, such as launchers.
/// Any thread; never blocks. A line ends when the peer's kernel has not answered for
/// `liveness_timeout`, so a peer that is busy or stopped does not end it.
class Intercom {
 public:
  using Line = std::uint64_t;
  /// A line on which a longer one arrives is closed.
  static constexpr std::size_t kMessageBytesMax = 1 << 20;

  enum class Kind : std::uint8_t {
    opened,
    message,
    closed,     // or never opened; the text is the reason
    wrong_key,  // in place of `closed`
    complaint,  // the door's, about no line
  };
  struct News {
    Kind kind;
    Line line;
    std::string text;
  };

  Intercom(Key key, Duration liveness_timeout);
  Intercom(const Intercom&) = delete;
  Intercom& operator=(const Intercom&) = delete;
  ~Intercom();

  /// Lets in those who prove the key. An empty `listener` closes the door, and leaves the lines.
  void set_door(Fd listener);
  /// Ends any earlier dial that is still under way.
  Line dial(const std::string& address, Duration timeout);
  /// `message` holds no line break. It is dropped if the line is not open.
  void send(Line line, const std::string& message);

  /// Readable while there is news.
  int fd() const { return has_news_.get(); }
  std::vector<News> take_news();

 private:
  void open(Line line, std::unique_ptr<TlsStream> stream);
  void receive(Line line, std::string& partial, std::string_view bytes);
  void tell(Kind kind, Line line, std::string text = {});

  const Key key_;
  const Duration liveness_timeout_;
  const Fd has_news_ = make_event();
  EventLoop loop_;
  std::optional<Doorman> doorman_;
  std::optional<Dial> dial_;
  std::map<Line, std::unique_ptr<TlsStream>> lines_;
  std::vector<News> news_;
  Line last_line_ = 0;
  std::thread thread_;
};

}  // namespace monarch
