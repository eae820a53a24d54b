#include "monarch/bulk/waiter.h"

namespace monarch::bulk {

bool Waiter::step_or_sleep(const std::vector<Pipe*>& pipes, const std::function<bool()>& step,
                           Duration check_interval) {
  const std::size_t armed = pipes.size();
  for (Pipe* pipe : pipes) pipe->arm();
  const bool done = step();
  interests_.clear();
  for (const Pipe* pipe : pipes) interests_.push_back(pipe->interest());
  interests_.push_back({bell_.get(), POLLIN, 0});
  if (!done && pipes.size() == armed) {
    poll(interests_.data(), interests_.size(),
         static_cast<int>(check_interval / std::chrono::milliseconds(1)));
  }
  for (std::size_t i = 0; i < pipes.size(); ++i) pipes[i]->disarm(interests_[i].revents);
  if (interests_.back().revents != 0) io::clear_event(bell_);
  return done;
}

}  // namespace monarch::bulk
