#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "monarch/host/proc_record.h"
#include "monarch/telemetry/status_provider.h"

namespace monarch::telemetry {
namespace {

std::vector<Event> events_in(const std::string& bytes) {
  std::vector<Event> events(bytes.size() / sizeof(Event));
  std::ranges::copy(bytes, reinterpret_cast<char*>(events.data()));
  return events;
}

void record_numbers(std::uint64_t first, std::uint64_t end) {
  for (std::uint64_t n = first; n < end; ++n) {
    record(Event{.call = CallId{n}, .other = n}.named(std::to_string(n)));
  }
}

TEST(History, AReaderGetsOnlyWholeEventsWhileThreadsOverwriteThem) {
  const History history(open_history());
  const std::uint64_t before = history.count();
  constexpr std::uint64_t kEach = 4 * kEventsMax;
  std::jthread one(record_numbers, 0, kEach);
  std::jthread other(record_numbers, kEach, 2 * kEach);
  for (std::uint64_t count = before; count < before + (2 * kEach);) {
    count = history.count();
    for (const Event& event : events_in(history.read(before, count))) {
      ASSERT_EQ(event.call, CallId{event.other});
      ASSERT_EQ(event.name.data(), std::to_string(event.other));
    }
  }
}

TEST(ProcRecord, EachReaderGetsEachEventOnceAndTheLastOutliveTheirProc) {
  host::ProcRecord record;
  record.reported_in(open_history());
  const auto take = [&](std::uint64_t reader) {
    Json ignored;
    return events_in(record.tell_events({.reader = reader}, ignored));
  };
  take(1);
  record_numbers(0, 5);
  EXPECT_EQ(take(1).size(), 5);
  record_numbers(5, 2000);
  record.ended({.cause = Cause::died});
  EXPECT_EQ(take(1).size(), host::ProcRecord::kLastEventsMax);
  EXPECT_TRUE(take(1).empty());
  EXPECT_EQ(take(2).back().other, 1999);
}

TEST(ProcRecord, OutputIsBounded) {
  host::ProcRecord record;
  for (int i = 0; i < 100'000; ++i) record.wrote(false, text("line ", i, "\n"));
  Json out;
  record.tell_output({}, out);
  EXPECT_LT(out.text().size(), 2 * host::ProcRecord::kOutputBytesMax);
  EXPECT_NE(out.text().find("line 99999\\u000a"), std::string::npos);
}

TEST(StatusProvider, IsHeardOnlyWhileItLives) {
  const std::size_t before = StatusProvider::describe_all().size();
  {
    const StatusProvider provider(
        [] { return Json().set("name", "a\"b").set("ranks", Ranges(1, 3)); });
    EXPECT_EQ(StatusProvider::describe_all().back().text(),
              R"({"name":"a\u0022b","ranks":[[1,3]]})");
  }
  EXPECT_EQ(StatusProvider::describe_all().size(), before);
}

}  // namespace
}  // namespace monarch::telemetry
