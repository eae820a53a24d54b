#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "monarch/wire/key.h"

struct ssl_st;

namespace monarch::tls {

/// The most plaintext that one TLS record holds.
inline constexpr std::size_t kTlsRecordBytes = 16 << 10;

/// A session is one end of TLS 1.3 with a pre-shared key and forward secrecy. It does no I/O.
class TlsSession {
 public:
  enum class Role : std::uint8_t { client, server };

  /// Appends what is to be sent to `output`, which must outlive it. Throws `Error` if OpenSSL
  /// cannot provide such a session.
  TlsSession(Role role, Key key, std::string& output);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;

  /// Takes all of `input`, which advances the handshake, and returns the part of `space` that it
  /// has filled with plaintext. `space` must exceed `input` by `kTlsRecordBytes`.
  std::string_view decrypt(std::string_view input, std::span<char> space);
  /// Decrypts like `decrypt`, but stops when `space` is full, and leaves in `input` what it has not
  /// taken.
  std::size_t decrypt_some(std::string_view& input, std::span<char> space);
  /// Only once established. Does nothing after a failure.
  void encrypt(std::string_view plaintext);
  void redirect(std::string& output) { output_ = &output; }

  /// The peer's first message was made with the key. It may still be somebody's replay.
  bool key_seen() const;
  /// The peer has proved that it holds the key.
  bool established() const { return established_; }
  /// The first failure, or empty. It has none of the peer's bytes in it.
  const std::string& failure() const { return failure_; }
  bool wrong_key() const { return wrong_key_; }

 private:
  struct Callbacks;

  void shake_hands();
  void note_failure(int result);

  Key key_;
  std::string* output_;
  std::string_view input_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::size_t records_ = 0;  // sent with the present traffic key
  std::string failure_;
  bool established_ = false;
  bool wrong_key_ = false;
};

}  // namespace monarch::tls
