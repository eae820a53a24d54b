#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "monarch/base/ids.h"
#include "monarch/base/ranges.h"
#include "monarch/base/time.h"

namespace monarch::telemetry {

/// This builds a JSON object, for a reader that is not written in C++. Bytes that are no UTF-8 pass
/// as they are.
class Json {
 public:
  template <class Value>
  Json& set(std::string_view name, const Value& value) {
    out_ += out_.empty() ? "\"" : ",\"";
    out_.append(name).append("\":");
    put(value);
    return *this;
  }
  std::string text() const { return "{" + out_ + "}"; }

 private:
  template <class Number>
    requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  void put(Number number) {
    if constexpr (std::is_same_v<Number, bool>) {
      out_ += number ? "true" : "false";
    } else if constexpr (std::is_enum_v<Number>) {
      out_ += std::to_string(static_cast<std::underlying_type_t<Number>>(number));
    } else if constexpr (std::is_floating_point_v<Number>) {
      put_real(number);
    } else {
      out_ += std::to_string(number);
    }
  }
  template <class Item>
  void put(const std::vector<Item>& items) {
    out_ += '[';
    for (const Item& item : items) {
      if (&item != items.data()) out_ += ',';
      put(item);
    }
    out_ += ']';
  }
  void put(std::string_view text);
  void put(Duration duration) { put_real(in_seconds(duration)); }
  void put(const Json& object) { out_ += object.text(); }
  void put(const Ranges& ranges) { put(ranges.spans()); }
  void put(const Ranges::Span& span) { put(std::vector{span.begin, span.end}); }
  void put_real(double number);

  std::string out_;
};

}  // namespace monarch::telemetry
