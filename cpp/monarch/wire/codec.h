#pragma once

#include <bit>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "monarch/base/error.h"
#include "monarch/base/ranges.h"
#include "monarch/base/time.h"
#include "monarch/shape/shape.h"

namespace monarch {

static_assert(std::endian::native == std::endian::little, "numbers are sent as they lie in memory");

/// Changes whenever any format does. Processes of different versions refuse each other.
inline constexpr std::uint32_t kWireVersion = 5;

template <class T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, Duration>;
template <class T>
concept Record = requires(T record) { record.fields(); };

/// A writer encodes values in the wire format.
class Writer {
 public:
  std::string take() { return std::move(bytes_); }

  template <Scalar T>
  void put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <Record T>
  void put(const T& record) {
    std::apply([&](const auto&... field) { (put(field), ...); }, record.fields());
  }
  void put(const std::string& value) {
    put(std::uint64_t{value.size()});
    bytes_ += value;
  }
  template <class T>
  void put(const std::vector<T>& items) {
    put(std::uint64_t{items.size()});
    for (const T& item : items) put(item);
  }
  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <class... T>
  void put(const std::variant<T...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit([&](const auto& held) { this->put(held); }, value);
  }
  void put(const Extent& extent) {
    put(extent.labels());
    put(extent.sizes());
  }
  void put(const Slice& slice) {
    put(slice.offset());
    put(slice.sizes());
    put(slice.strides());
  }
  void put(const Shape& shape) {
    put(shape.extent().labels());
    put(shape.slice());
  }
  void put(const Ranges& ranges) { put(ranges.spans()); }

 private:
  std::string bytes_;
};

/// A reader decodes what a `Writer` wrote. It throws `Error` on anything else, and allocates no
/// more than a small multiple of its input.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool at_end() const { return rest_.empty(); }

  template <class T>
  T get() {
    T value{};
    read(value);
    return value;
  }

 private:
  std::string_view bytes(std::uint64_t count) {
    if (count > rest_.size()) throw Error(Code::protocol, "a message ends too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <Scalar T>
  void read(T& value) {
    std::memcpy(static_cast<void*>(&value), bytes(sizeof value).data(), sizeof value);
  }
  template <Record T>
  void read(T& record) {
    std::apply([&](auto&... field) { (read(field), ...); }, record.fields());
  }
  void read(bool& value) { value = get<std::uint8_t>() != 0; }
  void read(std::string_view& value) { value = bytes(get<std::uint64_t>()); }
  void read(std::string& value) { value = bytes(get<std::uint64_t>()); }
  template <class T>
  void read(std::vector<T>& items) {
    for (auto left = get<std::uint64_t>(); left > 0; --left) items.push_back(get<T>());
  }
  template <class T>
  void read(std::optional<T>& value) {
    if (get<bool>()) value = get<T>();
  }
  template <class... T>
  void read(std::variant<T...>& value) {
    const auto wanted = get<std::uint8_t>();
    if (wanted >= sizeof...(T)) throw Error(Code::protocol, "unknown message type ", int{wanted});
    std::uint8_t index = 0;
    ((index++ == wanted ? read(value.template emplace<T>()) : void()), ...);
  }
  void read(Extent& extent) {
    auto labels = get<Labels>();
    extent = {std::move(labels), get<Indices>()};
  }
  void read(Slice& slice) { slice = {get<Index>(), get<Indices>(), get<Indices>()}; }
  void read(Shape& shape) { shape = {get<Labels>(), get<Slice>()}; }
  void read(Ranges& ranges) {
    for (const auto [begin, end] : get<std::vector<Ranges::Span>>()) {
      if (begin >= end || (!ranges.empty() && begin <= ranges.spans().back().end)) {
        throw Error(Code::protocol, "a set of ranges is out of order");
      }
      ranges.add(begin, end);
    }
  }

  std::string_view rest_;
};

template <class T>
std::string encode(const T& value) {
  Writer writer;
  writer.put(value);
  return writer.take();
}

template <class T>
T decode(std::string_view bytes) {
  Reader reader(bytes);
  T value = reader.get<T>();
  if (!reader.at_end()) throw Error(Code::protocol, "a message has bytes left over");
  return value;
}

}  // namespace monarch
