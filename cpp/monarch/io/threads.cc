#include "monarch/io/threads.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <set>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::io {
namespace {

struct Withheld {
  std::mutex mutex;
  std::multiset<int> fds;
};

Withheld& withheld();

void withhold_from_child() {
  for (const int fd : withheld().fds) {
    close(fd);  // first, so that there is room for one more
    const int placeholder = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (placeholder == fd) continue;
    dup3(placeholder, fd, O_CLOEXEC);
    close(placeholder);
  }
  withheld().mutex.unlock();
}

// Never destroyed, because a process may fork while it exits.
Withheld& withheld() {
  static auto* const all = [] {
    pthread_atfork([] { withheld().mutex.lock(); }, [] { withheld().mutex.unlock(); },
                   withhold_from_child);
    return new Withheld;
  }();
  return *all;
}

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw Error(Code::system, "cannot start a thread: ", error.what());
  }
}

void ThreadGroup::start(const char* name, std::function<void()> body) {
  const std::scoped_lock lock(mutex_);
  members_.remove_if([](Member& member) {
    if (!member.ended) return false;
    member.thread.join();
    return true;
  });
  std::list<Member> one(1);
  one.front().thread =
      start_thread(name, [&member = one.front(), body = std::move(body)]() mutable {
        std::exchange(body, nullptr)();
        member.ended = true;
      });
  members_.splice(members_.end(), one);
}

void ThreadGroup::join() {
  std::unique_lock lock(mutex_);
  std::list<Member> all = std::exchange(members_, {});
  lock.unlock();
  for (Member& member : all) member.thread.join();
}

NotInherited::NotInherited(int fd) : fd_(fd) {
  const std::scoped_lock lock(withheld().mutex);
  withheld().fds.insert(fd);
}

NotInherited::~NotInherited() {
  const std::scoped_lock lock(withheld().mutex);
  withheld().fds.erase(withheld().fds.find(fd_));
}

}  // namespace monarch::io
