#include "monarch/collective/algorithms.h"

#include <algorithm>
#include <cstring>

namespace monarch::collective {
namespace {

// Up to this many bytes from all ranks of one host, each reduces everything, which saves a round.
constexpr std::size_t kOneRoundBytesMax = 64U << 10U;
// From this size, every host passes on a share of a broadcast, so that the root sends it only once.
constexpr std::size_t kSharedBroadcastBytesMin = 1U << 20U;

std::string_view view(Bytes bytes) { return {bytes.data(), bytes.size()}; }

void copy(Bytes to, const char* from) {
  if (!to.empty() && to.data() != from) std::memmove(to.data(), from, to.size());
}

// A chunk is the share of a collective's data that one rank owns.
struct Chunk {
  int owner = 0;
  Bytes input;   // this rank's contribution to it
  Bytes output;  // where this rank wants it

  std::size_t size() const { return std::max(input.size(), output.size()); }
  Chunk piece(std::size_t offset, std::size_t size_max) const {
    const auto cut = [&](Bytes whole) {
      return offset < whole.size()
                 ? whole.subspan(offset, std::min(size_max, whole.size() - offset))
                 : Bytes();
    };
    return {owner, cut(input), cut(output)};
  }
};
using Chunks = std::vector<Chunk>;

// An execution is one rank's work in one collective.
class Execution {
 public:
  Execution(const Operation& operation, const Topology& topology, int rank,
            FrameTransport& transport)
      : op_(operation),
        topology_(topology),
        rank_(rank),
        host_(topology.host_of(rank)),
        neighbours_(topology.members(host_)),
        transport_(transport) {}

  void run() {
    if (op_.verb == Verb::all_reduce && topology_.hosts() == 1 &&
        op_.fingerprint.bytes * topology_.ranks() <= kOneRoundBytesMax) {
      return all_reduce_in_one_round(op_.outputs[0]);
    }
    agree();
    if (op_.verb == Verb::barrier) return;
    const std::vector<Bytes> inputs = safe_inputs();
    const std::vector<Bytes>& outputs = op_.outputs;
    Chunks chunks;
    const auto for_each_rank = [&](auto chunk) {
      for (int rank = 0; rank < topology_.ranks(); ++rank) chunks.push_back(chunk(rank));
    };
    switch (op_.verb) {
      case Verb::broadcast:
        return broadcast(outputs[0]);
      case Verb::reduce:
        return pipeline({{op_.root, outputs[0], outputs[0]}}, false);
      case Verb::all_reduce:
        for_each_rank([&](int rank) {
          const Bytes own = share(outputs[0], rank, topology_.ranks());
          return Chunk{rank, own, own};
        });
        return pipeline(chunks, true);
      case Verb::reduce_scatter:
        for_each_rank([&](int rank) {
          return Chunk{rank, inputs[rank], rank == rank_ ? outputs[0] : Bytes()};
        });
        return pipeline(chunks, false);
      case Verb::all_gather:
        copy(outputs[rank_], inputs[0].data());
        for_each_rank([&](int rank) { return Chunk{rank, {}, outputs[rank]}; });
        return pipeline(chunks, true);
      case Verb::gather:
        if (rank_ != op_.root) return swap({{op_.root, inputs[0], {}}});
        for_each_rank([&](int rank) {
          return Chunk{rank, rank == rank_ ? inputs[0] : Bytes(), outputs[rank]};
        });
        return swap(chunks);
      case Verb::scatter:
        if (rank_ != op_.root) return swap({{op_.root, {}, outputs[0]}});
        for_each_rank([&](int rank) {
          return Chunk{rank, inputs[rank], rank == rank_ ? outputs[0] : Bytes()};
        });
        return swap(chunks);
      default:
        for_each_rank([&](int rank) { return Chunk{rank, inputs[rank], outputs[rank]}; });
        agree_on_sizes(chunks);
        return swap(chunks);
    }
  }

 private:
  template <class Action>
  void for_neighbours(Action action) const {
    for (const int rank : neighbours_) {
      if (rank != rank_) action(rank);
    }
  }

  template <class Action>
  void for_remote_leaders(Action action) const {
    for (int host = 0; host < topology_.hosts(); ++host) {
      if (host != host_) action(topology_.local_leader(rank_, host));
    }
  }

  bool is_local_leader_for(int rank) const { return topology_.local_leader(rank, host_) == rank_; }

  // A barrier, after which all are known to have called the same. A local leader vouches for the
  // ranks of its host.
  void agree() {
    for_neighbours([&](int rank) { transport_.send_fingerprint(rank); });
    for_neighbours([&](int rank) { transport_.check_fingerprint(rank); });
    for (int rank = 0; rank < topology_.ranks(); ++rank) {
      if (topology_.host_of(rank) != host_ && is_local_leader_for(rank))
        transport_.send_fingerprint(rank);
    }
    for_remote_leaders([&](int rank) { transport_.check_fingerprint(rank); });
  }

