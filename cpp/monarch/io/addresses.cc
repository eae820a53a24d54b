#include "monarch/io/addresses.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <memory>

#include "monarch/base/error.h"
#include "monarch/io/process.h"

namespace monarch::io {
namespace {

using Parsed = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null if it is no address.
Parsed parse(const std::string& address, const char* port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), port, &hints, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

// Its host and port.
std::pair<std::string, std::string> spell(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6) return {};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  std::string_view name = host.data();
  if (name.starts_with("::ffff:") && name.find('.') != std::string_view::npos)
    name.remove_prefix(7);
  return {std::string(name), port.data()};
}

std::pair<std::string, std::string> near_end(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return spell(reinterpret_cast<const sockaddr*>(&address));
}

// Empty if it is no address.
std::string bits_of(const std::string& address) {
  std::array<unsigned char, 16> bytes{};
  const bool is_v6 = address.find(':') != std::string::npos;
  if (inet_pton(is_v6 ? AF_INET6 : AF_INET, address.c_str(), bytes.data()) != 1) return {};
  std::string bits(is_v6 ? 128 : 32, '0');
  for (std::size_t i = 0; i < bits.size(); ++i) bits[i] += (bytes[i / 8] >> (7 - i % 8)) & 1;
  return bits;
}

bool is_in(const std::string& subnet, const std::string& address) {
  const std::size_t slash = subnet.find('/');
  if (slash == std::string::npos) return false;
  const std::string network = bits_of(subnet.substr(0, slash));
  const std::string bits = bits_of(address);
  std::size_t length = SIZE_MAX;
  const char* end = subnet.data() + subnet.size();
  return std::from_chars(subnet.data() + slash + 1, end, length).ptr == end && !bits.empty() &&
         bits.size() == network.size() && length <= bits.size() &&
         bits.starts_with(network.substr(0, length));
}

}  // namespace

std::string address_of_socket(int socket) { return near_end(socket).first; }

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  const auto network = std::filesystem::read_symlink("/proc/self/ns/net", ignored);
  return text(boot.empty() ? host_name() : boot, " ", network.string());
}

std::string find_address(const std::string& wanted) {
  if (!bits_of(wanted).empty()) {
    const Parsed parsed = parse(wanted, "0");
    const Fd probe(socket(parsed->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const bool is_wildcard = bits_of(wanted).find('1') == std::string::npos;
    if (!is_wildcard && bind(probe.get(), parsed->ai_addr, parsed->ai_addrlen) == 0) {
      return address_of_socket(probe.get());
    }
  }
  ifaddrs* first = nullptr;
  or_throw(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(first, freeifaddrs);
  std::string others;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_UP) == 0) continue;
    std::string address = spell(each->ifa_addr).first;
    if (bits_of(address).empty()) continue;  // or link-local, which names its interface
    if (wanted == each->ifa_name || is_in(wanted, address)) return address;
    others += text(others.empty() ? "" : ", ", address, " on ", each->ifa_name);
  }
  throw Error(Code::invalid_argument, "data_address is '", wanted, "', but ", host_name(),
              " has no such address, subnet or interface. It has ", others);
}

std::string address_for(const std::string& peer, const std::string& home) {
  if (!home.empty() && (!is_loopback(home) || peer.empty() || is_loopback(peer))) return home;
  if (const Parsed target = parse(peer, "9")) {
    const Fd probe(socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (connect(probe.get(), target->ai_addr, target->ai_addrlen) == 0) {
      return address_of_socket(probe.get());
    }
  }
  return "127.0.0.1";
}

std::pair<Fd, std::string> listen_at(const std::string& address) {
  const Parsed place = parse(address, "0");
  if (!place) throw Error(Code::invalid_argument, "'", address, "' is not an IP address");
  Fd fd(or_throw(socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
  or_throw(bind(fd.get(), place->ai_addr, place->ai_addrlen), "listen on ", address);
  or_throw(listen(fd.get(), SOMAXCONN), "listen on ", address);
  const auto [host, port] = near_end(fd.get());
  return {std::move(fd), place->ai_family == AF_INET6 ? text("tcp://[", host, "]:", port)
                                                      : text("tcp://", host, ":", port)};
}

}  // namespace monarch::io
