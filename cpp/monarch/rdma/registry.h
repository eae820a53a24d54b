#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <set>

#include "monarch/device/memory.h"
#include "monarch/rdma/completion_queue.h"

namespace monarch::rdma {

/// A guard watches a word of the program's memory, which keeps its value for as long as some memory
/// stays where it is.
struct Guard {
  const std::uintptr_t* word = nullptr;
  std::uintptr_t value = 0;

  bool holds() const { return __atomic_load_n(word, __ATOMIC_RELAXED) == value; }
};

/// A region is memory that is being registered.
struct Region {
  device::Span memory;
  bool writable = true;
  std::vector<Guard> guards;
  std::uint64_t token = 0;  // for the completion queue
};

/// The registry holds the memory that a proc exposes. Any thread.
class Registry {
  struct Entry;

 public:
  /// A pin keeps a range's memory from being released.
  class Pin {
   public:
    const device::Span& memory() const { return memory_; }
    /// Throws `Error` if the buffer has been dropped since, or its memory has moved.
    void check() const;

   private:
    friend class Registry;
    std::shared_ptr<Entry> entry_;
    device::Span memory_;
  };

  struct Totals {
    std::uint64_t buffers = 0;
    std::uint64_t bytes = 0;
  };

  explicit Registry(CompletionQueue& completions) : completions_(completions) {}

  std::uint64_t add(Region region);
  /// Throws `Error` unless all of the range may be used so. It first waits for the announced writes
  /// that are past their deadlines.
  Pin pin(const Range& range, bool writes);
  /// Hold the result while writing for an asker who gives up at `deadline`, on `clock_reading`. If
  /// this process is frozen in the middle of a piece, no later transfer then overtakes that piece.
  [[nodiscard]] std::shared_ptr<void> announce_write(Duration deadline);
  /// Refuses new pins. The memory is released with the last one.
  void drop(std::uint64_t id);
  bool is_released(std::uint64_t id);
  /// Drops everything. What is pinned is never released, since another process may be copying it.
  void close();
  Totals totals();

 private:
  struct Entry : Region {
    std::uint64_t id = 0;
    std::size_t pins = 0;
    std::atomic<bool> dropped = false;
  };

  void release_if_unused(Entry& entry);

  CompletionQueue& completions_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::unique_ptr<Entry>> entries_;
  std::uint64_t bytes_ = 0;
  std::multiset<Duration> write_deadlines_;
  std::condition_variable write_ended_;
};

}  // namespace monarch::rdma
