#pragma once

#include <cstddef>
#include <cstdint>

// What a fake driver offers to tests, beside the vendor's functions. It has two GPUs. A stream of 0
// is the default stream of `gpu`. Any thread; misuse aborts.
extern "C" {

/// Of this process.
struct FakeCounters {
  std::int64_t ipc_opens;
  std::int64_t ipc_closes;
  std::int64_t copies;
  std::int64_t pinned_bytes;  // live
  std::int64_t events;        // live
};

/// Zeroed memory that the CPU cannot touch. Unless `shareable`, it is like an expandable segment.
char* fake_allocate(int gpu, std::size_t size, bool shareable);
void fake_free(char* address);
void fake_read(void* to, const char* address, std::size_t size);
void fake_write(char* address, const void* from, std::size_t size);

std::uintptr_t fake_new_stream(int gpu);
/// Keeps a stream busy until `fake_release`, which does the writes that were queued meanwhile.
void fake_hold(int gpu, std::uintptr_t stream);
void fake_queue_write(int gpu, std::uintptr_t stream, char* address, const void* from,
                      std::size_t size);
void fake_release(int gpu, std::uintptr_t stream);

/// While set, work on a GPU fails as it does after a kernel's illegal access.
void fake_set_faulted(bool faulted);
/// While set, no IPC handle opens, as between GPUs that cannot reach each other.
void fake_set_isolated(bool isolated);

/// Of the calling thread. On CUDA, -1 stands for no context.
int fake_current_gpu();
void fake_set_current_gpu(int gpu);
/// What HIP would report after the calling thread's next kernel. Always 0 on CUDA.
int fake_last_error();

void fake_counters(FakeCounters* counters);
}
