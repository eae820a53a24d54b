// The C++ API end to end, with a real host agent and real procs.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <set>

#include "actor_types.h"
#include "monarch/io/process.h"
#include "monarch/mesh/meshes.h"
#include "samples.h"

namespace monarch {
namespace {

using namespace std::chrono_literals;
using Strings = std::vector<std::string>;

Instant soon() { return Clock::now() + kTestTimeout; }
Extent gpus(Index count) { return {{"gpus"}, {count}}; }

// Holds up an actor until another one in its proc opens it.
std::promise<void>& gate() {
  static std::promise<void> promise;
  return promise;
}

class Worker final : public Actor {
 public:
  std::string handle(const Context& context, const std::string& method,
                     std::string_view argument) override {
    if (method == "echo") return std::string(argument);
    if (method == "rank") return text(context.rank.rank());
    if (method == "pid") return text(getpid());
    if (method == "parent") return text(getppid());
    if (method == "log") return log_;
    if (method == "inflate") return sample_bytes(std::stoul(std::string(argument)), 0);
    if (method == "throw") throw std::runtime_error(std::string(argument));
    if (method == "throw_int") throw 1;  // NOLINT(*-exception-baseclass)
    if (method == "nest") {
      const ActorMesh children = ProcMesh(context, "inner", gpus(1)).spawn("child", "Worker");
      return children.call("pid").get().at(0);
    }
    if (method == "append") log_ += argument.substr(0, argument.find(' '));
    if (method == "wait") gate().get_future().wait();
    if (method == "open") gate().set_value();
    return {};
  }

 private:
  std::string log_;
};

[[maybe_unused]] const bool registered = [] {
  test_actor_types()["Worker"] = [](const Context&, std::string_view) {
    return std::make_unique<Worker>();
  };
  return true;
}();

// The text of the `Error` that `action` must throw.
std::string error_of(Code code, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_EQ(static_cast<int>(error.code()), static_cast<int>(code)) << error.what();
    return error.what();
  }
  return {};
}

std::string error_of(Code code, const Future& future) {
  return error_of(code, [&] { future.get(soon()); });
}

bool mentions(const std::string& report, std::string_view part) {
  return report.find(part) != std::string::npos;
}

Strings ask(const ActorMesh& actors, const std::string& method, std::string_view argument = {}) {
  return actors.call(method, argument).get(soon());
}

std::vector<pid_t> pids(const ActorMesh& actors, const std::string& method = "pid") {
  std::vector<pid_t> numbers;
  for (const std::string& pid : ask(actors, method)) numbers.push_back(std::stoi(pid));
  return numbers;
}

// True of a zombie too.
bool exists(pid_t pid) { return kill(pid, 0) == 0; }

bool disappears(pid_t pid) {
  for (const Instant deadline = soon(); exists(pid); std::this_thread::sleep_for(1ms)) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

// A controller with a `Worker` on each of its procs.
struct Job {
  explicit Job(const Extent& extent, const Limits& limits = {})
      : controller(MONARCH_HOST_PROGRAM, limits), procs(controller.context(), "procs", extent) {}

  ActorMesh gpu(Index index) const { return workers.view(workers.shape().at("gpus", index)); }
  Failure failure() { return controller.next_failure(soon()).value_or(Failure{.report = "none"}); }

  Controller controller;
  ProcMesh procs;
  ActorMesh workers = procs.spawn("workers", "Worker");
};

TEST(Meshes, ACallReachesExactlyItsViewAndAnswersByRank) {
  const Job job(Extent({"hosts", "gpus"}, {2, 2}));
  const auto all = pids(job.workers);
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), 4);
  EXPECT_EQ(ask(job.workers, "rank"), (Strings{"0", "1", "2", "3"}));
  EXPECT_EQ(pids(job.gpu(1)), (std::vector{all[1], all[3]}));
  EXPECT_EQ(ask(job.gpu(1), "rank"), (Strings{"0", "1"}));
  job.gpu(0).broadcast("append", "x");
  EXPECT_EQ(ask(job.workers, "log"), (Strings{"x", "", "x", ""}));
}