  // Only two ranks know each size, so the others learn of a mismatch in a second agreement.
  void agree_on_sizes(const Chunks& chunks) {
    for (const Chunk& chunk : chunks) {
      const std::uint64_t size = chunk.input.size();
      if (chunk.owner == rank_) continue;
      transport_.send(chunk.owner,
                      Buffer::copy_of({reinterpret_cast<const char*>(&size), sizeof size}));
    }
    for (const Chunk& chunk : chunks) {
      std::uint64_t size = 0;
      if (chunk.owner == rank_) continue;
      std::memcpy(&size, transport_.receive(chunk.owner, sizeof size), sizeof size);
      transport_.release(chunk.owner);
      if (size == chunk.output.size()) continue;
      throw Error(Code::invalid_argument, "the ranks disagree about all_to_all: rank ", chunk.owner,
                  " sends ", size / op_.type.bytes, " elements to rank ", rank_, ", which expects ",
                  chunk.output.size() / op_.type.bytes);
    }
    agree();
  }

  // An input is read while outputs are written, so it may be one only where this rank meets itself.
  std::vector<Bytes> safe_inputs() {
    std::vector<Bytes> inputs = op_.inputs;
    const auto own = [&](const std::vector<Bytes>& all) {
      return &all[all.size() == 1 ? 0 : rank_];
    };
    for (Bytes& input : inputs) {
      const auto spoils = [&](const Bytes& output) {
        if (&input == own(inputs) && &output == own(op_.outputs) && input.data() == output.data())
          return false;
        return std::less()(input.data(), output.data() + output.size()) &&
               std::less()(output.data(), input.data() + input.size());
      };
      if (input.empty() || std::ranges::none_of(op_.outputs, spoils)) continue;
      const Buffer& saved = saved_.emplace_back(Buffer::copy_of(view(input)));
      input = {saved.data(), saved.size()};
    }
    return inputs;
  }

  // In whole cache lines, which hold whole elements.
  static Bytes share(Bytes whole, std::size_t index, std::size_t count) {
    const std::size_t lines = (whole.size() + Buffer::kAlignment - 1) / Buffer::kAlignment;
    const auto start = [&](std::size_t i) {
      return std::min(whole.size(), lines * i / count * Buffer::kAlignment);
    };
    return whole.subspan(start(index), start(index + 1) - start(index));
  }

  void all_reduce_in_one_round(Bytes tensor) {
    for_neighbours([&](int rank) {
      transport_.send_fingerprint(rank);
      transport_.send(rank, view(tensor));
    });
    for_neighbours([&](int rank) { transport_.check_fingerprint(rank); });
    transport_.flush();
    reduce_neighbours(tensor, tensor.data(), false);
  }

  void broadcast(Bytes tensor) {
    has_all_ = rank_ == op_.root;
    if (topology_.hosts() <= 2 || tensor.size() < kSharedBroadcastBytesMin) {
      return pipeline({{op_.root, {}, tensor}}, true);
    }
    Chunks chunks;
    Chunks handed;
    for (int host = 0; host < topology_.hosts(); ++host) {
      const Chunk& chunk = chunks.emplace_back(Chunk{
          topology_.local_leader(op_.root, host), {}, share(tensor, host, topology_.hosts())});
      if (has_all_ && chunk.owner != rank_) handed.push_back({chunk.owner, chunk.output, {}});
      if (!has_all_ && chunk.owner == rank_) handed.push_back({op_.root, {}, chunk.output});
    }
    swap(handed);
    pipeline(chunks, true);
  }

  // Each chunk's input goes straight to its owner, and its output comes from there.
  void swap(const Chunks& chunks) {
    const auto send = [&](const Chunk& piece) {
      if (piece.owner == rank_) return copy(piece.output, piece.input.data());
      if (!piece.input.empty()) transport_.send(piece.owner, view(piece.input));
    };
    const auto receive = [&](const Chunk& piece) {
      if (piece.owner != rank_ && !piece.output.empty()) take(piece.owner, piece.output);
    };
    in_ticks(chunks, bulk::kFrameBytesMax, send, receive);
  }

  // At each tick, every stage works on the piece before that of the stage before it. A frame is
  // always for the next stage, so it is received one tick after it was sent, and in order.
  template <class... Stages>
  static void in_ticks(const Chunks& chunks, std::size_t piece_bytes, Stages... stages) {
    std::size_t longest = 0;
    for (const Chunk& chunk : chunks) longest = std::max(longest, chunk.size());
    const std::size_t pieces = (longest + piece_bytes - 1) / piece_bytes;
    for (std::size_t tick = 0; tick + 1 < pieces + sizeof...(stages); ++tick) {
      std::size_t lag = 0;
      const auto advance = [&](auto& stage) {
        const std::size_t index = tick - lag++;
        if (index >= pieces) return;  // or it has wrapped, before the stage's first
        for (const Chunk& chunk : chunks) {
          if (const Chunk piece = chunk.piece(index * piece_bytes, piece_bytes); piece.size() != 0)
            stage(piece);
        }
      };
      (advance(stages), ...);
    }
  }

