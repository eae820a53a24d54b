#include "monarch/rdma/owner.h"

#include <list>

#include "monarch/base/overloaded.h"
#include "monarch/io/addresses.h"
#include "monarch/rdma/data_connection.h"

namespace monarch::rdma {
namespace {

using namespace std::chrono_literals;

constexpr Duration kDropPollInterval = 1ms;

// The asker has given up by then, and may count on nothing more being written.
void require_before(Duration deadline) {
  if (clock_reading() >= deadline) throw Error(Code::timeout, "the transfer has timed out");
}

// A transfer sees what the owner had queued on the memory's stream before it.
void await_stream(const device::Span& memory, const Check& check) {
  if (memory.gpu) await(device::Fence(*memory.gpu), check);
}

// The request server answers the messages in the proc's `kRdmaInbox`.
class RequestServer {
 public:
  explicit RequestServer(ProcState& state) : state_(state) {}

  void run() {
    for (;;) {
      std::optional<actor::Delivery> mail;
      const Instant until = drops_.empty() ? kNever : Clock::now() + kDropPollInterval;
      state_.runtime->wait(signal_of(kRdmaInbox), {until}, [&](supervision::Node& node) {
        return (mail = node.inboxes.take(kRdmaInbox)).has_value();
      });
      if (mail && mail->message.header.kind == Kind::stop) return;
      if (mail && mail->message.header.kind == Kind::request) serve(*mail);
      drops_.remove_if([this](const WaitingDrop& drop) { return answers(drop); });
    }
  }

 private:
  struct WaitingDrop {
    Port asker;
    std::uint64_t id;
    Instant deadline;
  };

  void serve(const actor::Delivery& mail) {
    const Port asker{mail.from, mail.message.header.call, {}, mail.message.header.rank};
    try {
      std::visit(Overloaded{[&](const Locate& locate) {
                              reply(asker, encode(location(mail.from, locate)));
                            },
                            [&](const RelayedCopy& relay) { reply(asker, copy(relay)); },
                            [&](const Drop& drop) {
                              state_.registry.drop(drop.id);
                              drops_.push_back({asker, drop.id, Clock::now() + kDropTimeout});
                            }},
                 decode<OwnerRequest>(mail.message.body.view()));
    } catch (const Error& error) {
      reply(asker, error.what(), Status::raised);
    }
  }

  void reply(const Port& asker, std::string_view bytes, Status status = Status::value) {
    Buffer body = state_.runtime->body_of(bytes);
    state_.runtime->lock()->outbox.reply(kRdmaInbox, asker, status, std::move(body));
  }

  bool answers(const WaitingDrop& drop) {
    if (state_.registry.is_released(drop.id)) {
      reply(drop.asker, {});
      return true;
    }
    if (Clock::now() < drop.deadline) return false;
    reply(drop.asker,
          "a process that is frozen in a transfer still holds the buffer, which will be "
          "released when that ends",
          Status::raised);
    return true;
  }

  Location location(const ProcId& asker, const Locate& locate) {
    const Settings settings = state_.settings();
    Location found{
        state_.connector->local_address(), {}, settings.ucx.has_value(), clock_reading()};
    if (state_.is_near(asker)) return found;
    const std::string address = settings.data_address.empty()
                                    ? io::address_for(locate.address, settings.host_address)
                                    : io::find_address(settings.data_address);
    found.address =
        state_.connector->listen(address, {settings.key, {}, settings.liveness_timeout});
    if (io::is_loopback(address)) found.machine = io::machine_identity();
    return found;
  }

