// What needs no processes or threads: shapes, the codec and the layout of the sources.

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

#include "monarch/wire/codec.h"
#include "monarch/wire/control.h"
#include "monarch/wire/message.h"

namespace monarch {
namespace {

Index below(std::mt19937& random, Index end) { return static_cast<Index>(random() % end); }

Indices members_of(const Slice& slice) {
  Indices members;
  for (Index i = 0; i < slice.count(); ++i) members.push_back(slice.get(i));
  return members;
}

// The members of `shape` whose coordinate in `label` passes `keep`, found one by one.
template <class Keep>
Indices members_where(const Shape& shape, const std::string& label, Keep keep) {
  Indices members;
  for (Index i = 0; i < shape.extent().count(); ++i) {
    if (keep(Point(i, shape.extent()).at(label))) members.push_back(shape.slice().get(i));
  }
  return members;
}

// A random view of `shape`, and the members that it should have.
std::pair<Shape, Indices> narrow(const Shape& shape, std::mt19937& random) {
  const Labels& labels = shape.extent().labels();
  const std::string& label = labels[below(random, std::ssize(labels))];
  const Index size = shape.extent().size(label);
  const Index begin = below(random, size);
  const Index end = begin + 1 + below(random, size + 1);
  const Index step = 1 + below(random, 3);
  if (below(random, 4) == 0) {
    return {shape.at(label, begin),
            members_where(shape, label, [&](Index i) { return i == begin; })};
  }
  if (below(random, 2) == 0 && size % step == 0) {
    return {shape.split({{label, {label + "0", label + "1"}}}, {{label + "1", step}}),
            members_of(shape.slice())};
  }
  return {shape.select(label, begin, end, step), members_where(shape, label, [&](Index i) {
            return i >= begin && i < end && (i - begin) % step == 0;
          })};
}

TEST(Shapes, ViewsAndTheirInversesAgreeWithBruteForce) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Extent whole({"a", "b", "c"},
                       {1 + below(random, 4), 1 + below(random, 6), 1 + below(random, 8)});
    Shape shape(whole);
    for (int depth = 0; depth < 4 && !shape.extent().labels().empty(); ++depth) {
      Indices expected;
      std::tie(shape, expected) = narrow(shape, random);
      ASSERT_EQ(members_of(shape.slice()), expected);
      for (Index member = -1; member <= whole.count(); ++member) {
        const Index position = std::ranges::find(expected, member) - expected.begin();
        ASSERT_EQ(shape.slice().position(member).value_or(std::ssize(expected)), position);
        if (position == std::ssize(expected)) continue;
        ASSERT_EQ(shape.slice().at(Point(position, shape.extent()).coordinates()), member);
      }
    }
  }
}

TEST(Shapes, FlatteningKeepsTheMembersOfADenseView) {
  const Shape rows = Shape(Extent({"hosts", "gpus"}, {4, 3})).select("hosts", 1, 3);
  EXPECT_EQ(members_of(rows.flatten("rank").slice()), (Indices{3, 4, 5, 6, 7, 8}));
  EXPECT_THROW(rows.select("gpus", 0, 2).flatten("rank"), Error);
}

TEST(Shapes, RunsCoverAnyListInOrder) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Indices list(below(random, 12));
    for (Index& member : list) member = below(random, 6);
    Indices covered;
    for (const Slice& run : Slice::from_list(list)) {
      std::ranges::copy(members_of(run), std::back_inserter(covered));
    }
    ASSERT_EQ(covered, list);
  }
}

TEST(Shapes, NoOperationLoopsOverMembers) {
  constexpr Index kSide = Index{1} << 30U;
  const Shape view = Shape(Extent({"a", "b"}, {kSide, kSide})).select("b", 1, kSide, 2);
  EXPECT_EQ(view.slice().position((kSide * kSide) - 1), view.slice().count() - 1);
}

TEST(Shapes, BadArgumentsAreErrors) {
  const Shape shape(Extent({"gpus"}, {4}));
  EXPECT_THROW(Extent({"a", "a"}, {1, 1}), Error);
  EXPECT_THROW(Extent({"a"}, {-1}), Error);
  EXPECT_THROW(Extent({"a", "b"}, {INT64_MAX, 2}), Error);
  EXPECT_THROW(Slice(0, {2, 2}, {1, 1}), Error);
  EXPECT_THROW(Slice(INT64_MAX, {2}, {1}), Error);
  EXPECT_THROW(Point(4, shape.extent()), Error);
  EXPECT_THROW(shape.at("cpus", 0), Error);
  EXPECT_THROW(shape.at("gpus", 4), Error);
  EXPECT_THROW(shape.select("gpus", 2, 2), Error);
  EXPECT_THROW(shape.select("gpus", 0, 2, 0), Error);
  EXPECT_THROW(shape.split({{"gpus", {"a", "b"}}}, {{"a", 3}}), Error);
}

