#include "monarch/gateway/gateway.h"

#include <algorithm>
#include <filesystem>

#include "monarch/gateway/greetings.h"
#include "monarch/io/addresses.h"
#include "monarch/io/process.h"

namespace monarch::gateway {
namespace {

// A larger segment's pages are touched as its bytes arrive, so that beats are not held up.
constexpr std::size_t kPopulatedBytesMax = 128U << 20U;

// An agent kills its procs 2 s after its socket has closed.
constexpr Duration kAgentExitTimeout = std::chrono::seconds(3);

// The agent proxy's own calls count up from 1.
constexpr CallId kPreemption{UINT64_MAX};

std::string_view variable_name(std::string_view entry) { return entry.substr(0, entry.find('=')); }

// Makes a command from another host into one for this.
void localise(control::Command& command, const control::Command& own) {
  if (command.program.empty()) command.program = own.program;
  if (command.directory.empty()) command.directory = own.directory;
  for (std::size_t i = 0; i < std::min(command.arguments.size(), own.arguments.size()); ++i) {
    if (command.arguments[i].empty()) command.arguments[i] = own.arguments[i];
  }
  std::map<std::string_view, std::string_view> variables;
  for (const auto* list : {&own.environment, &std::as_const(command.environment)}) {
    for (const std::string& entry : *list) variables[variable_name(entry)] = entry;
  }
  std::vector<std::string> environment;
  environment.reserve(variables.size());
  for (const auto& [name, entry] : variables) environment.emplace_back(entry);
  command.environment = std::move(environment);
}

}  // namespace

Gateway::Gateway(io::EventLoop& loop, const Place& place, const control::GatewaySetup& setup,
                 io::Fd agent)
    : loop_(loop),
      self_(gateway_of(host_at(place.job, place.incarnation.host))),
      setup_(setup),
      ticker_(loop, [this] { protocol_.tick(); }),
      trimmer_(loop, [this] { trim_pool(); }),
      agents_(
          loop, std::bind_front(&Gateway::on_agent_message, this),
          [this](HostId host, const std::string& /*failure*/) { lose_agent(host); }, [](Signal) {}),
      network_(loop, self_, *this),
      keys_{{0, setup.key}},
      protocol_(*this, place.job, place.incarnation, place.liveness_timeout) {
  std::vector<io::Fd> with_hello;
  if (place.incarnation.host != 0) {
    auto [ours, theirs] = io::socket_pair();
    output_.emplace(loop, std::move(ours), [this] { read_output(); });
    with_hello.push_back(std::move(theirs));
  }
  agents_.add(self_.host, std::move(agent), std::move(with_hello));
  set_awake(false);
}

void Gateway::run_pending() {
  network_.drain();
  for (; !losses_.empty(); losses_.pop_front()) {
    const auto& [proc, why] = losses_.front();
    network_.drop(proc);
    if (why.restarting) agents_.send_if_connected(proc.host, control::Heard{proc});
    protocol_.proc_lost(proc, why);
  }
  if (may_leave_ && !departure_) report_own_exit("has ended: its worker was told to exit", false);
  if (output_paused_ && protocol_.agent_proxy().wants_output()) read_output();
  protocol_.run_pending();
  if (departure_) agents_.close_all();
}

// The procs end first, so that none runs beside its replacement. To the rest of the job they are
// lost with their host, so nothing that they say meanwhile is passed on.
void Gateway::report_own_exit(const std::string& what, bool expected) {
  if (exit_timer_) return;
  const bool has_procs = protocol_.agent_proxy().has_procs();
  exit_timer_.emplace(loop_, [this, what, harmless = expected && !has_procs] {
    protocol_.neighbours().report_own_exit(io::host_name(), harmless ? Cause::stopped : Cause::died,
                                           what);
    protocol_.end({.report = what});
  });
  exit_timer_->fire_by(now() + (has_procs ? kAgentExitTimeout + grace_ : Duration(0)));
  if (has_procs) protocol_.neighbours().give_notice();
  agents_.close_all();
}

void Gateway::preempt(int signal) {
  agents_.send_if_connected(self_.host, control::Preempt{kPreemption, signal});
}

void Gateway::set_awake(bool awake) {
  network_.doorbell().set_attention(awake ? transport::Doorbell::Attention::awake
                                          : transport::Doorbell::Attention::asleep);
}

Buffer Gateway::allocate(std::size_t size) {
  if (size < transport::SegmentPool::kBytesMin) return Buffer::allocate(size);
  auto pooled = network_.pool().allocate(size, Limits().segment_pool_bytes, now());
  if (!pooled) return Buffer::allocate(size);
  trimmer_.fire_by(now() + transport::SegmentPool::kIdleTimeout);
  if (pooled->untouched && size <= kPopulatedBytesMax) pooled->untouched->populate(0, size);
  return std::move(pooled->buffer);
}

void Gateway::trim_pool() {
  if (network_.trim(now())) trimmer_.fire_by(now() + (transport::SegmentPool::kIdleTimeout / 2));
}

void Gateway::dial(const cluster::LinkId& link, const std::string& address,
                   const cluster::Greeting& greeting, Duration timeout) {
  const Key& key = std::prev(keys_.upper_bound(link.peer.host))->second;
  wires_[link] = {std::make_unique<tls::Dial>(loop_, address, key,
                                              encode_greeting(setup_.language, greeting), timeout,
                                              std::bind_front(&Gateway::dialled, this, link))};
}

void Gateway::dialled(const cluster::LinkId& dialled_link, tls::Dial::Result result) {
  using cluster::DialError;
  const cluster::LinkId link = dialled_link;  // that one ends with the dial
  wires_.erase(link);
  if (!result.stream) {
    const bool lasting = result.dial_error == tls::Dial::DialError::wrong_key;
    return protocol_.neighbours().dial_failed(
        link, lasting ? DialError::incompatible : DialError::unreachable, result.reason);
  }
  cluster::Answer answer;
  try {
    answer = decode_greeting<cluster::Answer>(result.answer, setup_.language, "the worker",
                                              "the controller");
  } catch (const Error& error) {
    return protocol_.neighbours().dial_failed(link, DialError::incompatible, error.what());
  }
  start(link, std::move(result.stream));
  protocol_.neighbours().answered(link, answer);
}

void Gateway::admit(const cluster::Greeting& greeting, std::unique_ptr<tls::TlsStream> stream) {
  if (address_.empty()) address_ = io::address_of_socket(stream->fd());
  cluster::Answer answer = protocol_.neighbours().admit(greeting);
  answer.host_name = io::host_name();
  stream->write_greeting(encode_greeting(setup_.language, answer));
  stream->flush();
  if (answer.admission == cluster::Admission::admitted)
    start({greeting.from, false}, std::move(stream));
}

void Gateway::start(const cluster::LinkId& link, std::unique_ptr<tls::TlsStream> opened) {
  opened->start(
      {[this, link](std::string_view bytes) { protocol_.neighbours().receive(link, bytes); },
       [this, link] { protocol_.neighbours().has_room(link); },
       [this, link](const std::string& reason) {
         protocol_.neighbours().disconnected(link, reason);
         wires_.erase(link);
       }});
  wires_[link] = {nullptr, std::move(opened)};
}

void Gateway::hand_over(const ProcId& to, Message message) {
  if (!departure_ && !exit_timer_) network_.send(to, std::move(message));
}

void Gateway::tell_agent(control::ToAgent request) {
  if (auto* spawn = std::get_if<control::SpawnProcs>(&request)) {
    for (control::Command& command : spawn->commands) {
      if (!address_.empty())
        command.environment.push_back(text(io::kHostAddressVariable, "=", address_));
      localise(command, setup_.command);
    }
    grace_ = std::max(grace_, spawn->limits.preemption_grace);
    std::string& logs = spawn->output.directory;
    if (!logs.empty()) logs = std::filesystem::path(setup_.command.directory) / logs;
  }
  agents_.send_if_connected(self_.host, request);
}

// When its socket closes, the agent gives the procs a moment to clean up. Those of a host that was
// cut off get none, since replacements may be at work.
void Gateway::leave(const Failure& why) {
  departure_ = why;
  if (why.cause != Cause::stopped) agents_.send_if_connected(self_.host, control::Lease{});
}

void Gateway::deliver(const ProcId& from, Message message) {
  if (!exit_timer_) protocol_.receive(from, std::move(message));
}

void Gateway::dial(const ProcId& to, std::vector<io::Fd> link) {
  agents_.send(to.host, control::Dial{self_, to}, std::move(link));
}

void Gateway::broken(const ProcId& peer, const std::string& reason) {
  if (peer.host == self_.host && peer.mesh != kControllerMesh) {
    return agents_.send_if_connected(
        peer.host, control::EndProc{peer, "its gateway lost the link to it: " + reason});
  }
  losses_.push_back({peer,
                     {.cause = Cause::died,
                      .report = text("the proc cannot be reached: ", reason),
                      .summary = "could not be reached"}});
}

void Gateway::on_agent_message(control::FromAgent news, std::vector<io::Fd> fds) {
  if (const auto* dialled = std::get_if<control::Dial>(&news)) {
    network_.accept(dialled->from, std::move(fds));
  } else if (const auto* lost = std::get_if<control::Lost>(&news)) {
    losses_.insert(losses_.end(), lost->losses.begin(), lost->losses.end());
  } else if (const auto* done = std::get_if<control::Done>(&news)) {
    may_leave_ |= done->call == kPreemption;
    protocol_.agent_proxy().agent_done(done->call, done->body);
  } else {
    protocol_.end({.report = "the controller has ended"});
  }
  // Before the next packet, which may be the dial of a replacement.
  if (!losses_.empty() && !departure_ && !may_leave_) run_pending();
}

void Gateway::lose_agent(HostId host) {
  const Failure why{.cause = Cause::died, .report = "its host agent ended"};
  if (host == self_.host) {
    protocol_.neighbours().report_own_exit(
        io::host_name(), why.cause,
        "has lost its agent, and its procs with it (its worker's output may say why)");
    return protocol_.end(why);
  }
  for (const ProcId& guest : network_.drop_all(host)) protocol_.proc_lost(guest, why);
}

void Gateway::read_output() {
  while (!(output_paused_ = !protocol_.agent_proxy().wants_output())) {
    const auto packet = output_->receive();
    if (exit_timer_ && output_->closed()) exit_timer_->fire_by(now());
    if (!packet) return;
    protocol_.agent_proxy().take_output(decode<control::Output>(packet->bytes));
  }
}

}  // namespace monarch::gateway