  std::string copy(const RelayedCopy& relay) {
    const Registry::Pin pin = state_.registry.pin(relay.range, relay.writes);
    if (relay.range.size > kRelayBytesMax ||
        relay.bytes.size() != (relay.writes ? relay.range.size : 0)) {
      throw Error(Code::protocol, "a relayed transfer has the wrong size");
    }
    std::string bytes = relay.writes ? relay.bytes : std::string(relay.range.size, '\0');
    const device::Span here{bytes.data(), bytes.size(), {}};
    const Check check = [&] {
      state_.require_open();
      pin.check();
      require_before(relay.deadline);
    };
    await_stream(pin.memory(), check);
    const auto announced = relay.writes ? state_.registry.announce_write(relay.deadline) : nullptr;
    check();
    if (relay.writes) {
      device::copy(pin.memory(), here);
    } else {
      device::copy(here, pin.memory());
    }
    pin.check();
    return relay.writes ? std::string() : bytes;
  }

  ProcState& state_;
  std::list<WaitingDrop> drops_;
};

// A pipe server serves one client's data connection.
class PipeServer {
 public:
  PipeServer(ProcState& state, std::unique_ptr<bulk::Pipe> pipe)
      : state_(state), connection_(std::move(pipe)) {}

  [[noreturn]] void run() {
    for (;;)
      std::visit([this](const auto& pipe_request) { serve(pipe_request); },
                 connection_.receive_message<PipeRequest>(open_));
  }

 private:
  // A refusal leaves the connection in order.
  bool answer(const std::function<void(Grant&)>& fill) {
    Grant grant;
    try {
      fill(grant);
    } catch (const Error& error) {
      grant = {.refusal = error.what()};
      pins_.clear();
    }
    grant.clock = clock_reading();
    connection_.send_message(grant, open_);
    return grant.refusal.empty();
  }

  void serve(const UcxPairing& pair) {
    const bool paired = answer([&](Grant& grant) {
      const auto fabrics = state_.settings().ucx;
      if (!fabrics) throw Error(Code::system, "UCX is turned off there");
      connection_.ucx.emplace(*fabrics).connect(pair.ucx_address);
      grant.ucx_address = connection_.ucx->address();
    });
    char greeting = 0;
    if (paired) {
      connection_.receive({&greeting, 1, {}}, true, open_);
    } else {
      connection_.ucx.reset();
    }
  }

  void serve(const PinRequest& pin_request) {
    pins_.clear();
    writes_ = pin_request.writes;
    answer([&](Grant& grant) {
      for (const Range& range : pin_request.ranges) {
        const Registry::Pin& pin =
            pins_.emplace_back(state_.registry.pin(range, pin_request.writes));
        const device::Span& memory = pin.memory();
        await_stream(memory, [&] {
          open_();
          pin.check();
          connection_.require_open();
        });
        if (!pin_request.wants_places) continue;
        grant.places.push_back({reinterpret_cast<std::uintptr_t>(memory.data),
                                memory.gpu ? device::share(memory) : ""});
      }
    });
  }

  void serve(const StartCopy& start_copy) {
    const bool by_ucx = start_copy.route == Route::ucx;
    if (by_ucx && !connection_.ucx) throw Error(Code::protocol, "UCX was not set up");
    if (by_ucx || start_copy.route == Route::shared_memory || start_copy.route == Route::tls) {
      const Check check = [&] {
        open_();
        for (const Registry::Pin& pin : pins_) pin.check();
        require_before(start_copy.deadline);
      };
      const auto announced =
          writes_ ? state_.registry.announce_write(start_copy.deadline) : nullptr;
      for (const Registry::Pin& pin : pins_) {
        if (writes_) {
          connection_.receive(pin.memory(), by_ucx, check);
        } else {
          connection_.send(pin.memory(), by_ucx, check);
        }
      }
    }
    answer([&](Grant&) {
      for (const Registry::Pin& pin : std::exchange(pins_, {})) pin.check();
    });
  }

  ProcState& state_;
  const Check open_ = [this] { state_.require_open(); };
  std::vector<Registry::Pin> pins_;
  bool writes_ = false;
  DataConnection connection_;
};

}  // namespace

void serve_requests(ProcState& state) { RequestServer(state).run(); }

void serve_pipe(ProcState& state, std::unique_ptr<bulk::Pipe> pipe) {
  try {
    PipeServer(state, std::move(pipe)).run();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the asker sees the pipe close
  }
}

}  // namespace monarch::rdma
