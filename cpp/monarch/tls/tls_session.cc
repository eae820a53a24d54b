#include "monarch/tls/tls_session.h"

#include <array>
#include <utility>

#include "monarch/base/check.h"
#include "monarch/base/error.h"
#include "monarch/tls/openssl.h"

namespace monarch::tls {
namespace {

constexpr std::size_t kPskBytes = 32;
constexpr const char* kCipher = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherId{0x13, 0x01};
// AES-GCM is good for 2^24.5 records (RFC 8446, 5.5), and OpenSSL changes no key unasked.
constexpr std::size_t kRecordsPerKeyMax = 1U << 23U;

std::string describe(unsigned long error) {
  const char* reason = openssl().ERR_reason_error_string(error);
  return reason != nullptr ? reason : "an unknown error";
}

void require(bool done) {
  if (!done) throw Error(Code::system, "cannot set up TLS: ", describe(openssl().ERR_get_error()));
}

const unsigned char* bytes_of(const std::string& string) {
  return reinterpret_cast<const unsigned char*>(string.data());
}

}  // namespace

struct TlsSession::Callbacks {
  static TlsSession& owner(BIO* bio) {
    return *static_cast<TlsSession*>(openssl().BIO_get_data(bio));
  }

  static int read(BIO* bio, char* data, std::size_t size, std::size_t* done) {
    std::string_view& input = owner(bio).input_;
    *done = input.copy(data, size);
    input.remove_prefix(*done);
    openssl().BIO_clear_retry_flags(bio);
    if (*done == 0) openssl().BIO_set_retry_read(bio);
    return *done > 0 ? 1 : 0;
  }

  static int write(BIO* bio, const char* data, std::size_t size, std::size_t* done) {
    owner(bio).output_->append(data, size);
    *done = size;
    return 1;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  // The server tries its key whatever the client names. So every wrong key fails in one way, and
  // not in the way of some other TLS server, which knows no such key at all.
  static int find_key(SSL* ssl, const unsigned char* /*name*/, std::size_t /*name_size*/,
                      SSL_SESSION** result) {
    const std::string& secret = owner(openssl().SSL_get_rbio(ssl)).key_.secret;
    std::unique_ptr<SSL_SESSION, void (*)(SSL_SESSION*)> session(openssl().SSL_SESSION_new(),
                                                                 openssl().SSL_SESSION_free);
    const SSL_CIPHER* cipher = openssl().SSL_CIPHER_find(ssl, kCipherId.data());
    if (!session || cipher == nullptr ||
        openssl().SSL_SESSION_set1_master_key(session.get(), bytes_of(secret), secret.size()) !=
            1 ||
        openssl().SSL_SESSION_set_cipher(session.get(), cipher) != 1 ||
        openssl().SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) != 1) {
      return 0;
    }
    *result = session.release();
    return 1;
  }

  static int use_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name,
                     std::size_t* name_size, SSL_SESSION** result) {
    const std::string& fingerprint = owner(openssl().SSL_get_rbio(ssl)).key_.fingerprint;
    *name = bytes_of(fingerprint);
    *name_size = fingerprint.size();
    return find_key(ssl, *name, *name_size, result);
  }

  static BIO_METHOD* make_method() {
    BIO_METHOD* method =
        openssl().BIO_meth_new(openssl().BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "monarch");
    require(method != nullptr);
    openssl().BIO_meth_set_read_ex(method, read);
    openssl().BIO_meth_set_write_ex(method, write);
    openssl().BIO_meth_set_ctrl(method, control);
    return method;
  }

  static SSL_CTX* make_context() {
    // The loop's thread may still be encrypting while another runs the exit handlers.
    openssl().OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
    std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> owned(
        openssl().SSL_CTX_new(openssl().TLS_method()), openssl().SSL_CTX_free);
    SSL_CTX* context = owned.get();
    require(context != nullptr &&
            openssl().SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
            openssl().SSL_CTX_set_ciphersuites(context, kCipher) == 1 &&
            openssl().SSL_CTX_set_num_tickets(context, 0) == 1);
    // The machine's openssl.cnf may have allowed it.
    openssl().SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
    openssl().SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
    openssl().SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    openssl().SSL_CTX_set_psk_find_session_callback(context, find_key);
    openssl().SSL_CTX_set_psk_use_session_callback(context, use_key);
    return owned.release();
  }
};

