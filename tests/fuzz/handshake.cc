// A connection's first bytes: from a stranger, and from a peer that has the key.

#include <sys/socket.h>

#include "fuzzer.h"
#include "monarch/tls/tls_stream.h"

namespace monarch {

void fuzz(Input& input) {
  const Key key{std::string(32, 'k'), "fingerprint", "the fuzzer"};
  const bool has_key = input.flag();
  io::EventLoop loop;
  auto [ours, theirs] = io::socket_pair();
  const int socket = theirs.get();
  tls::TlsStream server(
      loop, io::Watch(loop, std::move(ours)), tls::TlsSession::Role::server, key,
      [&](const std::optional<std::string>& greeting) {
        MONARCH_CHECK(!greeting || (has_key && greeting->size() <= tls::kGreetingBytesMax));
      });
  std::string output;
  const auto exchange = [&] {
    send(socket, output.data(), output.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    output.clear();
    for (int turn = 0; turn < 4; ++turn) loop.run_one(false);
    std::string answer(tls::kOpeningBytesMax, '\0');
    answer.resize(std::max<ssize_t>(0, recv(socket, answer.data(), answer.size(), MSG_DONTWAIT)));
    return answer;
  };
  std::optional<tls::TlsSession> client;
  if (has_key) {
    std::string space(tls::kOpeningBytesMax + tls::kTlsRecordBytes, '\0');
    client.emplace(tls::TlsSession::Role::client, key, output).decrypt({}, space);
    client->decrypt(exchange(), space);
    MONARCH_CHECK(client->established());
  }
  for (int piece = 0; piece < 8 && !input.empty(); ++piece) {
    const std::string bytes = input.piece();
    client&& input.flag() ? client->encrypt(bytes) : void(output += bytes);
    exchange();
  }
}

}  // namespace monarch
