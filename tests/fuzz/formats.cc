// Every format, from raw bytes. What decodes must encode to bytes that decode to the same.

#include "fuzzer.h"
#include "monarch/gateway/greetings.h"
#include "monarch/rdma/protocol.h"
#include "monarch/wire/payload.h"

namespace monarch {
namespace {

template <class T>
void round_trip(const std::string& bytes) {
  T value{};
  if (!accepts([&] { value = Reader(bytes).get<T>(); })) return;
  MONARCH_CHECK(encode(decode<T>(encode(value))) == encode(value));
}

void use_members(const std::string& bytes) {
  const auto members = Reader(bytes).get<Members>();
  members.gateways();
  members.on({1, 5});
  members.position(members.at(0).proc);
  if (members.count() < 100'000) members.host_indices();
}

void use_payload(const std::string& bytes) {
  payload::for_each_part(bytes, [&](std::size_t, std::string_view part) {
    MONARCH_CHECK(part.data() >= bytes.data() &&
                  part.data() + part.size() <= bytes.data() + bytes.size());
  });
}

void use_greeting(const std::string& bytes) {
  gateway::decode_greeting<cluster::Greeting>(bytes, "", "a", "b");
}

}  // namespace

void fuzz(Input& input) {
  const auto use = input.pick({round_trip<control::ToGateway>,
                               round_trip<control::FromAgent>,
                               round_trip<control::Welcome>,
                               round_trip<control::Output>,
                               round_trip<control::Forked>,
                               round_trip<control::GatewaySetup>,
                               round_trip<cluster::Answer>,
                               round_trip<cluster::LinkItemHeader>,
                               round_trip<cluster::Content>,
                               round_trip<Route>,
                               round_trip<SpawnInfo>,
                               round_trip<StopRequest>,
                               round_trip<Returned>,
                               round_trip<HostLoss>,
                               round_trip<rdma::Handle>,
                               round_trip<rdma::OwnerRequest>,
                               round_trip<rdma::Location>,
                               round_trip<rdma::Grant>,
                               round_trip<rdma::PipeRequest>,
                               use_members,
                               use_payload,
                               use_greeting});
  accepts([&] { use(input.take()); });
}

}  // namespace monarch
