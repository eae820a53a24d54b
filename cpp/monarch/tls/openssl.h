#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "monarch/io/library.h"

namespace monarch::tls {

/// This is the table of OpenSSL's functions, which are loaded at first use. Nothing links the
/// library: a job on one host never loads it, and a program that has loaded its own shares that.
/// OpenSSL's macros expand to these names, so they work too.
struct OpenSsl {
  io::Library library{text("libssl.so.", OPENSSL_SHLIB_VERSION)};

// NOLINTBEGIN(readability-identifier-naming): the names are OpenSSL's
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name
#define MONARCH_LOAD(name) decltype(&::name) name = library.find<decltype(::name)>(#name)
  MONARCH_LOAD(BIO_clear_flags);
  MONARCH_LOAD(BIO_get_data);
  MONARCH_LOAD(BIO_get_new_index);
  MONARCH_LOAD(BIO_meth_new);
  MONARCH_LOAD(BIO_meth_set_ctrl);
  MONARCH_LOAD(BIO_meth_set_read_ex);
  MONARCH_LOAD(BIO_meth_set_write_ex);
  MONARCH_LOAD(BIO_new);
  MONARCH_LOAD(BIO_set_data);
  MONARCH_LOAD(BIO_set_flags);
  MONARCH_LOAD(BIO_set_init);
  MONARCH_LOAD(ERR_clear_error);
  MONARCH_LOAD(ERR_get_error);
  MONARCH_LOAD(ERR_peek_error);
  MONARCH_LOAD(ERR_reason_error_string);
  MONARCH_LOAD(OPENSSL_init_ssl);
  MONARCH_LOAD(SSL_CIPHER_find);
  MONARCH_LOAD(SSL_CTX_clear_options);
  MONARCH_LOAD(SSL_CTX_ctrl);
  MONARCH_LOAD(SSL_CTX_free);
  MONARCH_LOAD(SSL_CTX_new);
  MONARCH_LOAD(SSL_CTX_set_ciphersuites);
  MONARCH_LOAD(SSL_CTX_set_num_tickets);
  MONARCH_LOAD(SSL_CTX_set_options);
  MONARCH_LOAD(SSL_CTX_set_psk_find_session_callback);
  MONARCH_LOAD(SSL_CTX_set_psk_use_session_callback);
  MONARCH_LOAD(SSL_SESSION_free);
  MONARCH_LOAD(SSL_SESSION_new);
  MONARCH_LOAD(SSL_SESSION_set1_master_key);
  MONARCH_LOAD(SSL_SESSION_set_cipher);
  MONARCH_LOAD(SSL_SESSION_set_protocol_version);
  MONARCH_LOAD(SSL_do_handshake);
  MONARCH_LOAD(SSL_free);
  MONARCH_LOAD(SSL_get_error);
  MONARCH_LOAD(SSL_get_rbio);
  MONARCH_LOAD(SSL_is_server);
  MONARCH_LOAD(SSL_key_update);
  MONARCH_LOAD(SSL_new);
  MONARCH_LOAD(SSL_pending);
  MONARCH_LOAD(SSL_read_ex);
  MONARCH_LOAD(SSL_session_reused);
  MONARCH_LOAD(SSL_set_accept_state);
  MONARCH_LOAD(SSL_set_bio);
  MONARCH_LOAD(SSL_set_connect_state);
  MONARCH_LOAD(SSL_set_verify);
  MONARCH_LOAD(SSL_write_ex);
  MONARCH_LOAD(TLS_method);
#undef MONARCH_LOAD
  // NOLINTEND(readability-identifier-naming)
};

/// Throws `Error` if the library is missing.
inline const OpenSsl& openssl() {
  static const OpenSsl functions;
  return functions;
}

}  // namespace monarch::tls