constexpr ProcId kProc{HostId{7}, MeshId{8}, 9};

control::ToAgent spawn_request() {
  return control::SpawnProcs{
      .name = "trainers",
      .commands = {{.program = "python", .arguments = {"python", ""}, .is_template = true}},
      .limits = {.send_timeout = Duration(3)},
      .setup = std::string("a\0b", 3),
      .procs = {.mesh = MeshId{5}, .view = Shape(Extent({"hosts", "gpus"}, {2, 4}))}};
}

// Calls `check` with values that between them use every kind of field.
template <class Check>
void for_each_sample(Check check) {
  check(spawn_request());
  check(control::FromAgent(
      control::Lost{{{kProc, {Cause::died, "was killed", "killed", "node7", 12, 9}}}}));
  check(Route{"step", Extent({"gpus"}, {3}), Port{kProc, CallId{4}, InboxId{6}, 2}});
  check(Route{});
}

TEST(Codec, ValuesSurviveARoundTrip) {
  for_each_sample(
      []<class T>(const T& value) { EXPECT_EQ(encode(decode<T>(encode(value))), encode(value)); });
  const auto request =
      std::get<control::SpawnProcs>(decode<control::ToAgent>(encode(spawn_request())));
  EXPECT_TRUE(request.procs.mesh == MeshId{5});
  EXPECT_EQ(request.procs.view.extent().to_string(), "{hosts: 2, gpus: 4}");
  EXPECT_TRUE(request.commands.at(0).is_template);
  EXPECT_EQ(request.limits.send_timeout.count(), 3);
  EXPECT_EQ(request.setup, std::string("a\0b", 3));
}

TEST(Codec, EveryTruncationOrExcessIsAnError) {
  for_each_sample([]<class T>(const T& value) {
    const std::string bytes = encode(value);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THROW(decode<T>(bytes.substr(0, size)), Error) << size;
    }
    EXPECT_THROW(decode<T>(bytes + '\0'), Error);
  });
}

TEST(Codec, CorruptBytesGiveAValueOrAnError) {
  for_each_sample([]<class T>(const T& value) {
    int refused = 0;
    for (unsigned seed = 0; seed < 2000; ++seed) {
      std::mt19937 random(seed);
      std::string bytes = encode(value);
      for (Index left = 1 + below(random, 4); left > 0; --left) {
        bytes[below(random, std::ssize(bytes))] = static_cast<char>(random());
      }
      try {
        EXPECT_EQ(encode(decode<T>(bytes)).size(), bytes.size()) << seed;
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 0);
  });
}

struct Include {
  std::filesystem::path file;  // such as io/fd.cc
  std::string target;
};

std::vector<Include> library_includes() {
  const auto root = std::filesystem::path(MONARCH_SOURCE_DIR) / "cpp" / "monarch";
  constexpr std::string_view kDirective = "#include ";
  std::vector<Include> includes;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    std::ifstream in(entry.path());
    for (std::string line; std::getline(in, line);) {
      if (!line.starts_with(kDirective)) continue;
      includes.push_back({entry.path().lexically_relative(root), line.substr(kDirective.size())});
    }
  }
  EXPECT_FALSE(includes.empty());
  return includes;
}

// The first column of the table of folders in docs/architecture.md.
Labels documented_layers() {
  std::ifstream in(std::filesystem::path(MONARCH_SOURCE_DIR) / "docs" / "architecture.md");
  std::string line;
  while (std::getline(in, line) && !line.starts_with("| `base` |")) {
  }
  Labels layers;
  for (; line.starts_with("| `"); std::getline(in, line)) {
    layers.push_back(line.substr(3, line.find('`', 3) - 3));
  }
  return layers;
}

TEST(Layers, EachLayerIncludesOnlyThoseAboveIt) {
  const Labels layers = documented_layers();
  for (const Include& include : library_includes()) {
    const auto own = std::ranges::find(layers, include.file.begin()->string());
    ASSERT_TRUE(own != layers.end()) << include.file << " is in no known layer";
    if (include.target.starts_with('<') && !include.target.starts_with("<monarch/")) continue;
    const auto allowed = [&](const std::string& layer) {
      return include.target.starts_with("\"monarch/" + layer + "/");
    };
    EXPECT_TRUE(std::any_of(layers.begin(), own + 1, allowed))
        << include.file << " includes " << include.target;
  }
}

TEST(Layers, OnlySourcesInIoIncludeAsio) {
  for (const Include& include : library_includes()) {
    if (include.target.find("boost/") == std::string::npos) continue;
    EXPECT_TRUE(include.file.parent_path() == "io" && include.file.extension() == ".cc")
        << include.file << " includes " << include.target;
  }
}

}  // namespace
}  // namespace monarch
