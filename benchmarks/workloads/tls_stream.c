// A bare OpenSSL stream: `tls_stream send|receive ADDRESS PORT BYTES`.
//
// For each byte on its standard input, the sender sends a message of BYTES that ends in that byte.
// The receiver answers with the message's last byte, which the sender prints.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kKeyBytes = 32, kReadAheadBytes = 256 << 10 };

static void require(bool holds, const char* what) {
  if (holds) return;
  perror(what);
  ERR_print_errors_fp(stderr);
  exit(1);
}

static unsigned server_key(SSL* ssl, const char* name, unsigned char* key, unsigned key_max) {
  memset(key, 1, kKeyBytes);
  return kKeyBytes;
}

static unsigned client_key(SSL* ssl, const char* hint, char* name, unsigned name_max,
                           unsigned char* key, unsigned key_max) {
  snprintf(name, name_max, "bench");
  return server_key(ssl, name, key, key_max);
}

static int open_connection(bool is_sender, const char* host, int port) {
  struct sockaddr_in address = {AF_INET, htons(port), {inet_addr(host)}};
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (is_sender) {
    require(connect(fd, (struct sockaddr*)&address, sizeof address) == 0, "connect");
  } else {
    require(bind(fd, (struct sockaddr*)&address, sizeof address) == 0, "bind");
    require(listen(fd, 1) == 0 && (fd = accept(fd, NULL, NULL)) >= 0, "accept");
  }
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  return fd;
}

static SSL* shake_hands(bool is_sender, int fd) {
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  require(SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"), "cipher");
  SSL_CTX_set_psk_client_callback(context, client_key);
  SSL_CTX_set_psk_server_callback(context, server_key);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, kReadAheadBytes);
  SSL* ssl = SSL_new(context);
  SSL_set_fd(ssl, fd);
  require((is_sender ? SSL_connect(ssl) : SSL_accept(ssl)) == 1, "handshake");
  return ssl;
}

static void send_messages(SSL* ssl, char* message, int size) {
  while (read(STDIN_FILENO, &message[size - 1], 1) == 1) {
    char answer;
    require(SSL_write(ssl, message, size) == size, "write");
    require(SSL_read(ssl, &answer, 1) == 1, "read");
    require(write(STDOUT_FILENO, &answer, 1) == 1, "print");
  }
}

static void receive_messages(SSL* ssl, char* message, int size) {
  int filled = 0;
  for (int count; (count = SSL_read(ssl, message + filled, size - filled)) > 0;) {
    filled = (filled + count) % size;
    if (filled == 0) require(SSL_write(ssl, &message[size - 1], 1) == 1, "write");
  }
}

int main(int argc, char** argv) {
  require(argc == 5, "usage: tls_stream send|receive ADDRESS PORT BYTES");
  bool is_sender = strcmp(argv[1], "send") == 0;
  int size = atoi(argv[4]);
  char* message = memset(malloc(size), 1, size);
  SSL* ssl = shake_hands(is_sender, open_connection(is_sender, argv[2], atoi(argv[3])));
  (is_sender ? send_messages : receive_messages)(ssl, message, size);
}
