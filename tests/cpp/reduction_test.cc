#include "monarch/collective/reduction.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

namespace monarch::collective {
namespace {

using Halves = std::vector<std::uint16_t>;

class Reductions : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    if (GetParam() > best_isa()) GTEST_SKIP() << "this processor lacks the instructions";
  }

  template <class T>
  static std::vector<T> reduce(std::string_view type, Reduction how,
                               const std::vector<std::vector<T>>& inputs) {
    std::vector<Reducer::Source> sources;
    sources.reserve(inputs.size());
    for (const auto& input : inputs)
      sources.push_back({reinterpret_cast<const char*>(input.data())});
    std::vector<T> output(inputs[0].size());
    Reducer({type, sizeof(T)}, how, 1, static_cast<int>(inputs.size()), GetParam())
        .reduce(sources, output.size() * sizeof(T), reinterpret_cast<char*>(output.data()), false);
    return output;
  }
};

INSTANTIATE_TEST_SUITE_P(Each, Reductions, testing::Values(Isa::baseline, Isa::avx2, Isa::avx512));

TEST_P(Reductions, FloatsAreAddedInTheOrderGivenAtEveryLength) {
  for (const std::size_t size : {0, 1, 15, 16, 17, 1023, 1024, 1025, 5003}) {
    std::vector inputs(5, std::vector<float>(size));
    std::vector<float> wanted(size);
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      for (std::size_t i = 0; i < size; ++i)
        wanted[i] += inputs[rank][i] = std::sin(static_cast<float>(i * 7 + rank));
    }
    EXPECT_EQ(reduce("float32", Reduction::sum, inputs), wanted) << size;
  }
}

// Two neighbours have a tie as their mean, so this checks each value and each rounding boundary.
TEST_P(Reductions, EveryHalfSurvivesAndEveryTieRoundsToEven) {
  for (const auto& [type, infinity] : {std::pair("float16", 0x7C00), {"bfloat16", 0x7F00}}) {
    for (const int sign : {0, 0x8000}) {
      Halves lower(infinity - 1);
      Halves upper(lower.size());
      std::iota(lower.begin(), lower.end(), sign);
      std::iota(upper.begin(), upper.end(), sign + 1);
      Halves even = upper;
      for (std::uint16_t& half : even) half &= ~1U;
      EXPECT_TRUE(reduce<std::uint16_t>(type, Reduction::sum, {upper}) == upper) << type;
      EXPECT_TRUE(reduce<std::uint16_t>(type, Reduction::average, {lower, upper}) == even) << type;
    }
  }
}

TEST_P(Reductions, HalvesOverflowOnlyAtTheEnd) {
  const Halves most{0x7BFF};
  const Halves least{0xFBFF};
  EXPECT_EQ(reduce<std::uint16_t>("float16", Reduction::sum, {most, most, least}), most);
  EXPECT_EQ(reduce<std::uint16_t>("float16", Reduction::sum, {most, most}), Halves{0x7C00});
}

TEST_P(Reductions, ANanWinsFromAnyRankAndIntegersWrap) {
  for (const Reduction how : {Reduction::min, Reduction::max, Reduction::sum}) {
    for (const float value : reduce<float>("float32", how, {{NAN, 1, 1}, {2, NAN, 2}, {3, 3, NAN}}))
      EXPECT_TRUE(std::isnan(value));
  }
  EXPECT_EQ(reduce<std::int64_t>("int64", Reduction::sum, {{INT64_MAX}, {1}})[0], INT64_MIN);
  EXPECT_EQ(reduce<std::int16_t>("int16", Reduction::product, {{-1}, {-1}})[0], 1);
}

}  // namespace
}  // namespace monarch::collective
