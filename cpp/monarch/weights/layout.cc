#include "monarch/weights/layout.h"

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>

#include "monarch/base/error.h"
#include "monarch/wire/codec.h"

namespace monarch::weights {
namespace {

// A shard has at most this many blocks, of at least this many bytes. Tensors are aligned to that.
constexpr std::uint64_t kBlocksMax = 1U << 20U;
constexpr std::uint64_t kBlockBytesMin = 256;

std::uint64_t divide_up(std::uint64_t count, std::uint64_t by) { return (count + by - 1) / by; }

Index element_count(const std::vector<sharding::Piece>& pieces) {
  Index count = 0;
  for (const sharding::Piece& piece : pieces) count += product(piece.size);
  return count;
}

// Returns text like "float32 (2, 3)".
std::string type_and_shape(const StoredTensor& tensor) {
  std::string sizes;
  for (const Index size : tensor.shape) sizes += text(sizes.empty() ? "" : ", ", size);
  return text(tensor.dtype, " (", sizes, ")");
}

// Calls `use(start, bytes)` for each run of neighbouring bytes that a read takes from its shard.
template <class Use>
void for_each_run(const ReadPlan::Read& read, Use use) {
  const Indices& size = read.overlap.size;
  Indices strides(size.size());
  std::uint64_t start = read.stored->start;
  Index stride = read.stored->element_bytes;
  Index run_bytes = stride;
  std::size_t outer_dims = size.size();  // those that a run does not span
  for (std::size_t dim = size.size(); dim-- > 0;) {
    strides[dim] = stride;
    start += read.overlap.source_offset[dim] * stride;
    if (run_bytes == stride) {  // the dimensions inside this one are read whole
      run_bytes *= size[dim];
      outer_dims = dim;
    }
    stride *= read.stored->local_shape.at(dim);
  }
  const auto visit = [&](const auto& self, std::size_t dim, std::uint64_t at) -> void {
    if (dim == outer_dims) return use(at, run_bytes);
    for (Index i = 0; i < size[dim]; ++i) self(self, dim + 1, at + (i * strides[dim]));
  };
  visit(visit, 0, start);
}

}  // namespace

std::uint64_t block_bytes(std::uint64_t shard_bytes) {
  return std::max(kBlockBytesMin, std::bit_ceil(divide_up(shard_bytes, kBlocksMax)));
}

ShardLayout::ShardLayout(Contents contents)
    : contents_(std::make_shared<const Contents>(std::move(contents))) {}

ShardLayout ShardLayout::arrange(std::vector<StoredTensor> tensors,
                                 const std::vector<std::uint64_t>& tie_ids) {
  std::map<std::uint64_t, std::uint64_t> starts;  // by tie id
  std::uint64_t end = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    StoredTensor& tensor = tensors[index];
    if (tensor.pieces.empty()) continue;
    const auto [entry, is_new] = starts.try_emplace(tie_ids.at(index), end);
    tensor.start = entry->second;
    const std::uint64_t bytes = product(tensor.local_shape) * tensor.element_bytes;
    if (is_new) end += divide_up(bytes, kBlockBytesMin) * kBlockBytesMin;
  }
  return ShardLayout({std::move(tensors), std::max(end, kBlockBytesMin)});
}

ShardLayout ShardLayout::from_bytes(std::string_view bytes) {
  return ShardLayout(decode<Contents>(bytes));
}

std::string ShardLayout::to_bytes() const { return encode(*contents_); }

std::vector<std::size_t> ReadPlan::shards() const {
  std::set<std::size_t> found;
  for (const Read& read : reads) found.insert(read.shard);
  return {found.begin(), found.end()};
}

