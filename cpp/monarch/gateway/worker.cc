#include "monarch/gateway/worker.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>

#include "monarch/base/recent.h"
#include "monarch/gateway/gateway.h"
#include "monarch/gateway/greetings.h"
#include "monarch/tls/tls_acceptor.h"

namespace monarch::gateway {
namespace {

using namespace std::chrono_literals;
using IncarnationId = std::pair<HostId, cluster::HostIncarnation>;
using Gateways = std::map<IncarnationId, std::unique_ptr<Gateway>>;

// After a message, the thread stays awake for this long, which covers the reply to a small call.
constexpr Duration kPollWindow = 150us;
// Past this many jobs, a worker takes no more.
constexpr std::size_t kJobsMax = 256;

void say(const std::string& line) { std::fprintf(stderr, "monarch worker: %s\n", line.c_str()); }

// Empty unless it is a Unix socket with a path.
std::string socket_file(const io::Fd& socket) {
  sockaddr_un address{};
  socklen_t size = sizeof address - 1;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return address.sun_family == AF_UNIX ? address.sun_path : "";
}

// Runs the loop for as long as `go_on` says, which may add and remove gateways.
void drive(io::EventLoop& loop, const Gateways& gateways, const std::function<bool()>& go_on) {
  const auto run_all_pending = [&](std::optional<bool> awake) {
    std::uint64_t activity = 0;
    for (const auto& [id, gateway] : gateways) {
      if (awake) gateway->set_awake(*awake);
      gateway->run_pending();
      activity += gateway->activity();
    }
    return activity;
  };
  std::uint64_t seen = 0;
  for (Instant awake_until; go_on();) {
    const Instant now = Clock::now();
    const bool polls = now < awake_until && transport::yield_briefly(now) != kNever;
    const bool sleeps = !polls && run_all_pending(false) == seen && go_on();
    loop.run_one(sleeps);
    const std::uint64_t activity = run_all_pending(polls ? std::nullopt : std::optional(true));
    if (std::exchange(seen, activity) != activity) awake_until = Clock::now() + kPollWindow;
  }
}

class Worker {
 public:
  Worker(io::Fd listener, const control::GatewaySetup& setup, const std::string& host_program,
         std::vector<Ending> endings)
      : setup_(setup), host_program_(host_program), socket_file_(socket_file(listener)) {
    acceptor_ = std::make_unique<tls::TlsAcceptor>(
        loop_, std::move(listener), setup.key, std::bind_front(&Worker::greet, this),
        [](const tls::TlsAcceptor::Warning& warning) {
          constexpr const char* kAdvice =
              ": copy the controller's key file to this machine, or set MONARCH_KEY_FILE";
          say(warning.is_wrong_key ? warning.text + kAdvice : warning.text);
        });
    for (Ending& ending : endings) {
      endings_.emplace_back(loop_, std::move(ending.fd))
          .when_readable(
              [this, signal = ending.preempts_by] { signal == 0 ? close({}) : preempt(signal); });
    }
  }

  void run() {
    drive(loop_, gateways_, [this] { return tidy(); });
  }

 private:
  void greet(std::unique_ptr<tls::TlsStream> stream, const std::string& bytes) {
    try {
      const auto greeting =
          decode_greeting<cluster::Greeting>(bytes, setup_.language, "a controller", "this worker");
      const IncarnationId id{greeting.job, greeting.to};
      if (greeting.may_open && !gateways_.contains(id) && ended_.find(id) == nullptr)
        open(greeting);
      if (const auto* gateway = find(gateways_, id)) {
        return (*gateway)->admit(greeting, std::move(stream));
      }
    } catch (const Error& error) {
      say(text("refused a job: ", error.what()));
    }
    stream->write_greeting(encode_greeting(setup_.language, cluster::Answer{}));
    stream->flush();
  }

  void open(const cluster::Greeting& greeting) {
    if (preempted_) throw Error(Code::system, "it is about to exit");
    if (gateways_.size() >= kJobsMax) throw Error(Code::system, "it serves ", kJobsMax, " already");
    if (greeting.to.host == 0 || greeting.to.host >= kHostsMax ||
        !is_sane(greeting.liveness_timeout)) {
      throw Error(Code::protocol, "its greeting is invalid");
    }
    io::Fd agent = start_agent(host_program_, host_at(greeting.job, greeting.to.host)).first;
    auto gateway = std::make_unique<Gateway>(
        loop_, Gateway::Place{greeting.job, greeting.to, greeting.liveness_timeout}, setup_,
        std::move(agent));
    gateways_.emplace(IncarnationId{greeting.job, greeting.to}, std::move(gateway));
  }

  // False when there is nothing left to do.
  bool tidy() {
    std::optional<HostId> retired_by;
    std::erase_if(gateways_, [&](const auto& entry) {
      Gateway& gateway = *entry.second;
      if (!gateway.finished()) return false;
      if (gateway.retires()) retired_by = entry.first.first;
      ended_.remember(entry.first, true);
      const Failure& why = *gateway.departure();
      if (why.cause != Cause::stopped) say("ended the procs of a job: " + why.report);
      return true;
    });
    if (retired_by || (preempted_ && gateways_.empty())) close(retired_by);
    return acceptor_ || !gateways_.empty();
  }

  // It goes on listening, so that links can resume meanwhile.
  void preempt(int signal) {
    preempted_ = true;
    for (const auto& [id, gateway] : gateways_) gateway->preempt(signal);
  }

  void close(std::optional<HostId> by_job) {
    // While it still listens, no other worker can have taken the name.
    if (acceptor_ && !socket_file_.empty()) unlink(socket_file_.c_str());
    acceptor_.reset();
    for (const auto& [id, gateway] : gateways_) {
      gateway->report_own_exit(by_job ? "has ended: a controller shut its worker down"
                                      : "has ended: its worker was told to exit",
                               id.first == by_job);
    }
  }

  const control::GatewaySetup& setup_;
  const std::string& host_program_;
  const std::string socket_file_;
  io::EventLoop loop_;
  Gateways gateways_;
  Recent<IncarnationId, bool> ended_;
  std::unique_ptr<tls::TlsAcceptor> acceptor_;
  std::vector<io::Watch> endings_;
  bool preempted_ = false;
};

}  // namespace

void run_gateway(io::Fd control) {
  const control::Welcome welcome = read_welcome(control).first;
  const auto setup = decode<control::GatewaySetup>(welcome.setup);
  io::EventLoop loop;
  Gateways gateways;
  const auto& gateway = gateways[{}] =
      std::make_unique<Gateway>(loop, Gateway::Place{welcome.proc.host}, setup, std::move(control));
  drive(loop, gateways, [&] { return !gateway->finished(); });
}

void run_worker(io::Fd listener, const control::GatewaySetup& setup,
                const std::string& host_program, std::vector<Ending> endings) {
  Worker(std::move(listener), setup, host_program, std::move(endings)).run();
}

}  // namespace monarch::gateway