TlsSession::TlsSession(Role role, Key key, std::string& output)
    : key_(std::move(key)), output_(&output), ssl_(nullptr, openssl().SSL_free) {
  if (key_.secret.size() != kPskBytes || key_.fingerprint.empty()) {
    throw Error(Code::invalid_argument, "the key from ", key_.origin, " is not a whole key");
  }
  static SSL_CTX* const context = Callbacks::make_context();
  static const BIO_METHOD* const method = Callbacks::make_method();
  ssl_.reset(openssl().SSL_new(context));
  BIO* bio = ssl_ ? openssl().BIO_new(method) : nullptr;
  require(bio != nullptr);
  openssl().BIO_set_data(bio, this);
  openssl().BIO_set_init(bio, 1);
  openssl().SSL_set_bio(ssl_.get(), bio, bio);
  if (role == Role::server) {
    openssl().SSL_set_accept_state(ssl_.get());
  } else {
    // A server may ignore the key and show a certificate. We trust none, so this refuses them all.
    openssl().SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    openssl().SSL_set_connect_state(ssl_.get());
    shake_hands();
    if (!failure_.empty()) throw Error(Code::system, failure_);
  }
}

bool TlsSession::key_seen() const { return openssl().SSL_session_reused(ssl_.get()) == 1; }

void TlsSession::shake_hands() {
  openssl().ERR_clear_error();
  if (const int result = openssl().SSL_do_handshake(ssl_.get()); result != 1)
    return note_failure(result);
  established_ = key_seen();
  if (!established_) failure_ = "the peer did not prove that it holds the key";
}

std::string_view TlsSession::decrypt(std::string_view input, std::span<char> space) {
  MONARCH_CHECK(space.size() >= input.size() + kTlsRecordBytes);
  return {space.data(), decrypt_some(input, space)};
}

std::size_t TlsSession::decrypt_some(std::string_view& input, std::span<char> space) {
  input_ = input;
  if (!established_ && failure_.empty()) shake_hands();
  openssl().ERR_clear_error();
  std::size_t filled = 0;
  while (established_ && failure_.empty() && filled < space.size() &&
         (!input_.empty() || openssl().SSL_pending(ssl_.get()) > 0)) {
    std::size_t size = 0;
    const int result =
        openssl().SSL_read_ex(ssl_.get(), &space[filled], space.size() - filled, &size);
    if (result != 1) note_failure(result);
    filled += size;
  }
  input = std::exchange(input_, {});
  return filled;
}

void TlsSession::encrypt(std::string_view plaintext) {
  MONARCH_CHECK(established_);
  if (!failure_.empty()) return;
  openssl().ERR_clear_error();
  records_ += 1 + plaintext.size() / kTlsRecordBytes;
  if (records_ > kRecordsPerKeyMax &&
      openssl().SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1) {
    records_ = 0;
  }
  std::size_t size = 0;
  if (openssl().SSL_write_ex(ssl_.get(), plaintext.data(), plaintext.size(), &size) == 1) return;
  failure_ = text("TLS failed: ", describe(openssl().ERR_peek_error()));
  openssl().ERR_clear_error();
}

void TlsSession::note_failure(int result) {
  const int kind = openssl().SSL_get_error(ssl_.get(), result);
  if (kind == SSL_ERROR_WANT_READ) return;
  const int reason = ERR_GET_REASON(openssl().ERR_peek_error());
  // A server's alert for a wrong key depends on its version of OpenSSL.
  const bool key_refused =
      reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR;
  const bool server = openssl().SSL_is_server(ssl_.get()) == 1;
  wrong_key_ = !established_ && (server ? reason == SSL_R_BINDER_DOES_NOT_VERIFY : key_refused);
  if (kind == SSL_ERROR_ZERO_RETURN) {
    failure_ = "the peer closed the connection";
  } else if (established_) {
    failure_ = text("TLS failed: ", describe(openssl().ERR_peek_error()));
  } else if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED) {
    failure_ = "the peer is no Monarch worker: it showed a certificate instead of the key";
  } else {
    failure_ =
        text("the peer does not speak Monarch's TLS: ", describe(openssl().ERR_peek_error()));
  }
  openssl().ERR_clear_error();
}

}  // namespace monarch::tls
