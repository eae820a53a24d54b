#include <gtest/gtest.h>

#include <map>

#include "monarch/tensor/log.h"
#include "monarch/tensor/recording.h"
#include "monarch/tensor/tensor_table.h"

namespace monarch::tensor {
namespace {

using Table = TensorTable<Word, Word>;
constexpr Word kSum = 0;
constexpr Word kFail = 1;
constexpr Word kLook = 2;

// Values are sums of the inputs and the site. A fault is the site of the instruction that failed.
struct Adder final : Table::Executor {
  std::optional<Word> execute(const Instruction& next, std::span<const Word> inputs,
                              const Word* cause, std::vector<Word>& outputs) override {
    if (next.form == kLook) seen = cause != nullptr ? -*cause : inputs[0];
    if (next.form == kFail) return next.site;
    Word sum = next.site;
    for (const Word input : inputs) sum += input;
    outputs.assign(next.output_count(), sum);
    return {};
  }
  Word discarded(const Instruction& next) override { return next.site; }
  Routine recording(Word /*id*/) override {
    return {own.words, own.results, std::make_unique<Adder>()};
  }

  Word seen = 0;
  Recording own;
};

class Tensors : public testing::Test {
 public:
  Handle issue(Word form, Word site, const std::vector<const Handle*>& inputs = {},
               bool writes = false, bool is_view = false) const {
    Words reads;
    reads.reserve(inputs.size());
    for (const Handle* input : inputs) reads.push_back(2 * input->id);
    if (writes) ++reads.front();
    Handle made(log, 0, is_view ? inputs.front()->storage : nullptr);
    const Words outputs{made.id, is_view ? 0 : Instruction::kFresh};
    const Words immediates{0};
    log->append({form, 0, site, reads, outputs, immediates});
    return made;
  }
  /// The value, or minus its fault.
  Word look(const Handle& tensor) {
    issue(kLook, 0, {&tensor});
    table.run(log->take(), adder);
    return adder.seen;
  }

  std::shared_ptr<Log> log = std::make_shared<Log>();
  Table table;
  Adder adder;
};

TEST_F(Tensors, AFaultReachesWhatDependsOnItAndEveryViewOfWhatIsWritten) {
  const Handle base = issue(kSum, 5);
  const Handle view = issue(kSum, 0, {&base}, false, true);
  const Handle earlier = issue(kSum, 1, {&base});
  const Handle bad = issue(kFail, 7);
  const Handle no_view = issue(kFail, 8, {&earlier}, false, true);
  issue(kSum, 0, {&view, &bad}, true);
  issue(kFail, 9, {&base}, true);
  EXPECT_EQ(look(base), -7);
  EXPECT_EQ(look(issue(kSum, 0, {&earlier, &view})), -7);
  EXPECT_EQ(look(no_view), -8);
  EXPECT_EQ(look(earlier), 6);
}

TEST_F(Tensors, WorkersFreeWhatTheControllerDrops) {
  const Handle kept = issue(kSum, 1);
  const Handle base = issue(kSum, 2);
  const Handle view = issue(kSum, 0, {&base}, false, true);
  issue(kSum, 3);
  look(kept);
  EXPECT_EQ(table.size(), 3U);
  view.drop("here");
  EXPECT_STREQ(base.storage->objection(false), "DROPPED");
  EXPECT_TRUE(log->await_work());
  look(kept);
  EXPECT_EQ(table.size(), 1U);
}

TEST_F(Tensors, DiscardedInstructionsChangeNothing) {
  const Handle kept = issue(kSum, 1);
  const std::size_t mark = log->mark();
  const Handle lost = issue(kFail, 4, {&kept}, true);
  log->discard_from(mark);
  EXPECT_EQ(look(kept), 1);
  EXPECT_EQ(look(lost), -4);
}

TEST_F(Tensors, ARecordingIsAFunctionOfItsArgumentsAndWhatItCaptures) {
  const Handle captured = issue(kSum, 100);
  const auto record = [&](const Handle& argument, const Handle& other) {
    log->begin_recording();
    const Handle view = issue(kSum, 0, {&other}, false, true);
    const Handle result = issue(kSum, 1, {&view, &argument}, true);
    return Recording::of(log->end_recording(), {argument.id}, {result.id});
  };
  adder.own = record(issue(kSum, 10), captured);
  EXPECT_TRUE(adder.own.does_the_same_as(record(issue(kSum, 20), captured)));
  EXPECT_FALSE(adder.own.does_the_same_as(record(issue(kSum, 20), issue(kSum, 100))));
  EXPECT_EQ(adder.own.written, std::vector({false, true}));
  const Handle argument = issue(kSum, 30);
  EXPECT_EQ(look(issue(kReplay, 0, {&argument, &captured})), 131);
  const Handle bad = issue(kFail, 3);
  EXPECT_EQ(look(issue(kReplay, 0, {&bad, &captured})), -3);
  EXPECT_EQ(look(captured), -3);
}

TEST_F(Tensors, TornInstructionsAreAnError) {
  issue(kSum, 1);
  Words words = log->take();
  words.pop_back();
  EXPECT_THROW(table.run(words, adder), Error);
}

}  // namespace
}  // namespace monarch::tensor