std::string ReadPlan::blocks(std::size_t shard) const {
  const std::uint64_t shard_bytes = layouts.at(shard).bytes();
  const std::uint64_t block = block_bytes(shard_bytes);
  std::string mask(divide_up(shard_bytes, block), '\0');
  for (const Read& read : reads) {
    if (read.shard != shard) continue;
    for_each_run(read, [&](std::uint64_t start, std::uint64_t bytes) {
      const std::uint64_t count = divide_up(start + bytes, block) - (start / block);
      mask.replace(start / block, count, count, '\1');
    });
  }
  return mask;
}

VersionLayout::VersionLayout(std::vector<ShardLayout> shards) : shards_(std::move(shards)) {
  std::set<std::tuple<std::string_view, Indices, Indices>> seen;
  for (std::size_t shard = 0; shard < shards_.size(); ++shard) {
    for (const StoredTensor& stored : shards_[shard].tensors()) {
      const auto [entry, is_new] = sources_.try_emplace(stored.name);
      if (is_new) names_.push_back(stored.name);
      if (stored.is_pickle && !is_new) continue;  // the ranks' pickles may differ in size
      Source source{shard, &stored, {}};
      for (const sharding::Piece& piece : stored.pieces) {
        if (seen.emplace(stored.name, piece.offset, piece.size).second) {
          source.pieces.push_back(piece);
        }
      }
      entry->second.push_back(std::move(source));
    }
  }
}

const std::vector<VersionLayout::Source>& VersionLayout::sources_of(const std::string& name) const {
  const auto found = sources_.find(name);
  if (found == sources_.end()) throw Error(Code::invalid_argument, "the version lacks ", name);
  return found->second;
}

const StoredTensor& VersionLayout::first(const std::string& name) const {
  return *sources_of(name).front().stored;
}

void VersionLayout::check_complete() const {
  for (const std::string& name : names_) {
    const StoredTensor& expected = first(name);
    Index count = 0;
    for (const Source& source : sources_of(name)) {
      if (source.stored->dtype != expected.dtype || source.stored->shape != expected.shape) {
        throw Error(Code::invalid_argument, "the ranks publish ", name,
                    " with different types or shapes: ", type_and_shape(expected), " and ",
                    type_and_shape(*source.stored));
      }
      count += element_count(source.pieces);
    }
    if (count != product(expected.shape)) {
      throw Error(Code::invalid_argument, "the ranks together publish ", count, " elements of ",
                  name, ", which has ", product(expected.shape));
    }
  }
}

void VersionLayout::check_replicas_agree(
    const std::vector<std::vector<std::int64_t>>& checksums) const {
  std::map<std::pair<std::string_view, Indices>, std::pair<std::size_t, std::int64_t>> firsts;
  for (std::size_t rank = 0; rank < checksums.size(); ++rank) {
    for (std::size_t index = 0; index < checksums[rank].size(); ++index) {
      const StoredTensor& stored = shards_.at(rank).tensors().at(index);
      if (stored.pieces.empty()) continue;
      const std::int64_t checksum = checksums[rank][index];
      const auto [other, expected] =
          firsts.try_emplace({stored.name, stored.pieces[0].offset}, rank, checksum).first->second;
      if (checksum == expected) continue;
      throw Error(Code::invalid_argument, "ranks ", other, " and ", rank,
                  " of the group publish different values for ", stored.name,
                  ". Give each tensor its name in the whole model, make shards DTensors, and of "
                  "several replicas let only one publish");
    }
  }
}

ReadPlan VersionLayout::plan(const std::vector<WantedTensor>& wanted) const {
  ReadPlan plan{.layouts = shards_};
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    const auto& [name, pieces] = wanted[index];
    Index count = 0;
    for (const Source& source : sources_of(name)) {
      for (sharding::Overlap& overlap : sharding::overlaps(source.pieces, pieces)) {
        count += product(overlap.size);
        plan.reads.push_back({index, source.shard, source.stored, std::move(overlap)});
      }
    }
    if (count != element_count(pieces)) {
      throw Error(Code::invalid_argument, "the parts of ", name,
                  " in the version overlap, or leave a gap");
    }
  }
  return plan;
}

}  // namespace monarch::weights
