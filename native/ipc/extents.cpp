#include "ipc/extents.h"

#include <stdexcept>

#include "codec/payload.h"

namespace kvflash {
namespace {

template <typename T>
T take_whole(std::string_view& packed) {
  if (auto value = take<T>(packed)) return *value;
  throw std::runtime_error("a list of extents is cut short");
}

BlockExtents take_block(std::string_view& packed) {
  BlockExtents block{take_whole<ExtentsHead>(packed), {}};
  uint64_t total = 0;
  for (size_t i = 0; i < block.count; ++i) {
    block.extents.push_back(take_whole<Extent>(packed));
    total += std::min<uint64_t>(block.extents.back().size, UINT64_C(1) << 32);
  }
  if (block.count && total != block.size)
    throw std::runtime_error("a block's extents do not add up to its size");
  if (block.size != block.raw_size && !saves_a_page(block.size, block.raw_size))
    throw std::runtime_error("a compressed block has impossible sizes");
  return block;
}

}  // namespace

void append_extents(std::string& packed, Index& index, const Record& record, uint32_t position,
                    uint32_t raw_size, uint32_t age_s) {
  ExtentsHead head{position, record.size, record.crc, raw_size, age_s, record.drive, 0};
  if (record.copied) return append(packed, head);
  SegmentAllocator& allocator = index.allocator(record.drive);
  allocator.walk(record, [&](auto&&...) { ++head.count; });
  append(packed, head);
  allocator.walk(record, [&](Segment&, uint64_t offset, size_t size) {
    append(packed, Extent{offset, size});
  });
}

std::string locate(Index& index, const Keys& keys, const std::optional<Positions>& positions) {
  std::string packed;
  for (size_t i = 0; i < (positions ? positions->size() : keys.size()); ++i) {
    uint32_t position = positions ? (*positions)[i] : i;
    if (const Record* record = index.find(keys.at(position)))
      append_extents(packed, index, *record, position, index.raw_size(*record),
                     index.take_age_s(record->key));
  }
  return packed;
}

Extents::Extents(Queues queues, std::string_view packed) : queues_(std::move(queues)) {
  while (!packed.empty()) blocks.push_back(take_block(packed));
}

const BlockExtents* Extents::find(uint32_t position) const {
  auto is_before = [&](const BlockExtents& block) { return block.position < position; };
  auto found = std::partition_point(blocks.begin(), blocks.end(), is_before);
  return found != blocks.end() && found->position == position ? &*found : nullptr;
}

void Extents::route(Batch& batch, Action action, const BlockExtents& block) const {
  const auto& queue = queues_.at(block.drive);
  if (!queue || block.extents.empty()) return void(batch.transfers.back().error = EIO);
  for (Extent extent : block.extents) batch.route(queue, action, extent.offset, extent.size);
}

ExtentWrite::ExtentWrite(const Extents& extents, const Keys& keys, size_t start,
                         std::shared_ptr<const Blocks> blocks) {
  borrowed = std::move(blocks);
  batch->priority = Batch::Priority::kBulk;
  for (const BlockExtents& block : extents.blocks) {
    const Key& key = keys.at(start + block.position);
    if (borrowed->sizes.at(block.position) != block.raw_size ||
        add_payload(*batch, key, *borrowed, block.position).size != block.size)
      throw std::runtime_error("a block's extents do not have its size");
    extents.route(*batch, Action::kWrite, block);
  }
}

std::string ExtentWrite::results() {
  if (!batch->settled()) throw std::logic_error("a write has results once it has settled");
  std::string packed;
  for (Transfer& transfer : batch->transfers) {
    append(packed, WriteResult{transfer.crc(), transfer.error});
    transfer.encoded.reset();
  }
  return packed;
}

}  // namespace kvflash
