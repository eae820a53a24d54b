#include "monarch/host/launcher.h"

#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "monarch/host/reports.h"
#include "monarch/io/binding.h"
#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch::host {
namespace {

io::Fd child_signal_descriptor() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  return io::Fd(or_throw(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "open a signalfd"));
}

}  // namespace

Launcher::Launcher(io::EventLoop& loop, Listener& listener)
    : loop_(loop), listener_(listener), child_signals_(loop, child_signal_descriptor()) {
  reap_children();
}

void Launcher::launch(const ProcId& proc, const control::Command& command,
                      std::vector<io::Fd> fds) {
  if (command.is_template) {
    Template& source = template_for(command);
    source.connection->send({"", std::move(fds)});
    source.waiting.push_back(proc);
    return;
  }
  const io::ScopedBinding binding(command.binding);
  const pid_t pid = io::start_process(command, fds.at(0), fds.at(1), fds.at(2));
  procs_[pid] = proc;
  listener_.started(proc, pid);
}

void Launcher::kill(const ProcId& proc) {
  for (const auto& [pid, running] : procs_) {
    if (running == proc) ::kill(pid, SIGKILL);
  }
  for (Template& source : templates_) {
    if (std::ranges::count(source.waiting, proc) == 0) continue;
    unwanted_.insert(proc);
    // It may be stuck in an import. If others wait for it too, they have their own deadlines.
    if (std::ranges::all_of(source.waiting,
                            [&](const ProcId& id) { return unwanted_.contains(id); })) {
      retire(source);
    }
  }
}

Launcher::Template& Launcher::template_for(const control::Command& command) {
  std::string key = encode(command);
  const auto found = std::ranges::find(templates_, key, &Template::key);
  if (found != templates_.end()) {
    templates_.splice(templates_.begin(), templates_, found);
    return *found;
  }
  std::size_t kept = 1;
  templates_.remove_if([&](const Template& old) {
    return ++kept > kTemplatesMax && old.waiting.empty() && ::kill(old.pid, SIGKILL) == 0;
  });
  auto [ours, theirs] = io::socket_pair();
  const pid_t pid = io::start_process(command, theirs);
  Template& source = templates_.emplace_front(Template{.key = std::move(key), .pid = pid});
  source.connection = std::make_unique<io::Connection>(loop_, std::move(ours),
                                                       [this, &source] { read_template(source); });
  return source;
}

void Launcher::read_template(Template& source) {
  while (const auto packet = source.connection->receive()) {
    control::Forked forked;
    try {
      if (source.waiting.empty()) throw Error(Code::protocol, "an answer to no request");
      forked = decode<control::Forked>(packet->bytes);
    } catch (const Error&) {
      return retire(source);
    }
    const ProcId proc = source.waiting.front();
    source.waiting.pop_front();
    const bool unwanted = unwanted_.erase(proc) != 0;
    if (forked.pid == 0) {
      listener_.not_started(proc, forked.error);
      continue;
    }
    procs_[forked.pid] = proc;
    listener_.started(proc, forked.pid);
    if (unwanted) ::kill(forked.pid, SIGKILL);
  }
}

// It stays listed, under no key, until it is reaped.
void Launcher::retire(Template& source) {
  source.key.clear();
  ::kill(source.pid, SIGKILL);
}

void Launcher::drop_template(Template& source, const std::string& reason) {
  const auto waiting = std::move(source.waiting);
  templates_.remove_if([&](const Template& other) { return &other == &source; });
  for (const ProcId& proc : waiting) {
    unwanted_.erase(proc);
    listener_.not_started(proc, reason);
  }
}

// A forked proc becomes our child only after its pid has been written to the template's socket. So
// reading those sockets after seeing a child tells for certain whether it is a proc.
void Launcher::reap_children() {
  signalfd_siginfo ignored{};
  while (read(child_signals_.fd(), &ignored, sizeof ignored) > 0) {
  }
  child_signals_.when_readable([this] { reap_children(); });

  std::vector<std::pair<ProcId, int>> exits;
  bool any = false;
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0; any = true) {
    if (!procs_.contains(pid)) {
      for (Template& source : templates_) read_template(source);
    }
    if (const auto entry = procs_.extract(pid)) exits.emplace_back(entry.mapped(), status);
    const auto source = std::ranges::find(templates_, pid, &Template::pid);
    if (source != templates_.end()) {
      drop_template(*source, "its interpreter " + describe_exit(status));
    }
  }
  if (any) end_strays();
  for (const auto& [proc, how] : exits) listener_.exited(proc, how);
}

void Launcher::end_strays() {
  io::end_descendants([this](pid_t child) {
    if (procs_.contains(child)) return true;
    for (Template& source : templates_) read_template(source);
    return procs_.contains(child) || std::ranges::count(templates_, child, &Template::pid) != 0;
  });
}

}  // namespace monarch::host
