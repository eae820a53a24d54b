#include "monarch/io/fd.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "monarch/base/error.h"

namespace monarch::io {
namespace {

// Linux 5.14's MADV_POPULATE_WRITE, which older C libraries do not name.
constexpr int kPopulateWrite = 23;

template <class Action>
Fd local_socket(const std::string& name, const char* verb, Action action) {
  Fd fd(or_throw(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket"));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  or_throw(action(fd.get(), reinterpret_cast<const sockaddr*>(&address),
                  static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)),
           verb, " @", name);
  return fd;
}

bool peer_is_this_user(const Fd& fd) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(fd.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

Fd Fd::copy_of(int fd) {
  return Fd(or_throw(fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
}

std::pair<Fd, Fd> make_pipe() {
  std::array<int, 2> fds{};
  or_throw(pipe2(fds.data(), O_CLOEXEC), "open a pipe");
  fcntl(fds[0], F_SETFL, O_NONBLOCK);
  return {Fd(fds[0]), Fd(fds[1])};
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> fds{};
  or_throw(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()), "open a socket pair");
  return {Fd(fds[0]), Fd(fds[1])};
}

Fd listen_local(const std::string& name) {
  Fd fd = local_socket(name, "bind", bind);
  or_throw(listen(fd.get(), SOMAXCONN), "listen on @", name);
  return fd;
}

Fd accept_local(int listener) {
  Fd fd(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
  return fd && peer_is_this_user(fd) ? std::move(fd) : Fd();
}

Fd connect_local(const std::string& name) {
  Fd fd = local_socket(name, "connect to", connect);
  if (!peer_is_this_user(fd)) throw Error(Code::system, "@", name, " belongs to another user");
  return fd;
}

Fd make_event() { return Fd(or_throw(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an eventfd")); }

void raise_event(const Fd& event) { eventfd_write(event.get(), 1); }

void clear_event(const Fd& event) {
  eventfd_t count = 0;
  eventfd_read(event.get(), &count);
}

Fd make_memory(const char* name, std::size_t size) {
  Fd fd(or_throw(memfd_create(name, MFD_CLOEXEC), "create shared memory"));
  or_throw(ftruncate(fd.get(), static_cast<off_t>(size)), "size shared memory");
  return fd;
}

void discard_memory(const Fd& memory, std::size_t size) {
  fallocate(memory.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size));
}

Mapping::Mapping(const Fd& memory, std::size_t size_min, Mode mode) {
  struct stat status{};
  or_throw(fstat(memory.get(), &status), "inspect shared memory");
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ < size_min) throw Error(Code::protocol, "shared memory is smaller than announced");
  void* data = mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                    mode == Mode::shared ? MAP_SHARED : MAP_PRIVATE, memory.get(), 0);
  or_throw(data == MAP_FAILED ? -1 : 0, "map ", size_, " bytes of shared memory");
  data_ = static_cast<char*>(data);
}

Mapping::~Mapping() { munmap(data_, size_); }

void Mapping::populate(std::size_t offset, std::size_t size) const {
  madvise(data_ + offset, size, kPopulateWrite);
}

}  // namespace monarch::io
