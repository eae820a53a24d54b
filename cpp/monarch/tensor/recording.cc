#include "monarch/tensor/recording.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace monarch::tensor {
namespace {

std::vector<Instruction> split(std::span<const Word> words) {
  std::vector<Instruction> all;
  while (!words.empty()) all.push_back(Instruction::take(words));
  return all;
}

}  // namespace

Recording Recording::of(std::span<const Word> recorded, const std::vector<Id>& arguments,
                        const std::vector<Id>& results) {
  const std::vector<Instruction> all = split(recorded);
  Recording recording{.length = all.size(), .argument_count = arguments.size()};
  std::unordered_map<Id, std::size_t> last_use;
  for (std::size_t at = 0; at < all.size(); ++at) {
    for (std::size_t i = 0; i < all[at].inputs.size(); ++i) last_use[all[at].input(i)] = at;
    for (std::size_t i = 0; i < all[at].output_count(); ++i) {
      last_use[recording.made.emplace_back(all[at].output(i))] = at;
    }
  }
  const std::unordered_set<Id> made(recording.made.begin(), recording.made.end());
  std::unordered_map<Id, Id> own;
  const auto need = [&](Id id) {
    if (!made.contains(id) && own.try_emplace(id, own.size()).second)
      recording.inputs.push_back(id);
  };
  std::ranges::for_each(arguments, need);
  for (const Instruction& each : all) {
    for (std::size_t i = 0; i < each.inputs.size(); ++i) need(each.input(i));
  }
  std::ranges::for_each(results, need);
  for (const Id id : recording.made) own.try_emplace(id, own.size());
  for (const Id id : results) {
    recording.results.push_back(own.at(id));
    last_use[id] = all.size();
  }

  recording.written.resize(recording.inputs.size());
  std::unordered_map<Id, Id> roots;  // of views
  const auto root_of = [&](Id id) { return roots.contains(id) ? roots.at(id) : own.at(id); };
  for (std::size_t at = 0; at < all.size(); ++at) {
    Instruction each = all[at];
    Words inputs;
    Words outputs;
    Words frees;
    const auto use = [&](Id id) {
      if (last_use.at(id) == at) frees.push_back(2 * own.at(id));
      return own.at(id);
    };
    for (std::size_t i = 0; i < each.inputs.size(); ++i) {
      inputs.push_back((2 * use(each.input(i))) + (each.writes(i) ? 1 : 0));
      const Id root = root_of(each.input(i));
      if (each.writes(i) && root < std::ssize(recording.inputs)) recording.written[root] = true;
    }
    for (std::size_t i = 0; i < each.output_count(); ++i) {
      outputs.insert(outputs.end(), {use(each.output(i)), each.base(i)});
      if (each.base(i) != Instruction::kFresh)
        roots[each.output(i)] = root_of(each.input(each.base(i)));
    }
    each.inputs = inputs;
    each.outputs = outputs;
    each.append_to(recording.words);
    if (!frees.empty()) Instruction{.form = kFree, .inputs = frees}.append_to(recording.words);
  }
  return recording;
}

bool Recording::does_the_same_as(const Recording& other) const {
  const auto alike = [](const Instruction& a, const Instruction& b) {
    return a.form == b.form && a.mesh == b.mesh && std::ranges::equal(a.inputs, b.inputs) &&
           std::ranges::equal(a.outputs, b.outputs) &&
           std::ranges::equal(a.immediates, b.immediates);
  };
  const auto captured = [](const Recording& recording) {
    return std::span(recording.inputs).subspan(recording.argument_count);
  };
  return argument_count == other.argument_count && results == other.results &&
         std::ranges::equal(captured(*this), captured(other)) &&
         std::ranges::equal(split(words), split(other.words), alike);
}

}  // namespace monarch::tensor
