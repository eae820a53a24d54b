#include "monarch/weights/version_catalog.h"

#include <gtest/gtest.h>

#include "monarch/base/error.h"

namespace monarch::rdma {
namespace {

using Versions = std::vector<Catalogue::Version>;

TEST(Catalogue, KeepsTheNewestAndWhatIsPinnedByTheLiving) {
  Catalogue catalogue;
  catalogue.commit(1, {1});
  catalogue.pin(1, 2);
  catalogue.pin(1, 2);
  catalogue.commit(2, {1});
  catalogue.pin(2, 3);
  catalogue.commit(5, {1});
  catalogue.commit(6, {1});
  catalogue.unpin(1, 2);
  EXPECT_EQ(catalogue.needed(), (Versions{1, 2, 6}));
  catalogue.unpin(1, 2);
  catalogue.lose(3);
  EXPECT_EQ(catalogue.needed(), Versions{6});
  EXPECT_FALSE(catalogue.commit(6, {2}));
  EXPECT_THROW(catalogue.commit(5, {1}), Error);
}

TEST(Catalogue, AThousandHostsFormAShallowTreeInWhichEachSendsTwice) {
  Catalogue catalogue;
  catalogue.commit(1, {1});
  std::map<Catalogue::Depot, int> sends;
  std::map<Catalogue::Depot, int> depth{{1, 0}};
  for (Catalogue::Depot asker = 2; asker <= 1000; ++asker) {
    const auto source = catalogue.source(1, 0, "all", asker, {}).value_or(0);
    EXPECT_LE(++sends[source], 2);
    EXPECT_LE(depth[asker] = depth.at(source) + 1, 9);
  }
}

TEST(Catalogue, AFailedSourceIsPassedOverAndAPartOutlivesItsOrigin) {
  Catalogue catalogue;
  catalogue.commit(1, {1});
  for (const Catalogue::Depot asker : {2, 3, 4}) catalogue.source(1, 0, "all", asker, {});
  EXPECT_EQ(catalogue.source(1, 0, "all", 4, {2}), 1);
  catalogue.lose(1);
  EXPECT_EQ(catalogue.source(1, 0, "all", 5, {}), 2);
  EXPECT_EQ(catalogue.source(1, 0, "all", 2, {1}), std::nullopt);
  EXPECT_EQ(catalogue.source(1, 0, "another part", 5, {}), std::nullopt);
}

}  // namespace
}  // namespace monarch::rdma
