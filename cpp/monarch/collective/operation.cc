#include "monarch/collective/operation.h"

#include <algorithm>
#include <cmath>

#include "monarch/base/error.h"

namespace monarch::collective {
namespace {

bool reduces(Verb verb) {
  return verb == Verb::reduce || verb == Verb::all_reduce || verb == Verb::reduce_scatter;
}

template <class... Parts>
void require(bool holds, const Request& request, const Parts&... what) {
  if (!holds) throw Error(Code::invalid_argument, name_of(request.verb), " needs ", what...);
}

void one_for_each(const Request& request, std::vector<Bytes>& arrays, std::size_t ranks) {
  if (arrays.size() == 1) {
    const Bytes whole = arrays[0];
    const std::size_t elements = whole.size() / request.type.bytes;
    require(elements % ranks == 0, request, "equal parts for ", ranks, " ranks, which ", elements,
            " elements do not have");
    arrays.clear();
    const std::size_t size = whole.size() / ranks;
    for (std::size_t i = 0; i < ranks; ++i) arrays.push_back(whole.subspan(i * size, size));
  }
  require(arrays.size() == ranks, request, "a tensor for each of ", ranks, " ranks, not ",
          arrays.size());
}

void require_alike(const Request& request, Bytes input, Bytes output) {
  require(input.size() == output.size(), request, "as many elements in a rank's input as in its ",
          "output, not ", input.size() / request.type.bytes, " and ",
          output.size() / request.type.bytes);
}

void fingerprint_parts(Fingerprint& fingerprint, const std::vector<Bytes>& parts) {
  bool equal = true;
  for (const Bytes part : parts) {
    fingerprint.bytes += part.size();
    fingerprint.sizes_digest = (fingerprint.sizes_digest + part.size() + 1) * 0x9E3779B97F4A7C15ULL;
    equal &= part.size() == parts[0].size();
  }
  if (equal) fingerprint.sizes_digest = 0;
}

}  // namespace

Operation::Operation(Request request, int rank, int ranks)
    : Request(std::move(request)),
      fingerprint{
          .type = type, .factor = factor, .root = root, .verb = verb, .reduction = reduction} {
  require((root >= 0 && root < ranks) || (verb == Verb::receive && root == kAnyRank), *this,
          "a rank from 0 to ", ranks - 1, ", not ", root);
  require(std::isfinite(factor), *this, "a finite factor");
  if (reduces(verb)) reducer.emplace(type, reduction, factor, ranks);
  const auto only = [&](const std::vector<Bytes>& arrays) {
    require(arrays.size() == 1, *this, "one tensor, not ", arrays.size());
    return arrays[0];
  };
  switch (verb) {
    case Verb::barrier:
      break;
    case Verb::broadcast:
    case Verb::reduce:
    case Verb::all_reduce:
    case Verb::receive:
      fingerprint.bytes = only(outputs).size();
      break;
    case Verb::send:
      fingerprint.bytes = only(inputs).size();
      break;
    case Verb::reduce_scatter:
      one_for_each(*this, inputs, ranks);
      require_alike(*this, inputs[rank], only(outputs));
      fingerprint_parts(fingerprint, inputs);
      break;
    case Verb::all_gather:
      one_for_each(*this, outputs, ranks);
      require_alike(*this, only(inputs), outputs[rank]);
      fingerprint_parts(fingerprint, outputs);
      break;
    case Verb::gather:
      fingerprint.bytes = only(inputs).size();
      if (rank != root) break;
      one_for_each(*this, outputs, ranks);
      for (const Bytes output : outputs) require_alike(*this, inputs[0], output);
      break;
    case Verb::scatter:
      fingerprint.bytes = only(outputs).size();
      if (rank != root) break;
      one_for_each(*this, inputs, ranks);
      for (const Bytes input : inputs) require_alike(*this, input, outputs[0]);
      break;
    case Verb::all_to_all:
      one_for_each(*this, inputs, ranks);
      one_for_each(*this, outputs, ranks);
      require_alike(*this, inputs[rank], outputs[rank]);
      break;
  }
}

const char* name_of(Verb verb) {
  constexpr std::array kNames{"barrier",        "broadcast",  "reduce", "all_reduce",
                              "reduce_scatter", "all_gather", "gather", "scatter",
                              "all_to_all",     "send",       "recv"};
  return kNames[static_cast<std::size_t>(verb) % kNames.size()];
}

std::string Fingerprint::describe() const {
  std::string line = name_of(verb);
  if (verb == Verb::barrier) return line;
  if (reduces(verb)) {
    line += text(" (", name_of(reduction), factor != 1 ? text(" times ", factor) : "", ")");
  }
  line += " of ";
  if (verb != Verb::all_to_all) line += text(bytes / std::max(type.bytes, 1U), " ");
  line += type.name();
  if (sizes_digest != 0) line += " in unequal parts";
  if (verb == Verb::broadcast || verb == Verb::scatter || verb == Verb::receive) {
    line += root == kAnyRank ? " from any rank" : text(" from rank ", root);
  } else if (verb == Verb::reduce || verb == Verb::gather || verb == Verb::send) {
    line += text(" to rank ", root);
  }
  return line;
}

}  // namespace monarch::collective
