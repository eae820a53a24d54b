#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <utility>

namespace monarch {

/// This is a bounded map, which forgets its oldest entry when it is full. A key keeps its first
/// value.
template <class Key, class Value, std::size_t Capacity = 4096>
class Recent {
 public:
  void remember(const Key& key, Value value) {
    if (!values_.emplace(key, std::move(value)).second) return;
    order_.push_back(key);
    if (order_.size() <= Capacity) return;
    values_.erase(order_.front());
    order_.pop_front();
  }

  template <class Predicate>
  void forget_if(Predicate unwanted) {
    std::erase_if(order_, [&](const Key& key) {
      return unwanted(key, values_.at(key)) && values_.erase(key) == 1;
    });
  }

  /// Null if unknown. Valid until the next `remember`.
  const Value* find(const Key& key) const {
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }

  const std::map<Key, Value>& entries() const { return values_; }

 private:
  std::map<Key, Value> values_;
  std::deque<Key> order_;
};

/// The value for `key` in a standard map, or null.
template <class Map>
auto* find(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace monarch
