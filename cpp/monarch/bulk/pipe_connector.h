#pragma once

#include <list>
#include <map>

#include "monarch/bulk/pipe.h"
#include "monarch/io/connection.h"
#include "monarch/tls/dial.h"
#include "monarch/tls/tls_acceptor.h"

namespace monarch::bulk {

/// These settings say how a process reaches other hosts.
struct Network {
  Key key;
  std::string source;  // the address to dial from, if that matters
  Duration liveness_timeout = std::chrono::seconds(10);
};

/// A connector opens pipes, and accepts those that others open: from processes of this user on this
/// host, and from other hosts that prove the key. Any thread. Callbacks run on a thread of its own.
class PipeConnector {
 public:
  using OnAccepted = std::function<void(const std::string& greeting, std::unique_ptr<Pipe>)>;
  /// It is called with a pipe, or else with the reason why there is none.
  using OnDialled = std::function<void(std::unique_ptr<Pipe>, const std::string& reason)>;

  explicit PipeConnector(OnAccepted on_accepted);
  /// No callback runs after it.
  ~PipeConnector();

  /// Returns the address that processes of this host dial.
  const std::string& local_address() const { return local_address_; }
  /// Listens on the IP address, if it does not yet, and returns what to dial. Not from a callback.
  std::string listen(const std::string& address, const Network& network);
  void dial(std::string address, std::string greeting, const Network& network, Duration timeout,
            OnDialled on_dialled);

 private:
  struct Request {
    std::string address;
    std::string greeting;
    Network network;
    Duration timeout;
    OnDialled on_dialled;
  };
  struct Attempt {
    Request request;
    std::optional<tls::Dial> dial;
    std::optional<io::Connection> connection;
    std::optional<io::Timer> deadline;
    io::Fd memory;
  };
  using Attempts = std::list<Attempt>;
  struct TcpListener {
    std::string address;
    std::optional<tls::TlsAcceptor> acceptor;
    std::optional<io::NotInherited> not_inherited;
  };

  void accept();
  void greet(Attempts::iterator incoming);
  void take_requests();
  void start(Attempts::iterator attempt);
  void finish(Attempts::iterator attempt, const std::function<std::unique_ptr<Pipe>()>& make);

  OnAccepted on_accepted_;
  const std::string local_address_;
  io::EventLoop loop_;
  io::Watch listener_;
  io::NotInherited not_inherited_;
  io::Timer accept_again_;
  std::map<std::string, TcpListener> tcp_listeners_;
  Attempts attempts_;  // and incoming connections that have yet to greet
  std::mutex requests_mutex_;
  std::vector<Request> requests_;
  io::Fd requested_ = io::make_event();
  io::Watch requests_watch_;
  std::thread thread_;
};

}  // namespace monarch::bulk