TEST(Meshes, OrderHoldsAcrossViewsSizesAndFlowControl) {
  const Job job(
      gpus(2),
      {.mailbox_bytes = 100'000, .send_queue_bytes = 1'000'000, .segment_pool_bytes = 1'000'000});
  Strings expected(2);
  for (std::size_t i = 0; i < 1500; ++i) {
    const std::string entry = text(i, ",");
    const std::string argument = entry + std::string(i % 7 == 0 ? i * 300 : 1, ' ');
    const std::size_t target = i % 3;  // 2 is both
    const ActorMesh view = target == 2 ? job.workers : job.gpu(static_cast<Index>(target));
    if (i % 2 == 0) {
      view.broadcast("append", argument);
    } else {
      view.call("append", argument);
    }
    if (target != 1) expected[0] += entry;
    if (target != 0) expected[1] += entry;
  }
  EXPECT_EQ(ask(job.workers, "log"), expected);
}

TEST(Meshes, ManyThreadsEachGetTheirOwnReplies) {
  const Job job(gpus(2), {.mailbox_bytes = 500'000, .segment_pool_bytes = 2'000'000});
  const auto caller = [&](std::size_t seed) {
    constexpr std::array<std::size_t, 7> kSizes{0, 10, 70'000, 100, 300'000, 5000, 1};
    for (std::size_t i = seed; i < seed + 300; ++i) {
      const std::string bytes = sample_bytes(i % 97 == 0 ? 2'500'000 : kSizes.at(i % 7), i);
      const ActorMesh view = i % 3 == 2 ? job.workers : job.gpu(static_cast<Index>(i % 3));
      for (const std::string& reply : ask(view, "echo", bytes)) ASSERT_TRUE(reply == bytes) << i;
    }
  };
  std::vector<std::future<void>> threads;
  while (threads.size() < 6) {
    threads.push_back(std::async(std::launch::async, caller, threads.size() * 1000));
  }
  for (auto& thread : threads) thread.get();
}

TEST(Meshes, AFullMailboxRefusesItsSenderAndDelaysNoOtherActor) {
  const Job job(gpus(1),
                {.mailbox_bytes = 10'000, .send_queue_bytes = 20'000, .send_timeout = 50ms});
  const ActorMesh neighbour = job.procs.spawn("neighbour", "Worker");
  const Future held = job.workers.call("wait");
  std::optional<Future> last;
  std::string accepted;
  error_of(Code::mailbox_full, [&] {
    for (; accepted.size() < 40; accepted += 'x') {
      last = job.workers.call("append", "x" + std::string(1000, ' '));
    }
  });
  error_of(Code::timeout, [&] { held.get(Clock::now()); });
  ask(neighbour, "open");
  held.get(soon());
  last.value().get(soon());
  EXPECT_EQ(ask(job.workers, "log"), Strings{accepted});
}

TEST(Meshes, AnExceptionGoesToTheCallerAndTheActorLivesOn) {
  const Job job(gpus(2));
  EXPECT_EQ(error_of(Code::raised, job.workers.call("throw", "oops")), "rank 0 threw: oops");
  EXPECT_EQ(ask(job.workers, "echo", "hi"), (Strings{"hi", "hi"}));
}

TEST(Meshes, AnExceptionOfAnyTypeEndsTheCall) {
  const Job job(gpus(1));
  error_of(Code::raised, job.workers.call("throw_int"));
}

TEST(Meshes, AnExceptionWithNoCallerFailsThatActorAlone) {
  Job job(gpus(2));
  job.gpu(1).broadcast("throw", "oops");
  EXPECT_PRED2(mentions, error_of(Code::unreachable, job.gpu(1).call("echo")), "oops");
  EXPECT_PRED2(mentions, job.failure().report, "workers{'gpus': 1/2} failed: oops");
  EXPECT_EQ(ask(job.gpu(0), "echo", "hi"), Strings{"hi"});
  EXPECT_EQ(ask(job.procs.spawn("more", "Worker"), "rank"), (Strings{"0", "1"}));
}

TEST(Meshes, AHugeFailureReportCostsOnlyItsActor) {
  Job job(gpus(1));
  job.workers.broadcast("throw", std::string(kRouteBytesMax, 'x'));
  const Failure failure = job.failure();
  ASSERT_TRUE(failure.cause == Cause::error) << failure.report.substr(0, 200);
  EXPECT_EQ(ask(job.procs.spawn("more", "Worker"), "rank"), Strings{"0"});
}

TEST(Meshes, BadRequestsFailAloneAndNameTheirCause) {
  Job job(gpus(1), {.message_bytes_max = 100'000});
  for (const Index count : {0, 1'000'000}) {
    error_of(Code::invalid_argument, [&] { ProcMesh(job.controller.context(), "", gpus(count)); });
  }
  error_of(Code::invalid_argument, [&] { job.workers.call("echo", std::string(100'001, 'x')); });
  EXPECT_PRED2(mentions, error_of(Code::raised, job.workers.call("inflate", "100001")), "limit");
  error_of(Code::unreachable, job.procs.spawn("odd", "Unknown").call("echo"));
  EXPECT_PRED2(mentions, job.failure().report, "no actor type Unknown");
  error_of(Code::system, [] { const Controller controller("/no/such/program"); });
  EXPECT_EQ(ask(job.workers, "echo", "hi"), Strings{"hi"});
}

TEST(Meshes, AViewThatIsEmptyOrOutsideTheMeshIsRefused) {
  const Job job(gpus(1));
  for (const Index count : {0, 2}) {
    error_of(Code::invalid_argument, [&] { ask(job.workers.view(Shape(gpus(count))), "echo"); });
  }
}

TEST(Meshes, TheLongestTimeOutsMeanNever) {
  const Job job(gpus(1), {.first_proc_timeout = Duration::max(),
                          .next_proc_timeout = Duration::max(),
                          .stop_timeout = Duration::max(),
                          .cleanup_timeout = Duration::max(),
                          .exit_timeout = Duration::max()});
  EXPECT_EQ(ask(job.workers, "echo", "hi"), Strings{"hi"});
}

TEST(Meshes, AKilledProcEndsItsCallsAndIsReportedOnce) {
  Job job(gpus(2), {.mailbox_bytes = 1000});
  const pid_t victim = pids(job.workers).at(1);
  std::vector<Future> calls{job.gpu(1).call("wait")};
  while (calls.size() < 10) calls.push_back(job.workers.call("echo", sample_bytes(100'000, 0)));
  kill(victim, SIGKILL);
  for (const Future& call : calls) {
    EXPECT_PRED2(mentions, error_of(Code::unreachable, call), "SIGKILL");
  }
  error_of(Code::unreachable, job.workers.call("echo"));
  const Failure failure = job.failure();
  EXPECT_EQ(failure.pid, victim);
  EXPECT_EQ(failure.signal, SIGKILL);
  EXPECT_EQ(ask(job.gpu(0), "echo", "hi"), Strings{"hi"});
  job.procs.stop().get(soon());
  EXPECT_FALSE(job.controller.next_failure(Clock::now()));
}

TEST(Meshes, AKillInMidTrafficCorruptsNoReplyAndEndsEveryCall) {
  for (int round = 1; round <= 4; ++round) {
    Job job(gpus(1), {.segment_pool_bytes = 500'000});
    const pid_t victim = pids(job.workers).at(0);
    const std::string bytes = sample_bytes(400'000, round);
    std::vector<Future> calls;
    while (calls.size() < 30) calls.push_back(job.workers.call("echo", bytes));
    calls.at(round).get(soon());
    kill(victim, SIGKILL);
    calls.push_back(job.workers.call("wait"));
    error_of(Code::unreachable, [&] {
      for (const Future& call : calls) ASSERT_TRUE(call.get(soon()).at(0) == bytes);
    });
    error_of(Code::unreachable, calls.back());
    EXPECT_EQ(job.failure().signal, SIGKILL);
  }
}

TEST(Meshes, AKilledAgentEndsTheCallsAndTheProcs) {
  Job job(gpus(1));
  const pid_t proc = pids(job.workers).at(0);
  const pid_t agent = pids(job.workers, "parent").at(0);
  const Future held = job.workers.call("wait");
  kill(agent, SIGKILL);
  EXPECT_PRED2(mentions, error_of(Code::unreachable, held), "host agent");
  EXPECT_TRUE(job.failure().cause == Cause::died);
  EXPECT_TRUE(disappears(proc));
}

TEST(Meshes, NestedProcsEndWithTheirOwner) {
  Job job(gpus(2));
  const auto owners = pids(job.workers);
  const auto children = pids(job.workers, "nest");
  kill(owners[0], SIGKILL);
  EXPECT_EQ(job.failure().pid, owners[0]);
  EXPECT_TRUE(disappears(children[0]));
  EXPECT_TRUE(exists(children[1]));
  job.workers.stop().get(soon());
  EXPECT_FALSE(exists(children[1]));
}

TEST(Meshes, AnUnhandledFailureClimbsToTheController) {
  Job job(gpus(1));
  kill(pids(job.workers, "nest").at(0), SIGKILL);
  const std::string report = job.failure().report;
  EXPECT_PRED2(mentions, report, "actor workers");
  EXPECT_PRED2(mentions, report, "SIGKILL");
}

TEST(Meshes, StopAnswersEarlierCallsAndReapsTheProcs) {
  Job job(gpus(2), {.mailbox_bytes = 1000});
  const auto procs = pids(job.workers);
  std::vector<Future> calls;
  while (calls.size() < 100) calls.push_back(job.workers.call("rank"));
  job.procs.stop().get(soon());
  for (const Future& call : calls) EXPECT_EQ(call.get(soon()), (Strings{"0", "1"}));
  for (const pid_t proc : procs) EXPECT_FALSE(exists(proc));
  EXPECT_PRED2(mentions, error_of(Code::unreachable, job.workers.call("echo")), "stopped");
  job.procs.stop().get(soon());
  EXPECT_FALSE(job.controller.next_failure(Clock::now()));
}

TEST(Meshes, StopEndsAStuckActorAndAFrozenProc) {
  const Job job(gpus(2), {.stop_timeout = 100ms, .cleanup_timeout = 100ms, .exit_timeout = 500ms});
  const auto procs = pids(job.workers);
  const Future held = job.workers.call("wait");
  kill(procs[1], SIGSTOP);
  job.procs.stop().get(soon());
  error_of(Code::unreachable, held);
  for (const pid_t proc : procs) EXPECT_FALSE(exists(proc));
}

TEST(Meshes, HandlesThatOutliveTheControllerGiveErrors) {
  const ActorMesh workers = Job(gpus(1)).workers;
  error_of(Code::unreachable, workers.call("echo", sample_bytes(100'000, 0)));
  workers.stop().get(soon());
}

TEST(Meshes, ControllersLeaveNothingBehindWheneverTheyEnd) {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto before = descriptors();
  for (int round = 0; round < 21; ++round) {
    const Job job(gpus(2));
    if (round % 3 == 1) job.workers.call("nest");
    if (round % 3 == 2) ask(job.workers, "echo", sample_bytes(100'000, 0));
  }
  EXPECT_EQ(descriptors(), before);
  EXPECT_TRUE(waitpid(-1, nullptr, WNOHANG) == -1 && errno == ECHILD);
}

}  // namespace
}  // namespace monarch
