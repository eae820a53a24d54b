#include "monarch/wire/message.h"

#include "monarch/wire/codec.h"

namespace monarch {
namespace {

struct GatewayRoute {
  FarEnd far_end;
  std::string route;

  MONARCH_FIELDS(far_end, route)
};

}  // namespace

Message via_gateway(FarEnd far_end, Message message) {
  message.header.flags |= kViaGateway;
  message.route = encode(GatewayRoute{std::move(far_end), std::move(message.route)});
  return message;
}

FarEnd take_far_end(Message& message) {
  auto [far_end, route] = decode<GatewayRoute>(message.route);
  message.header.flags &= ~kViaGateway;
  message.route = std::move(route);
  return std::move(far_end);
}

std::string_view method_of(const Message& request) {
  return request.route.empty() ? std::string_view() : Reader(request.route).get<std::string_view>();
}

}  // namespace monarch
