#include <gtest/gtest.h>
#include <netdb.h>
#include <netinet/in.h>
#include <openssl/ssl.h>
#include <openssl/x509.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>
#include <vector>

#include "monarch/base/error.h"
#include "monarch/io/process.h"
#include "monarch/tls/dial.h"
#include "monarch/tls/tls_acceptor.h"

namespace monarch::tls {
namespace {

using namespace std::chrono_literals;

Key our_key() { return {std::string(32, 'a'), "0123abcd", "/keys/ours"}; }

bool has(const std::string& whole, std::string_view part) {
  return whole.find(part) != std::string::npos;
}

std::string pattern(std::size_t size) {
  std::string bytes(size, '\0');
  for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(i % 251 + i / 65521);
  return bytes;
}

// A socket bound to a free port of a loopback address. Empty if there is no such address.
struct Port {
  explicit Port(const std::string& host = "127.0.0.1") {
    addrinfo hints{};
    hints.ai_flags = AI_NUMERICHOST;
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), "0", &hints, &found) != 0) return;
    socket = io::Fd(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0) socket = {};
    freeaddrinfo(found);
    getsockname(socket.get(), reinterpret_cast<sockaddr*>(&name), &name_size);
    number = ntohs(name.sin6_port);
    address = text("tcp://", has(host, ":") ? "[" + host + "]" : host, ":", number);
  }

  io::Fd listen() {
    or_throw(::listen(socket.get(), SOMAXCONN), "listen");
    return std::move(socket);
  }

  io::Fd connect(std::string_view bytes = {}) const {
    io::Fd fd(or_throw(::socket(name.sin6_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
    or_throw(::connect(fd.get(), reinterpret_cast<const sockaddr*>(&name), name_size), "connect");
    send(fd.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    return fd;
  }

  io::Fd socket;
  sockaddr_in6 name{};  // the port is in the same place for both families
  socklen_t name_size = sizeof name;
  int number = 0;
  std::string address;
};

bool hung_up(const io::Fd& socket) {
  pollfd request{socket.get(), POLLRDHUP, 0};
  return poll(&request, 1, 0) == 1;
}

std::string client_hello() {
  std::string hello;
  const TlsSession session(TlsSession::Role::client, our_key(), hello);
  return hello;
}

struct End {
  void start(std::unique_ptr<TlsStream> opened) {
    stream = std::move(opened);
    stream->start({[this](std::string_view bytes) {
                     received += bytes;
                     on_bytes();
                   },
                   [this] { on_room(); },
                   [this](const std::string& reason) {
                     stream.reset();
                     closings.push_back(reason);
                   }});
  }

  void say(std::string_view bytes) const {
    stream->write(bytes);
    stream->flush();
  }

  std::unique_ptr<TlsStream> stream;
  std::string received;
  std::vector<std::string> closings;
  std::function<void()> on_bytes = [] {};
  std::function<void()> on_room = [] {};
};

class Tls : public testing::Test {
 protected:
  void serve(io::Fd listener, Duration timeout = 60s) {
    acceptor.emplace(
        loop, std::move(listener), our_key(),
        [this](std::unique_ptr<TlsStream> stream, const std::string& greeting) {
          greetings.push_back(greeting);
          stream->write_greeting("welcome");
          on_accepted(std::move(stream));
        },
        [this](const TlsAcceptor::Warning& warning) { warnings.push_back(warning); }, timeout);
  }

  // A loop runs only once, so each step starts when the one before has returned true.
  void run(std::vector<std::function<bool()>> script) {
    steps = std::move(script);
    const Instant deadline = Clock::now() + 30s;
    io::Timer tick(loop, [&] {
      if (Clock::now() > deadline) loop.stop();
      tick.fire_by(Clock::now() + 1ms);
    });
    tick.fire_by(Clock::now());
    loop.run();
    EXPECT_EQ(step, steps.size()) << "this step never ended";
  }

  std::function<bool()> dial(const std::string& address, const Key& key = our_key(),
                             Duration timeout = 20s) {
    return [=, this, begun = false]() mutable {
      if (!std::exchange(begun, true)) {
        dialling.emplace(loop, address, key, "hello", timeout, [this](Dial::Result done) {
          dialling.reset();
          if (done.stream) client.start(std::move(done.stream));
          results.push_back(std::move(done));
        });
      }
      return !dialling;
    };
  }

  static std::function<bool()> then(const std::function<void()>& action) {
    return [action] {
      action();
      return true;
    };
  }

  void expect_round_trip(const std::string& address) {
    server.on_bytes = [&] { server.say("pong"); };
    run({dial(address), then([&] {
           ASSERT_TRUE(client.stream) << results[0].reason;
           client.stream->write("pi");
           client.say("ng");
           EXPECT_TRUE(client.stream->flushed());
         }),
         [&] { return client.received == "pong"; }});
    EXPECT_EQ(greetings, std::vector<std::string>{"hello"});
    EXPECT_EQ(results.at(0).answer, "welcome");
    EXPECT_EQ(server.received, "ping");
  }

  void expect_trouble(Dial::DialError dial_error, std::string_view words) {
    EXPECT_FALSE(client.stream);
    EXPECT_TRUE(greetings.empty());
    for (const Dial::Result& result : results) {
      EXPECT_EQ(result.dial_error, dial_error) << result.reason;
      EXPECT_TRUE(has(result.reason, words)) << result.reason;
    }
  }

  std::vector<std::function<bool()>> steps;
  std::size_t step = 0;
  io::EventLoop loop{[this] {
    while (step < steps.size() && steps[step]()) ++step;
    if (step == steps.size()) loop.stop();
  }};
  Port port;
  std::optional<TlsAcceptor> acceptor;
  std::optional<Dial> dialling;
  End client;
  End server;
  std::function<void(std::unique_ptr<TlsStream>)> on_accepted = [this](auto stream) {
    stream->flush();
    server.start(std::move(stream));
  };
  std::vector<Dial::Result> results;
  std::vector<std::string> greetings;
  std::vector<TlsAcceptor::Warning> warnings;
};

TEST_F(Tls, CarriesBytesOverIpv4) {
  serve(port.listen());
  expect_round_trip(port.address);
}

TEST_F(Tls, CarriesBytesOverIpv6) {
  port = Port("::1");
  if (!port.socket) GTEST_SKIP() << "this machine has no IPv6 loopback";
  serve(port.listen());
  expect_round_trip(port.address);
}

TEST_F(Tls, FindsTheAddressOfANameThatListens) {
  serve(port.listen());
  expect_round_trip(text("tcp://localhost:", port.number));
}

TEST_F(Tls, CarriesBytesOverAnAbstractSocket) {
  const std::string name = text("monarch-tls-test-", getpid());
  serve(io::listen_local(name));
  expect_round_trip("ipc://@" + name);
}

TEST_F(Tls, CarriesBytesOverASocketFile) {
  const std::string directory = io::make_scratch_directory();
  sockaddr_un name{.sun_family = AF_UNIX, .sun_path = {}};
  (directory + "/door").copy(name.sun_path, sizeof name.sun_path - 1);
  port.socket = io::Fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  or_throw(bind(port.socket.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name), "bind");
  serve(port.listen());
  expect_round_trip(text("ipc://", directory, "/door"));
  io::remove_scratch_directory(directory);
}

TEST_F(Tls, BulkArrivesWholeAndWaitsForAReader) {
  const std::string all = pattern(16 << 20);
  std::string_view rest = all;
  std::size_t writes = 0;
  client.on_room = [&] {
    constexpr std::array<std::size_t, 7> kSizes{1, 100, 16384, 16385, 9000, 700000, 9000};
    while (client.stream->has_room() && !rest.empty()) {
      const std::string_view part = rest.substr(0, kSizes.at(writes++ % kSizes.size()));
      client.stream->write(part);
      rest.remove_prefix(part.size());
    }
    client.stream->flush();
  };
  on_accepted = [&](auto stream) {
    stream->flush();
    server.stream = std::move(stream);
  };
  serve(port.listen());
  run({dial(port.address), then([&] { client.on_room(); }),
       [&, turns = 0]() mutable { return ++turns > 100; }, then([&] {
         EXPECT_FALSE(client.stream->has_room());
         EXPECT_GT(rest.size(), all.size() / 2);
         server.start(std::move(server.stream));
       }),
       [&] { return server.received.size() == all.size(); }});
  EXPECT_TRUE(server.received == all);
  EXPECT_TRUE(client.stream->flushed());
}

TEST_F(Tls, AWriterYieldsEvenIfTheSocketTakesEverything) {
  std::size_t written = 0;
  bool room = false;
  client.on_room = [&] { room = true; };
  serve(port.listen());
  run({dial(port.address), then([&] {
         for (; client.stream->has_room(); written += 1000) client.say(std::string(1000, 'x'));
         EXPECT_FALSE(room);
       }),
       [&] { return room && server.received.size() == written; }});
  EXPECT_LE(written, kStreamBatchBytes + 1000);
}

TEST_F(Tls, BytesBehindTheAnswerComeLaterAndBeforeTheEnd) {
  const std::string behind = pattern(30000);
  on_accepted = [&](auto stream) {
    stream->write("first");
    stream->write(behind);
    stream->flush();
  };
  serve(port.listen());
  run({dial(port.address), then([&] { EXPECT_EQ(client.received, ""); }),
       [&] { return !client.closings.empty(); }});
  EXPECT_EQ(results.at(0).answer, "welcome");
  EXPECT_TRUE(client.received == "first" + behind);
}

TEST_F(Tls, ARefusalArrivesThoughTheStreamAndTheAcceptorAreDestroyed) {
  on_accepted = [&](auto stream) {
    stream->flush();
    acceptor.reset();
  };
  serve(port.listen());
  run({dial(port.address), [&] { return !client.closings.empty(); }});
  EXPECT_EQ(results.at(0).answer, "welcome");
  EXPECT_EQ(client.closings, std::vector<std::string>{"the peer closed the connection"});
}

TEST_F(Tls, AReaderMayDestroyItsStreamAndTheWriterIsToldOnce) {
  server.on_bytes = [&] { server.stream.reset(); };
  serve(port.listen());
  run({dial(port.address), then([&] { client.say(pattern(4 << 20)); }),
       [&] { return !client.closings.empty(); }});
  EXPECT_EQ(client.closings.size(), 1);
  EXPECT_TRUE(server.closings.empty());
}

TEST_F(Tls, AWriterMayDestroyItsStreamWhenItHasRoom) {
  client.on_room = [&] { client.stream.reset(); };
  serve(port.listen());
  run({dial(port.address), then([&] { client.say(pattern(kStreamBatchBytes)); }),
       [&] { return !server.closings.empty(); }});
  EXPECT_TRUE(client.closings.empty());
}

TEST_F(Tls, WritingToAClosedPeerRaisesNoSignalAndLosesNoLastWords) {
  serve(port.listen());
  run({dial(port.address), then([&] {
         server.say("farewell");
         server.stream.reset();
         while (client.stream->has_room()) client.say("anybody?");
         EXPECT_TRUE(client.closings.empty());
       }),
       [&] { return !client.closings.empty(); }});
  EXPECT_EQ(client.received, "farewell");
}

TEST_F(Tls, AWrongKeyIsExplainedOnBothSidesAndNotTooOften) {
  const Key other{std::string(32, 'b'), "\x1b[31mfeed", "/keys/other"};
  serve(port.listen());
  run({dial(port.address, other), dial(port.address, other)});
  expect_trouble(Dial::DialError::wrong_key, "feed from /keys/other: copy");
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(has(warnings[0].text, "127.0.0.1"));
  EXPECT_TRUE(has(warnings[0].text, "0123abcd from /keys/ours"));
  EXPECT_TRUE(warnings[0].is_wrong_key);
  EXPECT_FALSE(has(warnings[0].text, "feed") || has(warnings[0].text, our_key().secret));
}

TEST_F(Tls, TheRightFingerprintIsNotEnough) {
  Key forged = our_key();
  forged.secret.back() = 'b';
  serve(port.listen());
  run({dial(port.address, forged)});
  expect_trouble(Dial::DialError::wrong_key, "MONARCH_KEY_FILE");
  EXPECT_EQ(warnings.size(), 1);
}

template <class Type>
std::unique_ptr<Type, void (*)(Type*)> own(Type* pointer, void (*release)(Type*)) {
  return {pointer, release};
}

TEST_F(Tls, AServerWithACertificateIsRefused) {
  const auto pair = own(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
  const auto certificate = own(X509_new(), X509_free);
  X509_gmtime_adj(X509_getm_notBefore(certificate.get()), -60);
  X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600);
  X509_set_pubkey(certificate.get(), pair.get());
  ASSERT_GT(X509_sign(certificate.get(), pair.get(), nullptr), 0);
  const auto context = own(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  ASSERT_EQ(SSL_CTX_use_certificate(context.get(), certificate.get()), 1);
  ASSERT_EQ(SSL_CTX_use_PrivateKey(context.get(), pair.get()), 1);

  const io::Fd listener = port.listen();
  std::thread impostor([&] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    const io::Fd socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    const auto ssl = own(SSL_new(context.get()), SSL_free);
    SSL_set_fd(ssl.get(), socket.get());
    EXPECT_NE(SSL_accept(ssl.get()), 1);
  });
  run({dial(port.address)});
  impostor.join();
  expect_trouble(Dial::DialError::unreachable, "showed a certificate");
}

TEST_F(Tls, AServerThatIsNotTlsIsUnreachable) {
  io::Watch listener(loop, port.listen());
  io::Fd socket;
  listener.when_readable([&] {
    socket = io::Fd(accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC));
    send(socket.get(), "SSH-2.0-x\r\n", 11, MSG_NOSIGNAL);
  });
  run({dial(port.address)});
  expect_trouble(Dial::DialError::unreachable, "does not speak");
}

TEST_F(Tls, ASilentServerTimesOut) {
  const io::Fd listener = port.listen();
  run({dial(port.address, our_key(), 50ms)});
  expect_trouble(Dial::DialError::unreachable, "within 0.05 s");
}

TEST_F(Tls, DestroyingADialEndsItsConnection) {
  const io::Fd listener = port.listen();
  io::Fd socket;
  dialling.emplace(loop, port.address, our_key(), "", 20s, [](auto) { ADD_FAILURE(); });
  run({[&] {
         pollfd request{listener.get(), POLLIN, 0};
         return poll(&request, 1, 0) == 1;
       },
       then([&] {
         socket = io::Fd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
         dialling.reset();
       }),
       [&] { return hung_up(socket); }});
}

TEST_F(Tls, SaysWhenNobodyListens) {
  const std::string directory = io::make_scratch_directory();
  run({dial(port.address), dial(text("ipc://", directory, "/none")),
       dial(text("ipc://@monarch-tls-test-none-", getpid()))});
  expect_trouble(Dial::DialError::nobody_listens, "nothing listens");
  io::remove_scratch_directory(directory);
}

TEST_F(Tls, AMalformedAddressIsUnreachable) {
  run({dial(""), dial("tcp://"), dial("tcp://:1"), dial("tcp://[]:1"), dial("tcp://127.0.0.1"),
       dial("tcp://127.0.0.1:"), dial("tcp://127.0.0.1:65536"), dial(port.address + "x"),
       dial("ipc://"), dial("ipc:///" + std::string(200, 'x'))});
  expect_trouble(Dial::DialError::unreachable, "path");
}

TEST_F(Tls, GarbageAndEndlessHellosAreDroppedAtOnce) {
  serve(port.listen());
  const io::Fd garbage = port.connect("GET / HTTP/1.1\r\n\r\n");
  // A full record, in which a ClientHello of 128 KiB begins.
  const io::Fd endless = port.connect(std::string("\x16\x03\x01\x40\x00\x01\x02\x00\x00", 9) +
                                      std::string(kOpeningBytesMax, '\x03'));
  run({[&] { return hung_up(garbage) && hung_up(endless); }});
  EXPECT_TRUE(greetings.empty() && warnings.empty());
}

TEST_F(Tls, ATrickleDoesNotPutOffTheDeadline) {
  serve(port.listen(), 50ms);
  const Instant start = Clock::now();
  const io::Fd trickle = port.connect(std::string("\x16\x03\x01\x40\x00", 5));
  std::size_t sent = 0;
  run({[&] {
    if (Clock::now() > start + sent * 5ms) sent += send(trickle.get(), "x", 1, MSG_NOSIGNAL);
    return hung_up(trickle);
  }});
  EXPECT_GE(Clock::now() - start, 50ms);
}

TEST_F(Tls, AFloodKeepsOutNoClientAndStopsNoStream) {
  io::allow_many_descriptors();
  serve(port.listen());
  const std::array<std::string, 3> openings{"", "\x16", client_hello()};
  std::vector<io::Fd> flood;
  const auto pour = [&](std::size_t count) {
    while (count-- > 0) flood.push_back(port.connect(openings.at(flood.size() % openings.size())));
  };
  const auto held = [&] {
    return flood.size() - std::count_if(flood.begin(), flood.end(), hung_up);
  };
  End first;
  run({dial(port.address), then([&] {
         first.stream = std::move(client.stream);
         on_accepted = [](auto stream) { stream->flush(); };
         pour(kHandshakesMax + 50);
       }),
       [&] { return held() == kHandshakesMax; },
       [&, again = dial(port.address)] {
         if (flood.size() < 2 * kHandshakesMax) pour(2);
         return again();
       },
       then([&] { first.say("still here"); }), [&] { return server.received == "still here"; },
       [&] { return held() <= kHandshakesMax; }});
  EXPECT_EQ(results.at(1).answer, "welcome") << results.at(1).reason;
}

TEST_F(Tls, WithoutDescriptorsItWaitsAndThenAccepts) {
  serve(port.listen());
  // UBSan needs a pipe for its first look at each type, so it sees them while it can still make
  // one.
  const io::Fd first = port.connect("GET / HTTP/1.1\r\n\r\n");
  io::Fd garbage;
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit none{0, before.rlim_max};
  run({[&] { return hung_up(first); }, then([&] {
         EXPECT_FALSE(text(std::generic_category().message(EMFILE)).empty());
         garbage = port.connect("GET / HTTP/1.1\r\n\r\n");
         setrlimit(RLIMIT_NOFILE, &none);
       }),
       [&] { return !warnings.empty(); }, then([&] { setrlimit(RLIMIT_NOFILE, &before); }),
       [&] { return hung_up(garbage); }});
  setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_TRUE(has(warnings.at(0).text, "cannot accept"));
}

}  // namespace
}  // namespace monarch::tls
