#include "monarch/host/link_broker.h"

#include "monarch/wire/codec.h"

namespace monarch::host {

LinkBroker::LinkBroker(io::EventLoop& loop, Listener& listener)
    : loop_(loop),
      listener_(listener),
      guest_retry_(loop, [this] { accept_guests(); }),
      ticker_(loop, [this] { answer_early_dials(); }) {}

void LinkBroker::take_guests(io::Fd listening) {
  guests_.emplace(loop_, std::move(listening));
  accept_guests();
}

LinkBroker::PeerId LinkBroker::add(io::Fd socket, std::optional<ProcId> proc) {
  const PeerId id = ++last_peer_;
  auto connection =
      std::make_unique<io::Connection>(loop_, std::move(socket), [this, id] { read(id); });
  peers_[id] = {.connection = std::move(connection), .proc = proc};
  return id;
}

void LinkBroker::accept_guests() {
  guests_->when_readable([this] {
    io::Fd guest = io::accept_local(guests_->fd());
    // Trying again at once would spin if descriptors have run out.
    if (!guest) return guest_retry_.fire_by(Clock::now() + std::chrono::milliseconds(100));
    add(std::move(guest), {});
    accept_guests();
  });
}

void LinkBroker::connect(const ProcId& proc, io::Fd socket, std::optional<io::Packet> first) {
  const PeerId id = procs_[proc] = add(std::move(socket), proc);
  if (first) peers_.at(id).connection->send(std::move(*first));
  answer_early_dials();
}

void LinkBroker::subscribe(const ProcId& listener, const ProcId& proc) {
  if (const PeerId* id = find(procs_, listener)) peers_.at(*id).linked.insert(proc);
}

void LinkBroker::read_last(const ProcId& proc) {
  if (const PeerId* id = find(procs_, proc)) read(*id);
}

void LinkBroker::read(PeerId id) {
  Peer& peer = peers_.at(id);
  while (auto packet = peer.connection->receive()) {
    try {
      handle(id, decode<control::ToAgent>(packet->bytes), std::move(packet->fds));
    } catch (const Error& error) {
      std::fprintf(stderr, "monarch: the host agent dropped a connection: %s\n", error.what());
      peer.connection->close();
    }
  }
  if (!peer.connection->closed()) return;
  if (const std::string& failure = peer.connection->failure(); !failure.empty()) {
    const std::string cause = "the host agent " + failure;
    std::fprintf(stderr, "monarch: %s\n", cause.c_str());
    if (peer.proc) listener_.request(*peer.proc, control::EndProc{*peer.proc, cause}, {});
  }
  if (peer.proc) {
    listener_.hung_up(ProcId(*peer.proc));
  } else {
    peers_.erase(id);
  }
}

void LinkBroker::handle(PeerId id, control::ToAgent request, std::vector<io::Fd> fds) {
  Peer& peer = peers_.at(id);
  if (const auto* hello = std::get_if<control::Hello>(&request)) {
    peer.greeted = hello->version == kWireVersion;
  }
  if (!peer.greeted) throw Error(Code::protocol, "it does not speak version ", kWireVersion);
  if (const auto* dialled = std::get_if<control::Dial>(&request)) {
    dial(id, *dialled, std::move(fds));
  } else if (const auto* heard = std::get_if<control::Heard>(&request)) {
    peer.unheard_restarts.extract(heard->proc);
  } else if (auto* inspect = std::get_if<control::Inspect>(&request)) {
    listener_.inspect(std::move(*inspect),
                      [this, id](control::Done done) { send(id, std::move(done)); });
  } else if (peer.proc) {
    listener_.request(*peer.proc, std::move(request), std::move(fds));
  }
}

void LinkBroker::dial(PeerId from, const control::Dial& dial, std::vector<io::Fd> link) {
  Peer* dialler = find(peers_, from);
  if (dialler == nullptr || dialler->unheard_restarts.contains(dial.to)) return;
  if (const PeerId* target = find(procs_, dial.to)) {
    dialler->linked.insert(dial.to);
    if (dialler->proc) peers_.at(*target).linked.insert(*dialler->proc);
    send(*target, dial, std::move(link));
  } else if (const Failure* why = ended_.find(dial.to)) {
    send(from, control::Lost{{{dial.to, *why}}});
  } else {
    early_dials_.push_back({from, dial, std::move(link), Clock::now() + kUnknownProcTimeout});
    ticker_.fire_by(early_dials_.back().deadline);
  }
}

void LinkBroker::answer_early_dials() {
  early_dials_.remove_if([&](EarlyDial& early) {
    const ProcId to = early.dial.to;
    if (procs_.contains(to) || ended_.find(to) != nullptr) {
      dial(early.peer, early.dial, std::move(early.link));
    } else if (early.deadline <= Clock::now()) {
      send(early.peer, control::Lost{{{to, {.report = "the proc ended long ago"}}}});
    } else {
      ticker_.fire_by(early.deadline);
      return false;
    }
    return true;
  });
}

void LinkBroker::announce(const std::vector<control::ProcLoss>& losses) {
  for (const auto& [proc, why] : losses) {
    if (const auto entry = procs_.extract(proc)) peers_.erase(entry.mapped());
    if (!why.restarting) ended_.remember(proc, why);
  }
  for (auto& [id, peer] : peers_) {
    control::Lost news;
    for (const control::ProcLoss& loss : losses) {
      if (peer.linked.erase(loss.proc) == 0) continue;
      news.losses.push_back(loss);
      if (loss.failure.restarting) peer.unheard_restarts.insert(loss.proc);
    }
    if (!news.losses.empty()) send(id, news);
  }
  answer_early_dials();
}

void LinkBroker::send(const ProcId& to, const control::FromAgent& news) {
  if (const PeerId* id = find(procs_, to)) send(*id, news);
}

void LinkBroker::send(PeerId to, const control::FromAgent& news, std::vector<io::Fd> fds) {
  if (Peer* peer = find(peers_, to)) peer->connection->send({encode(news), std::move(fds)});
}

}  // namespace monarch::host
