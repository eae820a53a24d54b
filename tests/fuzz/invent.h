#pragma once

#include "fuzzer.h"
#include "monarch/wire/codec.h"

namespace monarch {

/// Makes any wire type from the fuzzer's bytes, mostly with small numbers, so that the ids in one
/// message meet those of the next. Random bytes seldom get that far past the decoder.
class Inventor {
 public:
  explicit Inventor(Input& input) : input_(input) {}

  template <class T>
  T get() {
    T value{};
    fill(value);
    return value;
  }
  unsigned below(unsigned bound) { return input_.number() % bound; }
  std::uint64_t number() {
    const auto small = input_.number();
    return small < 250 ? small % 20 : input_.number<std::uint64_t>();
  }
  /// Usually one of these, encoded.
  template <class... T>
  std::string bytes_of() {
    if (below(16) == 15) return input_.piece();
    return std::visit([](const auto& value) { return encode(value); }, get<std::variant<T...>>());
  }

 private:
  template <Scalar T>
  void fill(T& value) {
    value = static_cast<T>(number());
  }
  void fill(Duration& value) { value = std::chrono::seconds(below(20)); }
  void fill(bool& value) { value = below(2) != 0; }
  void fill(std::string& value) { value = input_.piece(8); }
  template <Record T>
  void fill(T& record) {
    std::apply([&](auto&... field) { (fill(field), ...); }, record.fields());
  }
  template <class T>
  void fill(std::vector<T>& items) {
    for (unsigned left = below(3); left > 0; --left) items.push_back(get<T>());
  }
  template <class T>
  void fill(std::optional<T>& value) {
    if (get<bool>()) value = get<T>();
  }
  template <class... T>
  void fill(std::variant<T...>& value) {
    const unsigned wanted = below(sizeof...(T));
    unsigned index = 0;
    ((index++ == wanted ? fill(value.template emplace<T>()) : void()), ...);
  }
  void fill(Extent& extent) { extent = {{"n"}, {below(20)}}; }
  void fill(Slice& slice) { slice = {below(20), {below(20)}, {1 + below(3)}}; }
  void fill(Shape& shape) { shape = {{"n"}, get<Slice>()}; }
  void fill(Ranges& ranges) {
    for (const auto [begin, end] : get<std::vector<Ranges::Span>>()) ranges.add(begin, end);
  }

  Input& input_;
};

}  // namespace monarch
