#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

namespace monarch::io {

/// An `Fd` owns a file descriptor. All of ours are closed on exec. The functions below throw
/// `Error`.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }
  Fd duplicate() const { return copy_of(fd_); }
  static Fd copy_of(int fd);

 private:
  int fd_ = -1;
};

/// The end to read, which never blocks, and the end to write.
std::pair<Fd, Fd> make_pipe();
std::pair<Fd, Fd> socket_pair();
/// Abstract Unix sockets leave no file behind, but have no permissions either, so both ends check
/// that the other belongs to this user. `accept_local` is empty if nobody acceptable is waiting.
Fd listen_local(const std::string& name);
Fd accept_local(int listener);
Fd connect_local(const std::string& name);

/// A descriptor that is readable from `raise_event` to `clear_event`.
Fd make_event();
void raise_event(const Fd& event);
void clear_event(const Fd& event);

/// Anonymous shared memory, which ends with its last descriptor and mapping.
Fd make_memory(const char* name, std::size_t size);
/// Returns the pages to the system, whoever still maps them.
void discard_memory(const Fd& memory, std::size_t size);

/// A mapping owns the address range at which shared memory is mapped.
class Mapping {
 public:
  enum class Mode : std::uint8_t { shared, copy_on_write };

  /// Maps all of `memory`. Throws if that is less than `size_min`.
  Mapping(const Fd& memory, std::size_t size_min, Mode mode = Mode::shared);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  char* data() const { return data_; }
  std::size_t size() const { return size_; }
  /// Makes pages resident in one step, which is faster than a fault for each.
  void populate(std::size_t offset, std::size_t size) const;

 private:
  char* data_;
  std::size_t size_;
};

}  // namespace monarch::io
