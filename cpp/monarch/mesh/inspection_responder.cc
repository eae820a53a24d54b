#include "monarch/mesh/inspection_responder.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "monarch/telemetry/status_provider.h"
#include "monarch/wire/codec.h"

namespace monarch {

int InspectionResponder::introduce_program(int signal) {
  dump_signal_ = signal;
  dump_ = io::make_memory("monarch-stacks", 0);
  return dump_.get();
}

void InspectionResponder::name_thread(std::string name) {
  if (name.empty()) {
    thread_names_.erase(pthread_self());
  } else {
    thread_names_[pthread_self()] = std::move(name);
  }
}

void InspectionResponder::ask(const control::Inspect& request) {
  if (dump_signal_ == 0 || request.question.empty()) return answer(request.call, false, {});
  const Instant deadline = Clock::now() + kProgramTimeout;
  asked_[request.call] = {deadline, request.wants_stacks};
  timer_.fire_by(deadline);
  node_.inboxes.add_notice(
      kRootInbox,
      {node_.context.self, {{.kind = Kind::question, .call = request.call}, request.question}});
}

void InspectionResponder::program_answered(CallId call, std::string answer) {
  if (asked_.erase(call) != 0) this->answer(call, false, std::move(answer));
}

void InspectionResponder::tick() {
  const Instant now = Clock::now();
  std::erase_if(asked_, [&](const auto& entry) {
    const auto& [call, asked] = entry;
    if (asked.deadline > now) {
      timer_.fire_by(asked.deadline);
      return false;
    }
    node_.inboxes.withdraw_question(call);
    answer(call, true, asked.wants_stacks ? dump_stacks() : "");
    return true;
  });
}

void InspectionResponder::answer(CallId call, bool is_silent, std::string data) {
  using telemetry::Json;
  std::vector<Json> threads;
  threads.reserve(thread_names_.size());
  for (const auto& [id, name] : thread_names_) {
    threads.push_back(Json().set("id", id).set("name", name));
  }
  const Json inside = Json()
                          .set("silent", is_silent)
                          .set("threads", threads)
                          .set("actors", node_.inboxes.report())
                          .set("failures", node_.inboxes.report_failures())
                          .set("waits", node_.outbox.report())
                          .set("groups", telemetry::StatusProvider::describe_all());
  node_.context.environment.tell_agent(control::Done{
      call,
      encode(control::InspectionResult{node_.context.self, {}, inside.text(), std::move(data)})});
}

// The handler follows pointers that running threads are changing, and so may crash. It gets a copy
// of the process, which the program does not hear of: no fork handler runs, and no SIGCHLD comes.
std::string InspectionResponder::dump_stacks() const {
  if (lseek(dump_.get(), 0, SEEK_SET) != 0) return {};
  const auto copy = static_cast<pid_t>(syscall(SYS_clone, 0, 0, 0, 0, 0));
  if (copy == 0) {
    sigset_t some;
    sigemptyset(&some);
    sigaddset(&some, dump_signal_);
    for (const int ending : {SIGSEGV, SIGBUS, SIGABRT, SIGALRM}) {
      std::signal(ending, [](int) { _exit(1); });
      sigaddset(&some, ending);
    }
    pthread_sigmask(SIG_UNBLOCK, &some, nullptr);
    alarm(1);
    kill(getpid(), dump_signal_);
    _exit(0);
  }
  if (copy == -1 || TEMP_FAILURE_RETRY(waitpid(copy, nullptr, __WALL)) == -1) return {};
  std::string text(std::max<off_t>(lseek(dump_.get(), 0, SEEK_CUR), 0), '\0');
  text.resize(std::max<ssize_t>(pread(dump_.get(), text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace monarch
