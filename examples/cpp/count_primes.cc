// Counts primes on a mesh of four procs. This one program is both the controller and the procs.

#include <monarch/mesh/meshes.h>
#include <monarch/wire/codec.h>

#include <iostream>

// CMakeLists.txt gives the full path. A bare name is looked up in PATH.
#ifndef HOST_PROGRAM
#define HOST_PROGRAM "monarch-host"
#endif

namespace {

using monarch::Index;

bool is_prime(Index number) {
  for (Index divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number >= 2;
}

class Counter final : public monarch::Actor {
 public:
  std::string handle(const monarch::Context& context, const std::string& method,
                     std::string_view argument) override {
    if (method != "count_below") throw std::invalid_argument("no method " + method);
    // The actors that were called divide the range by their ranks.
    const auto limit = monarch::decode<Index>(argument);
    const Index rank = context.rank.rank();
    const Index workers = context.rank.extent().count();
    Index count = 0;
    for (Index number = limit * rank / workers; number < limit * (rank + 1) / workers; ++number) {
      if (is_prime(number)) ++count;
    }
    return monarch::encode(count);
  }
};

void count_primes(const monarch::ActorMesh& counters, Index limit) {
  Index total = 0;
  for (const std::string& reply : counters.call("count_below", monarch::encode(limit)).get()) {
    total += monarch::decode<Index>(reply);
  }
  std::cout << counters.shape().to_string() << " found " << total << " primes below " << limit
            << '\n';
}

}  // namespace

int main() try {
  monarch::serve_if_proc({{"Counter", [](const monarch::Context&, std::string_view) {
                             return std::make_unique<Counter>();
                           }}});

  const monarch::Controller controller(HOST_PROGRAM);  // stops the procs when it goes
  const monarch::ProcMesh procs(controller.context(), "procs", monarch::Extent({"cpus"}, {4}));
  const monarch::ActorMesh counters = procs.spawn("counters", "Counter");

  count_primes(counters, 100'000);
  count_primes(counters.view(counters.shape().select("cpus", 0, 2)), 100);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
