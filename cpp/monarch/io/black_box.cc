#include "monarch/io/black_box.h"

#include <unistd.h>

#include <algorithm>

namespace monarch::io {

Fd BlackBox::make_memory() {
  Fd memory = io::make_memory("monarch-black-box", sizeof(Slots));
  lseek(memory.get(), 0, SEEK_END);
  return memory;
}

BlackBox::BlackBox(Fd memory) : memory_(std::move(memory)), mapping_(memory_, sizeof(Slots)) {}

void BlackBox::record(InboxId actor, std::string_view name, std::string_view method) {
  auto* holder = std::ranges::find(holders_, actor);
  if (holder == holders_.end()) holder = std::ranges::find(holders_, kRootInbox);
  if (holder == holders_.end()) return;
  *holder = actor;
  Slot& slot = slots().at(holder - holders_.begin());
  std::size_t size = 0;
  if (!method.empty()) {
    for (const std::string_view part : {name, std::string_view("."), method}) {
      size += part.copy(slot.data() + size, slot.size() - 1 - size);
    }
  }
  slot.at(size) = '\0';
}

void BlackBox::forget(InboxId actor) {
  record(actor, {}, {});
  std::ranges::replace(holders_, actor, kRootInbox);
}

std::vector<std::string> BlackBox::running() const {
  std::vector<std::string> names;
  for (const Slot& slot : slots()) {
    if (slot[0] != '\0') names.emplace_back(slot.begin(), std::ranges::find(slot, '\0'));
  }
  return names;
}

std::string BlackBox::crash_text() const {
  constexpr std::size_t kBytesMax = 256U << 10U;
  std::string text(kBytesMax, '\0');
  text.resize(std::max<ssize_t>(pread(fd(), text.data(), text.size(), sizeof(Slots)), 0));
  return text;
}

}  // namespace monarch::io
