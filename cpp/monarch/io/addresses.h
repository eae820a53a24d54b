#pragma once

#include <string>
#include <utility>

#include "monarch/io/fd.h"

// These functions work with IP addresses in their numeric form. Nothing here sends a packet.
// Failures are an `Error`.
namespace monarch::io {

/// In a worker's procs: the address at which their job reached the worker.
inline constexpr const char* kHostAddressVariable = "MONARCH_HOST_ADDRESS";

/// Returns the socket's own address. Empty for a Unix socket.
std::string address_of_socket(int socket);
bool is_loopback(const std::string& address);
/// Returns a string that is equal in two processes if they have the same loopback interface.
std::string machine_identity();

/// Returns the address of this machine that `wanted` names: an address, a subnet such as
/// "10.1.0.0/16", or an interface.
std::string find_address(const std::string& wanted);
/// Returns the address of this machine by which `peer` is most likely to reach it. `home` is one
/// that others have reached. Either may be empty.
std::string address_for(const std::string& peer, const std::string& home);

/// Listens on a free port, and gives the socket and its "tcp://host:port".
std::pair<Fd, std::string> listen_at(const std::string& address);

}  // namespace monarch::io
