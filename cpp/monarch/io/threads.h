#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace monarch::io {

/// Starts a thread that takes no signals, which are for the program's own threads. `name` has at
/// most 15 characters. Throws `Error` if the system has no thread to give.
std::thread start_thread(const char* name, std::function<void()> body);

/// A thread group owns threads that start and end at any time. Any thread may use it.
class ThreadGroup {
 public:
  ~ThreadGroup() { join(); }

  void start(const char* name, std::function<void()> body);
  /// Waits for all of them. None of them may call it.
  void join();

 private:
  struct Member {
    std::thread thread;
    std::atomic<bool> ended = false;
  };

  std::mutex mutex_;
  std::list<Member> members_;
};

/// This keeps a descriptor from forked children: while it lives, a forked child gets /dev/null in
/// place of `fd`. Otherwise a child, such as a data loader's, would keep a socket open and so hide
/// its parent's death from the peer.
class NotInherited {
 public:
  explicit NotInherited(int fd);
  NotInherited(const NotInherited&) = delete;
  NotInherited& operator=(const NotInherited&) = delete;
  ~NotInherited();

 private:
  int fd_;
};

}  // namespace monarch::io
