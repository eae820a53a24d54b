// Runs the simulator on many hosts, and prints the result as JSON.
//   monarch-scale HOSTS COST_NS   the cost of one mesh-wide call
//   monarch-scale HOSTS storm     what casts under faults do

#include <iostream>
#include <string>

#include "monarch/sim/echo.h"
#include "monarch/sim/storm.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: monarch-scale HOSTS COST_NS|storm\n";
    return 2;
  }
  const auto hosts = static_cast<std::uint32_t>(std::stoul(argv[1]));
  if (std::string(argv[2]) == "storm") {
    const auto damage = monarch::sim::cast_through_a_storm(0, hosts);
    std::cout << R"({"hosts_struck": )" << damage.hosts_struck << R"(, "hosts_lost": )"
              << damage.hosts_lost << R"(, "survivors": )" << damage.survivors
              << R"(, "out_of_step": )" << damage.out_of_step << "}\n";
    return 0;
  }
  const auto cost =
      monarch::sim::measure_mesh_wide_call(hosts, monarch::Duration(std::stoll(argv[2])));
  std::cout << R"({"latency_s": )" << monarch::in_seconds(cost.latency)
            << R"(, "controller_messages": )" << cost.controller_messages
            << R"(, "gateway_messages": )" << cost.gateway_messages << R"(, "replies": )"
            << cost.replies << "}\n";
}
