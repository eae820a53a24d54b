#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "monarch/io/connection.h"
#include "monarch/wire/control.h"

namespace monarch::host {

/// The launcher owns the agent's children: it starts them, fresh or from warm templates, reaps
/// them, and ends the strays that they leave behind. The process must have adopted orphans and
/// blocked SIGCHLD.
class Launcher {
 public:
  /// Past this many, the idle template that was used longest ago is dropped.
  static constexpr std::size_t kTemplatesMax = 4;

  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void started(const ProcId& proc, pid_t pid) = 0;
    virtual void not_started(const ProcId& proc, const std::string& reason) = 0;
    /// It has been reaped, and so have its descendants. `status` is as from `wait`.
    virtual void exited(const ProcId& proc, int status) = 0;
  };

  Launcher(io::EventLoop& loop, Listener& listener);

  /// `fds` are the proc's control socket, stdout and stderr. Throws `Error` if it cannot begin.
  void launch(const ProcId& proc, const control::Command& command, std::vector<io::Fd> fds);
  /// Ends `proc` at once, even if its template has not got to it yet.
  void kill(const ProcId& proc);

 private:
  struct Template {
    std::string key;
    pid_t pid = 0;
    std::unique_ptr<io::Connection> connection;
    std::deque<ProcId> waiting;
  };

  Template& template_for(const control::Command& command);
  void read_template(Template& source);
  static void retire(Template& source);
  void drop_template(Template& source, const std::string& reason);
  void reap_children();
  void end_strays();

  io::EventLoop& loop_;
  Listener& listener_;
  io::Watch child_signals_;
  std::list<Template> templates_;  // the most recently used first
  std::map<pid_t, ProcId> procs_;
  std::set<ProcId> unwanted_;
};

}  // namespace monarch::host
