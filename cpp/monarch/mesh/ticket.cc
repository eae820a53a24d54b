#include "monarch/mesh/ticket.h"

#include "monarch/wire/codec.h"

namespace monarch {

Channel::Channel(std::shared_ptr<Runtime> runtime, bool once)
    : runtime_(std::move(runtime)), inbox_(runtime_->lock()->around.ids.next<InboxId>()), once_(once) {
  runtime_->lock()->inboxes.open(inbox_);
}

Channel::~Channel() {
  if (runtime_->was_forked()) return;
  runtime_->lock()->inboxes.close(inbox_, {.report = "the channel's receiver no longer exists"});
}

Ticket::Ticket(std::shared_ptr<Runtime> runtime, std::shared_ptr<Call> call)
    : runtime_(std::move(runtime)), call_(std::move(call)) {}

Ticket::Ticket(std::shared_ptr<Channel> channel)
    : runtime_(channel->runtime_), call_(std::make_shared<Call>()), channel_(std::move(channel)) {}

Ticket Ticket::for_replies(std::size_t count) const {
  Ticket partial = *this;
  partial.needed_ = count;
  return partial;
}

bool Ticket::is_ready(Node& node) const {
  if (call_->done || call_->replies.size() >= needed_) return true;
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
  return runtime_->poll(signal(), [this](Node& node) { return is_ready(node); });
}

bool Ticket::wait(const Patience& patience) const {
  return runtime_->wait(signal(), patience, [this](Node& node) { return is_ready(node); });
}

Signal Ticket::signal() const {
  return channel_ ? signal_of(channel_->inbox_) : signal_of(call_->id);
}

bool Ticket::cancel() const {
  const auto node = runtime_->lock();
  if (call_->done || call_->replies.size() >= needed_) return false;
  if (!channel_) return node->outbox.cancel(call_->id);
  call_->done = call_->cancelled = true;
  node->around.environment.notify(signal());
  return true;
}

// While a call is not done, other threads may add to its replies.
bool Ticket::has_replies() const {
  if (needed_ == kAll) return false;
  const auto node = runtime_->lock();
  return call_->replies.size() >= needed_;
}

Reply Ticket::reply() const {
  if (needed_ == kAll) return call_->replies.back();
  const auto node = runtime_->lock();
  return call_->replies.at(needed_ - 1);
}

}  // namespace monarch