  // Reduces each chunk into its owner, if the operation reduces, and with `spreads` gives it to
  // all. Both go through local leaders, so that an element crosses from one host to another only
  // once.
  void pipeline(const Chunks& chunks, bool spreads) {
    const bool reduces = op_.reducer.has_value();
    const bool layered = topology_.hosts() > 1 && topology_.hosts() < topology_.ranks();
    const auto hand_in = [&](const Chunk& piece) {
      if (reduces && !is_local_leader_for(piece.owner)) {
        transport_.send(topology_.local_leader(piece.owner, host_), view(piece.input));
      }
    };
    const auto reduce_on_host = [&](const Chunk& piece) {
      if (reduces && is_local_leader_for(piece.owner)) reduce_for_owner(piece);
    };
    const auto finish = [&](const Chunk& piece) {
      if (piece.owner != rank_) return;
      if (reduces && topology_.hosts() > 1) reduce_hosts(piece);
      if (spreads) for_remote_leaders([&](int rank) { transport_.send(rank, view(piece.output)); });
    };
    const auto pass_on = [&](const Chunk& piece) {
      if (!spreads || !is_local_leader_for(piece.owner)) return;
      if (piece.owner != rank_) take(piece.owner, piece.output);
      for_neighbours([&](int rank) { transport_.send(rank, view(piece.output)); });
    };
    const auto collect = [&](const Chunk& piece) {
      if (spreads && !is_local_leader_for(piece.owner))
        take(topology_.local_leader(piece.owner, host_), piece.output);
    };
    const std::size_t widening = reduces && layered ? op_.reducer->widening() : 1;
    in_ticks(chunks, bulk::kFrameBytesMax / widening, hand_in, reduce_on_host, finish, pass_on,
             collect);
  }

  void take(int from, Bytes output) {
    const char* data = transport_.receive(from, output.size());
    if (!has_all_) copy(output, data);
    transport_.release(from);
  }

  void reduce_neighbours(Bytes input, char* target, bool partial) {
    sources_.clear();
    for (const int rank : neighbours_) {
      sources_.push_back({rank == rank_ ? input.data() : transport_.receive(rank, input.size())});
    }
    op_.reducer->reduce(sources_, input.size(), target, partial);
    for_neighbours([&](int rank) { transport_.release(rank); });
  }

  // A rank that is alone on its host has nothing to combine, and passes on its input as it is.
  void reduce_for_owner(const Chunk& piece) {
    if (topology_.hosts() == 1) return reduce_neighbours(piece.input, piece.output.data(), false);
    if (neighbours_.size() == 1) {
      if (piece.owner != rank_) transport_.send(piece.owner, view(piece.input));
      return;
    }
    Buffer partial = Buffer::allocate(piece.input.size() * op_.reducer->widening());
    reduce_neighbours(piece.input, partial.data(), true);
    if (piece.owner == rank_) {
      own_partials_.push_back(std::move(partial));
    } else {
      transport_.send(piece.owner, std::move(partial));
    }
  }

  void reduce_hosts(const Chunk& piece) {
    sources_.clear();
    for (int host = 0; host < topology_.hosts(); ++host) {
      const bool partial = topology_.members(host).size() > 1;
      const std::size_t size = piece.input.size() * (partial ? op_.reducer->widening() : 1);
      if (host != host_) {
        sources_.push_back(
            {transport_.receive(topology_.local_leader(rank_, host), size), partial});
      } else {
        sources_.push_back({partial ? own_partials_.front().data() : piece.input.data(), partial});
      }
    }
    op_.reducer->reduce(sources_, piece.input.size(), piece.output.data(), false);
    for_remote_leaders([&](int rank) { transport_.release(rank); });
    if (neighbours_.size() > 1) own_partials_.erase(own_partials_.begin());
  }

  const Operation& op_;
  const Topology& topology_;
  const int rank_;
  const int host_;
  const std::vector<int>& neighbours_;  // with this rank
  FrameTransport& transport_;
  bool has_all_ = false;  // the root of a broadcast, whose memory need not be writable
  std::vector<Reducer::Source> sources_;
  std::vector<Buffer> own_partials_;
  std::vector<Buffer> saved_;
};

}  // namespace

void execute(const Operation& operation, const Topology& topology, int rank,
             FrameTransport& transport) {
  Execution execution(operation, topology, rank, transport);
  execution.run();
  transport.flush();  // while the inputs that it saved still exist
}

}  // namespace monarch::collective
