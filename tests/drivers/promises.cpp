// `promises NAME VENDOR LIBRARY` checks one promise of device/memory.h on a fake driver.
// test_drivers.py runs each in a process of its own, since a driver stays loaded.

#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "fake_driver.h"
#include "monarch/base/check.h"
#include "monarch/device/memory.h"
#include "monarch/io/library.h"

// The first use loads the fake, by its path and privately, as torch loads the real one.
#define FAKE(name) io::Library(fake_path).find<decltype(fake_##name)>("fake_" #name)

#define PROMISE(name)                                              \
  void name();                                                     \
  const bool name##_listed = promises.emplace(#name, name).second; \
  void name()

namespace monarch::device {
namespace {

std::map<std::string, void (*)()> promises;
Vendor vendor;
std::string fake_path;

Gpu gpu(int index, std::uintptr_t stream = 0) { return {vendor, index, stream}; }

Span on_cpu(std::string& text) { return {text.data(), text.size()}; }

Span on_gpu(int index, const std::string& text, bool shareable = true) {
  char* address = FAKE(allocate)(index, text.size(), shareable);
  FAKE(write)(address, text.data(), text.size());
  return {address, text.size(), gpu(index)};
}

std::string contents(const Span& span) {
  std::string text(span.size, '?');
  FAKE(read)(text.data(), span.data, span.size);
  return text;
}

FakeCounters counters() {
  FakeCounters now;
  FAKE(counters)(&now);
  return now;
}

std::string error_of(const std::function<void()>& action) try {
  action();
  return "no error";
} catch (const Error& error) {
  return error.what();
}

void in_another_process(const std::function<void()>& action) {
  const pid_t child = fork();
  if (child == 0) {
    action();
    _exit(0);
  }
  int status = -1;
  MONARCH_CHECK(waitpid(child, &status, 0) == child && status == 0);
}

PROMISE(the_cpu_needs_no_driver) {
  std::string text = "abcdef";
  copy(on_cpu(text).part(2, 4), on_cpu(text).part(0, 4));
  MONARCH_CHECK(text == "ababcd");
  MONARCH_CHECK(share(on_cpu(text)).empty());
}

PROMISE(a_missing_driver_is_an_error_until_it_is_loaded) {
  const std::string error = error_of([] { Fence{gpu(0)}; });
  MONARCH_CHECK(error.find(vendor == Vendor::cuda ? "libcuda.so.1" : "libamdhip64.so") !=
                std::string::npos);
  const io::Library loaded(fake_path);
  MONARCH_CHECK(Fence(gpu(0)).passed());
}

PROMISE(a_copy_is_done_when_it_returns) {
  std::string source = "abcd", result = "....";
  const Span first = on_gpu(0, "------"), second = on_gpu(0, "----"), far = on_gpu(1, "----");
  copy(first.part(1, 4), on_cpu(source));
  MONARCH_CHECK(contents(first) == "-abcd-");
  copy(second, first.part(2, 4));
  MONARCH_CHECK(contents(second) == "bcd-");
  copy(far, second);
  MONARCH_CHECK(contents(far) == "bcd-");
  copy(on_cpu(result), far);
  MONARCH_CHECK(result == "bcd-");
  copy(first.part(0, 0), Span{});
  MONARCH_CHECK(counters().copies == 4);
}

PROMISE(a_copy_on_a_gpu_may_overlap) {
  std::string text((9U << 20U) + 1, '?');  // a few pieces
  for (std::size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(i % 251);
  const Span memory = on_gpu(0, text);
  const std::size_t size = text.size() - 7;
  for (const auto& [to, from] : {std::pair{7, 0}, {0, 5}, {3, 3}}) {
    copy(memory.part(to, size), memory.part(from, size));
    copy(on_cpu(text).part(to, size), on_cpu(text).part(from, size));
    MONARCH_CHECK(contents(memory) == text);
  }
}

PROMISE(a_copy_waits_for_none_of_the_programs_streams) {
  Span memory = on_gpu(0, "old");
  memory.gpu->stream = FAKE(new_stream)(0);
  FAKE(hold)(0, 0);
  FAKE(hold)(0, memory.gpu->stream);
  FAKE(queue_write)(0, memory.gpu->stream, memory.data, "new", 3);
  std::string result = "...";
  copy(on_cpu(result), memory);
  MONARCH_CHECK(result == "old");
}

PROMISE(a_fence_waits_for_earlier_work_on_its_stream_only) {
  const std::uintptr_t side = FAKE(new_stream)(1);
  for (const std::uintptr_t stream : {std::uintptr_t{0}, side}) {
    const Fence before(gpu(1, stream));
    FAKE(hold)(1, stream);
    const Fence behind(gpu(1, stream));
    MONARCH_CHECK(before.passed() && !behind.passed());
    MONARCH_CHECK(Fence(gpu(0)).passed() && Fence(gpu(1, stream == 0 ? side : 0)).passed());
    MONARCH_CHECK(FAKE(last_error)() == 0);
    FAKE(release)(1, stream);
    MONARCH_CHECK(behind.passed() && counters().events == 2);
  }
  MONARCH_CHECK(counters().events == 0);
}

PROMISE(any_thread_may_free_pinned_memory) {
  const Span memory = on_gpu(1, "abcd");
  auto pinned = allocate_pinned(gpu(1), 4);
  copy({pinned.get(), 4}, memory);
  MONARCH_CHECK(std::string(pinned.get(), 4) == "abcd" && counters().pinned_bytes == 4);
  std::thread([&] { pinned.reset(); }).join();
  MONARCH_CHECK(counters().pinned_bytes == 0);
}

PROMISE(the_thread_keeps_its_gpu) {
  const Span memory = on_gpu(1, "ab");
  std::string text = "abc";
  for (const int before : {FAKE(current_gpu)(), 0, 1}) {
    FAKE(set_current_gpu)(before);
    MONARCH_CHECK(Fence(gpu(1)).passed() && !share(memory).empty());
    MONARCH_CHECK(error_of([&] { copy(memory.part(0, 3), on_cpu(text)); }) != "no error");
    MONARCH_CHECK(FAKE(current_gpu)() == before);
  }
}

PROMISE(an_error_names_the_call_and_the_reason_and_does_not_stick) {
  const io::Library loaded(fake_path);
  const bool cuda = vendor == Vendor::cuda;
  MONARCH_CHECK(error_of([] { Fence{gpu(7)}; }) == text(cuda ? "cuDeviceGet" : "hipSetDevice",
                                                        " failed: invalid device ordinal (101)"));
  {
    const Fence fence(gpu(0));
    FAKE(set_faulted)(true);
    MONARCH_CHECK(error_of([&] { fence.passed(); }) ==
                  text(cuda ? "cuEventQuery" : "hipEventQuery",
                       " failed: an illegal memory access was encountered (700)"));
  }
  MONARCH_CHECK(FAKE(last_error)() == 0);
}

PROMISE(a_fence_that_fails_leaves_no_event) {
  const std::uintptr_t elsewhere = FAKE(new_stream)(1);
  MONARCH_CHECK(error_of([&] { Fence{gpu(0, elsewhere)}; }).ends_with("resource handle (400)"));
  MONARCH_CHECK(counters().events == 0);
}

PROMISE(another_process_reads_and_writes_the_shared_part) {
  const Span memory = on_gpu(0, "abcdefgh");
  const std::string shared = share(memory.part(2, 4));
  in_another_process([&] {
    const auto borrowed = borrow(gpu(1), shared, 3);
    const Span part{borrowed.get(), 3, gpu(1)};
    std::string text = "...";
    copy(on_cpu(text), part);
    MONARCH_CHECK(text == "cde");
    copy(part, on_gpu(1, "XYZ"));
  });
  MONARCH_CHECK(contents(memory) == "abXYZfgh");
}

PROMISE(a_handle_opens_once_for_each_gpu_and_closes_with_its_last_user) {
  const Span memory = on_gpu(0, "abcdefgh");
  const std::string head = share(memory.part(0, 4)), tail = share(memory.part(4, 4));
  in_another_process([&] {
    auto first = borrow(gpu(0), head, 4), second = borrow(gpu(0), tail, 4);
    first.reset();
    MONARCH_CHECK(contents({second.get(), 4}) == "efgh");
    MONARCH_CHECK(counters().ipc_opens == 1 && counters().ipc_closes == 0);
    MONARCH_CHECK(borrow(gpu(1), head, 4) != nullptr);
    second.reset();
    MONARCH_CHECK(counters().ipc_opens == 2 && counters().ipc_closes == 2);
  });
}

PROMISE(threads_borrow_and_return_a_handle_at_once) {
  const std::string shared = share(on_gpu(0, "abcd"));
  in_another_process([&] {
    std::vector<std::thread> threads(4);
    for (std::thread& thread : threads) {
      thread = std::thread([&] {
        for (int round = 0; round < 300; ++round) {
          std::this_thread::yield();
          const auto borrowed = borrow(gpu(0), shared, 4);
          MONARCH_CHECK(borrowed && contents({borrowed.get(), 4}) == "abcd");
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    MONARCH_CHECK(counters().ipc_opens == counters().ipc_closes);
  });
}

PROMISE(what_the_driver_cannot_share_or_open_is_no_error) {
  MONARCH_CHECK(share(on_gpu(0, "abcd", false)).empty());
  const Span memory = on_gpu(0, "abcd"), freed = on_gpu(0, "abcd");
  MONARCH_CHECK(share(memory.part(2, 3)).empty());
  const std::string shared = share(memory), stale = share(freed);
  FAKE(free)(freed.data);
  MONARCH_CHECK(!borrow(gpu(0), shared, 4));  // not in the process that owns it
  in_another_process([&] {
    MONARCH_CHECK(!borrow(gpu(0), "", 4) && !borrow(gpu(0), stale, 4));
    MONARCH_CHECK(!borrow({vendor == Vendor::cuda ? Vendor::hip : Vendor::cuda}, shared, 4));
    FAKE(set_isolated)(true);
    MONARCH_CHECK(!borrow(gpu(0), shared, 4) && FAKE(last_error)() == 0);
    FAKE(set_isolated)(false);
    MONARCH_CHECK(borrow(gpu(0), shared, 4) != nullptr);
  });
}

PROMISE(nothing_is_borrowed_out_of_bounds) {
  const std::string shared = share(on_gpu(0, "abcdefgh").part(2, 4));
  in_another_process([&] {
    MONARCH_CHECK(error_of([&] { borrow(gpu(0), shared, 5); }).ends_with("only 4 are shared"));
    MONARCH_CHECK(error_of([&] { borrow(gpu(0), shared.substr(1), 4); }).starts_with("malformed"));
    for (const std::size_t from_end : {16, 8}) {  // the offset, and the size
      std::string corrupt = shared;
      corrupt.replace(corrupt.size() - from_end, 8, 8, '\xff');
      MONARCH_CHECK(error_of([&] { borrow(gpu(0), corrupt, 4); }).ends_with("its allocation"));
    }
    MONARCH_CHECK(counters().ipc_opens == 2 && counters().ipc_closes == 2);
  });
}

}  // namespace
}  // namespace monarch::device

int main(int count, char** arguments) {
  using namespace monarch::device;
  MONARCH_CHECK(count == 4);
  vendor = std::string(arguments[2]) == "cuda" ? Vendor::cuda : Vendor::hip;
  fake_path = arguments[3];
  promises.at(arguments[1])();
}
