// monarch-scale HOSTS COST_NS: simulates one mesh-wide call, and prints its cost as JSON.

#include <iostream>
#include <string>

#include "monarch/sim/echo.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: monarch-scale HOSTS COST_NS\n";
    return 2;
  }
  const auto cost = monarch::sim::measure_mesh_wide_call(std::stoul(argv[1]),
                                                         monarch::Duration(std::stoll(argv[2])));
  std::cout << R"({"latency_s": )" << monarch::in_seconds(cost.latency)
            << R"(, "controller_messages": )" << cost.controller_messages
            << R"(, "gateway_messages": )" << cost.gateway_messages << R"(, "replies": )"
            << cost.replies << "}\n";
}
