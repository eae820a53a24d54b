#include "monarch/mesh/ticket.h"

#include <algorithm>

#include "monarch/wire/codec.h"

namespace monarch {

Channel::Channel(std::shared_ptr<Runtime> runtime, bool once)
    : runtime_(std::move(runtime)),
      inbox_(runtime_->lock()->context.ids.next<InboxId>()),
      once_(once) {
  runtime_->lock()->inboxes.open(inbox_);
}

Channel::~Channel() {
  if (runtime_->was_forked()) return;
  runtime_->lock()->inboxes.close(inbox_, {.report = "the channel's receiver no longer exists"});
}

Ticket::Ticket(std::shared_ptr<Runtime> runtime, std::shared_ptr<actor::Call> call)
    : runtime_(std::move(runtime)), call_(std::move(call)) {}

Ticket::Ticket(std::shared_ptr<Channel> channel)
    : runtime_(channel->runtime_),
      call_(std::make_shared<actor::Call>()),
      channel_(std::move(channel)) {}

Ticket Ticket::for_replies(std::size_t count) const {
  Ticket partial = *this;
  partial.needed_ = count;
  return partial;
}

bool Ticket::is_ready(supervision::Node& node) const {
  if (call_->done || call_->replied() >= needed_) return true;
  auto mail = channel_ ? node.inboxes.take(channel_->inbox_) : std::nullopt;
  if (!mail) return false;
  Message& message = mail->message;
  if (message.header.kind == Kind::request) {
    call_->replies.push_back({message.header.rank, message.header.status, std::move(message.body)});
    if (channel_->once_) {
      node.inboxes.close(channel_->inbox_, {.report = "the channel was opened for one message"});
    }
  } else {
    call_->failure = std::make_unique<Failure>(decode<Failure>(message.route));
  }
  call_->done = true;
  return true;
}

bool Ticket::ready() const { return is_ready(*runtime_->lock()); }

bool Ticket::poll() const {
  return runtime_->poll(signal(), [this](supervision::Node& node) { return is_ready(node); });
}

bool Ticket::wait(const WaitOptions& wait_options) const {
  const auto ready = [this](supervision::Node& node) {
    const bool is_done = is_ready(node);
    call_->awaited = !is_done;
    return is_done;
  };
  if (runtime_->wait(signal(), wait_options, ready)) return true;
  set_awaited(false);
  return false;
}

void Ticket::set_awaited(bool awaited) const {
  const auto node = runtime_->lock();
  call_->awaited = awaited;
}

std::vector<actor::Reply> Ticket::replies_so_far() const {
  const auto node = runtime_->lock();
  return call_->replies;
}

Signal Ticket::signal() const {
  return channel_ ? signal_of(channel_->inbox_) : signal_of(call_->id);
}

void Ticket::watch(const std::shared_ptr<Watcher>& watcher) const {
  runtime_->watch(signal(), watcher);
  // An ended call signals no more, so the request would stay for ever.
  if (const auto node = runtime_->lock(); call_->done) node->context.environment.notify(signal());
}

bool Ticket::cancel() const {
  const auto node = runtime_->lock();
  if (call_->done || call_->replied() >= needed_) return false;
  if (!channel_) return node->outbox.cancel(call_->id);
  call_->done = call_->cancelled = true;
  node->context.environment.notify(signal());
  return true;
}

std::string Ticket::explain_delay() const {
  constexpr Duration kAnswerTimeout = std::chrono::milliseconds(500);
  const auto [members, positions] = runtime_->lock()->outbox.unanswered(call_->id);
  if (positions.empty()) return {};
  const auto first = std::make_shared<Members>(Members::only(members->at(positions.first())));
  const Ticket probe(runtime_, runtime_->lock()->outbox.call(actor::Recipients::all(first),
                                                             {.header = {.kind = Kind::probe}}));
  std::string state = "its proc does not answer: it is frozen, or has yet to start or restart";
  if (probe.wait({Clock::now() + kAnswerTimeout}) || !probe.cancel()) {
    state = probe.failure() != nullptr ? probe.failure()->report : probe.reply().body.view();
  }
  if (members->count() == 1) return state;
  return text(positions.count(), " of ", members->count(), " have not answered. The first is ",
              Point(positions.first(), members->view.extent()).to_string(), ": ", state);
}

// While a call is not done, other threads may add to its replies.
bool Ticket::has_replies() const {
  if (needed_ == kAll) return false;
  const auto node = runtime_->lock();
  return call_->replied() >= needed_;
}

actor::Reply Ticket::reply() const {
  if (needed_ == kAll) return call_->replies.back();
  const auto node = runtime_->lock();
  actor::Reply one =
      *(std::ranges::lower_bound(call_->replies, needed_, {}, &actor::Reply::earlier) - 1);
  if (one.count == 1) return one;
  one.rank += static_cast<std::uint32_t>(needed_ - 1 - one.earlier);
  one.body = Buffer::copy_of(one.body.view());
  one.count = 1;
  return one;
}

}  // namespace monarch
