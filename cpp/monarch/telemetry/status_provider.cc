#include "monarch/telemetry/status_provider.h"

#include <pthread.h>

#include <mutex>

namespace monarch::telemetry {
namespace {

struct Witnesses {
  std::mutex mutex;
  std::vector<const Witness*> all;
};

Witnesses& witnesses() {
  static Witnesses* const made = [] {
    pthread_atfork([] { witnesses().mutex.lock(); }, [] { witnesses().mutex.unlock(); },
                   [] {
                     witnesses().all.clear();
                     witnesses().mutex.unlock();
                   });
    return new Witnesses;
  }();
  return *made;
}

}  // namespace

Witness::Witness(std::function<Json()> describe) : describe_(std::move(describe)) {
  const std::scoped_lock lock(witnesses().mutex);
  witnesses().all.push_back(this);
}

Witness::~Witness() {
  const std::scoped_lock lock(witnesses().mutex);
  std::erase(witnesses().all, this);
}

std::vector<Json> Witness::hear_all() {
  const std::scoped_lock lock(witnesses().mutex);
  std::vector<Json> heard;
  for (const Witness* witness : witnesses().all) heard.push_back(witness->describe_());
  return heard;
}

}  // namespace monarch::telemetry
