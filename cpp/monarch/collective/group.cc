#include "monarch/collective/group.h"

#include "monarch/collective/algorithms.h"

namespace monarch::collective {
namespace {

constexpr Duration kInterruptInterval = std::chrono::milliseconds(100);
// A rank may exit without a message when its last collective is done, just before that of the
// others.
constexpr Duration kExitGrace = std::chrono::seconds(1);

int checked(int rank, int ranks) {
  if (rank >= 0 && rank < ranks) return rank;
  throw Error(Code::invalid_argument, "a group of ", ranks, " has no rank ", rank);
}

}  // namespace

Group::Group(int rank, int ranks, Duration timeout)
    : peers_(checked(rank, ranks), std::max(ranks, 0)), timeout_(timeout) {}

Group::~Group() { close(); }

void Group::require_open() const {
  if (closing_) throw Error(Code::unreachable, "the group was aborted while it formed");
}

std::string Group::listen(const std::string& address, const bulk::Network& network) {
  const std::scoped_lock lock(mutex_);
  require_open();
  return peers_.connector().listen(address, network);
}

void Group::join(std::vector<Member> members, const bulk::Network& network) {
  const std::scoped_lock lock(mutex_);
  require_open();
  if (std::ssize(members) != peers_.ranks() || point_to_point_) {
    throw Error(Code::invalid_argument, "a group is joined once, with a member for each rank");
  }
  std::vector<std::string> hosts;
  hosts.reserve(members.size());
  for (const Member& member : members) hosts.push_back(member.host);
  topology_ = Topology(hosts);
  name_ = members[0].local_address;
  peers_.introduce(std::move(members), network);
  point_to_point_.emplace(peers_, [this](const Handle& operation, const std::string& error) {
    const std::scoped_lock held(mutex_);
    finish(operation, error);
  });
  worker_ = io::start_thread("monarch-group", [this] { work(); });
}

telemetry::Json Group::describe() {
  const std::scoped_lock lock(mutex_);
  telemetry::Json out;
  out.set("name", name_).set("rank", peers_.rank()).set("ranks", peers_.ranks());
  progress_.describe(out.set("in_use", point_to_point_ && !closing_ && !peers_.failed()));
  return out;
}

Group::Handle Group::start(Request request, bool awaited) {
  auto operation = std::make_shared<Operation>(std::move(request), peers_.rank(), peers_.ranks());
  const std::scoped_lock lock(mutex_);
  operation->id = ++last_id_;
  progress_.began(*operation);
  owed_ += operation->verb != Verb::receive ? 1 : 0;
  if (closing_ || !point_to_point_) {
    finish(operation, peers_.failed() ? peers_.failure() : "the group was destroyed");
  } else if (operation->is_point_to_point()) {
    point_to_point_->add(operation);
  } else {
    queue_.push_back(operation);
    if (!awaited) queued_.notify_one();
  }
  return operation;
}

void Group::work() {
  std::unique_lock lock(mutex_);
  for (;;) {
    queued_.wait(lock, [this] { return !running_ && (closing_ || !queue_.empty()); });
    if (queue_.empty()) return;
    run_next(lock, nullptr);
  }
}

void Group::run_next(std::unique_lock<std::mutex>& lock, void (*interrupt)()) {
  const Handle operation = std::move(queue_.front());
  queue_.pop_front();
  running_ = true;
  lock.unlock();
  std::exception_ptr interruption;
  bool succeeded = false;
  try {
    if (!peers_.failed()) {
      const bool own_timeout = operation->timeout > Duration::zero();
      transport_.begin(operation->fingerprint, own_timeout ? operation->timeout : timeout_.load(),
                       interrupt);
      execute(*operation, topology_, peers_.rank(), transport_);
      transport_.end();
      succeeded = true;
    }
  } catch (const Error& error) {
    peers_.fail(error.what());
  } catch (const std::bad_alloc&) {
    peers_.fail(peers_.name(peers_.rank()) + " is out of memory");
  } catch (const std::exception&) {
    interruption = std::current_exception();
    peers_.fail(text(peers_.name(peers_.rank()), " was interrupted in ",
                     operation->fingerprint.describe()));
  }
  if (!succeeded) point_to_point_->await_told();
  lock.lock();
  running_ = false;
  finish(operation, succeeded ? "" : peers_.failure());
  if (closing_ || !queue_.empty()) queued_.notify_one();
  if (interruption) std::rethrow_exception(interruption);
}

void Group::finish(const Handle& operation, const std::string& error) {
  operation->error = error;
  progress_.ended(*operation);
  operation->done = true;
  owed_ -= operation->verb != Verb::receive ? 1 : 0;
  ended_.notify_all();
  if (!operation->announces_end) return;
  announcements_.push_back(operation->id);
  announced_.notify_one();
}

bool Group::wait(const Handle& operation, Instant deadline, void (*interrupt)()) {
  const Instant began = Clock::now();
  std::unique_lock lock(mutex_);
  while (!operation->done) {
    if (!operation->is_point_to_point() && !running_ && deadline == kNever) {
      run_next(lock, interrupt);
      continue;
    }
    const Instant now = Clock::now();
    if (now >= deadline) return false;
    if (operation->is_point_to_point() && now - began > timeout_.load()) {
      peers_.fail(text(peers_.name(peers_.rank()), " waited ", in_seconds(timeout_), " s for its ",
                       operation->fingerprint.describe()));
    }
    const auto status = ended_.wait_until(lock, std::min(deadline, now + kInterruptInterval));
    if (status == std::cv_status::no_timeout || interrupt == nullptr) continue;
    lock.unlock();
    interrupt();
    lock.lock();
  }
  lock.unlock();
  if (!operation->error.empty() && operation->is_point_to_point() && peers_.failed())
    point_to_point_->await_told();
  return true;
}

void Group::announce_end(const Handle& operation) {
  const std::scoped_lock lock(mutex_);
  operation->announces_end = true;
  if (!operation->done) return;
  announcements_.push_back(operation->id);
  announced_.notify_one();
}

std::optional<std::uint64_t> Group::next_ended() {
  std::unique_lock lock(mutex_);
  announced_.wait(lock, [this] { return closed_ || !announcements_.empty(); });
  if (announcements_.empty()) return {};
  const std::uint64_t id = announcements_.front();
  announcements_.pop_front();
  return id;
}

bool Group::fail_if_any_died() {
  for (const auto& [rank, end] : peers_.ends()) {
    if (!end.collectives && Clock::now() > end.when + kExitGrace) peers_.fail(end.how);
  }
  return peers_.failed();
}

void Group::abort(const std::string& reason) {
  if (const std::scoped_lock lock(mutex_); point_to_point_)
    peers_.fail(text(peers_.name(peers_.rank()), " ", reason));
  close();
}

void Group::close() {
  std::call_once(close_once_, [this] {
    std::unique_lock lock(mutex_);
    closing_ = true;
    queued_.notify_one();
    if (!ended_.wait_for(lock, kCloseTimeout, [this] { return owed_ == 0; })) {
      peers_.fail(peers_.name(peers_.rank()) + " left the group with operations unfinished");
    }
    lock.unlock();
    if (worker_.joinable()) worker_.join();
    if (point_to_point_) point_to_point_->close(transport_.finished());
    peers_.close();
    lock.lock();
    closed_ = true;
    announced_.notify_all();
  });
}

}  // namespace monarch::collective
