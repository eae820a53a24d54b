#include "monarch/telemetry/status_provider.h"

#include <pthread.h>

#include <mutex>

namespace monarch::telemetry {
namespace {

struct Providers {
  std::mutex mutex;
  std::vector<const StatusProvider*> all;
};

Providers& providers() {
  static Providers* const made = [] {
    pthread_atfork([] { providers().mutex.lock(); }, [] { providers().mutex.unlock(); },
                   [] {
                     providers().all.clear();
                     providers().mutex.unlock();
                   });
    return new Providers;
  }();
  return *made;
}

}  // namespace

StatusProvider::StatusProvider(std::function<Json()> describe) : describe_(std::move(describe)) {
  const std::scoped_lock lock(providers().mutex);
  providers().all.push_back(this);
}

StatusProvider::~StatusProvider() {
  const std::scoped_lock lock(providers().mutex);
  std::erase(providers().all, this);
}

std::vector<Json> StatusProvider::describe_all() {
  const std::scoped_lock lock(providers().mutex);
  std::vector<Json> heard;
  for (const StatusProvider* provider : providers().all) heard.push_back(provider->describe_());
  return heard;
}

}  // namespace monarch::telemetry
