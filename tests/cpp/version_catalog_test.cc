#include "monarch/weights/version_catalog.h"

#include <gtest/gtest.h>

#include "monarch/base/error.h"

namespace monarch::weights {
namespace {

using Versions = std::vector<VersionCatalog::Version>;

TEST(VersionCatalog, KeepsTheNewestAndWhatIsPinnedByTheLiving) {
  VersionCatalog catalog;
  catalog.commit(1, {1});
  catalog.pin(1, 2);
  catalog.pin(1, 2);
  catalog.commit(2, {1});
  catalog.pin(2, 3);
  catalog.commit(5, {1});
  catalog.commit(6, {1});
  catalog.unpin(1, 2);
  EXPECT_EQ(catalog.needed(), (Versions{1, 2, 6}));
  catalog.unpin(1, 2);
  catalog.lose(3);
  EXPECT_EQ(catalog.needed(), Versions{6});
  EXPECT_FALSE(catalog.commit(6, {2}));
  EXPECT_THROW(catalog.commit(5, {1}), Error);
}

TEST(VersionCatalog, AThousandHostsFormAShallowTreeInWhichEachSendsTwice) {
  VersionCatalog catalog;
  catalog.commit(1, {1});
  std::map<VersionCatalog::CacheId, int> sends;
  std::map<VersionCatalog::CacheId, int> depth{{1, 0}};
  for (VersionCatalog::CacheId asker = 2; asker <= 1000; ++asker) {
    const auto source = catalog.source(1, 0, "all", asker, {}).value_or(0);
    EXPECT_LE(++sends[source], 2);
    EXPECT_LE(depth[asker] = depth.at(source) + 1, 9);
  }
}

TEST(VersionCatalog, AFailedSourceIsPassedOverAndAPartOutlivesItsOrigin) {
  VersionCatalog catalog;
  catalog.commit(1, {1});
  for (const VersionCatalog::CacheId asker : {2, 3, 4}) catalog.source(1, 0, "all", asker, {});
  EXPECT_EQ(catalog.source(1, 0, "all", 4, {2}), 1);
  catalog.lose(1);
  EXPECT_EQ(catalog.source(1, 0, "all", 5, {}), 2);
  EXPECT_EQ(catalog.source(1, 0, "all", 2, {1}), std::nullopt);
  EXPECT_EQ(catalog.source(1, 0, "another part", 5, {}), std::nullopt);
}

}  // namespace
}  // namespace monarch::weights
