#include "ipc/places.h"

#include <stdexcept>

#include "codec/payload.h"

namespace kvflash {
namespace {

template <typename T>
T take(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) throw std::runtime_error("a list of places is cut short");
  T value;
  memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

std::vector<Extent> take_extents(std::string_view& places, const PlaceHead& place) {
  std::vector<Extent> extents(place.extents);
  uint64_t total = 0;
  for (Extent& extent : extents) {
    extent = take<Extent>(places);
    total += std::min<uint64_t>(extent.size, UINT64_C(1) << 32);
  }
  if (total != place.size) throw std::runtime_error("a block's extents do not add up to its size");
  if (place.size != place.raw_size && !saves_a_page(place.size, place.raw_size))
    throw std::runtime_error("a compressed block has impossible sizes");
  return extents;
}

}  // namespace

void append_place(std::string& places, Index& index, const Record& record, uint32_t position,
                  uint32_t raw_size, uint32_t age_s) {
  SegmentAllocator& allocator = index.allocator(record.drive);
  PlaceHead head{position, record.size, record.crc, raw_size, age_s, record.drive, 0};
  allocator.walk(record, [&](auto&&...) { ++head.extents; });
  append(places, head);
  allocator.walk(record, [&](Segment&, uint64_t offset, size_t size) {
    append(places, Extent{offset, size});
  });
}

PlacedIo::PlacedIo(Action action, const std::vector<std::shared_ptr<Queue>>& queues,
                   const Keys& keys, size_t start, std::shared_ptr<const Blocks> blocks,
                   std::string_view places, const Positions& skip) {
  borrowed = std::move(blocks);
  if (action == Action::kWrite) batch->priority = Batch::Priority::kBulk;
  std::vector<bool> skipped(keys.size());
  for (uint32_t position : skip) skipped.at(position) = true;
  while (!places.empty()) {
    auto place = take<PlaceHead>(places);
    std::vector<Extent> extents = take_extents(places, place);
    const Key& key = keys.at(start + place.position);
    size_t room = borrowed ? borrowed->sizes.at(place.position) : place.raw_size;
    if (!room || skipped[place.position]) continue;
    check_room(place.position, room, place.raw_size);
    auto add = action == Action::kWrite ? add_payload : add_block;
    Transfer& transfer = borrowed ? add(*batch, key, *borrowed, place.position)
                                  : batch->add(&key, std::make_shared<Memory>(room), 0, room);
    if (action == Action::kRead && place.size < room)
      batch->decode(place.size);
    else if (transfer.size != place.size)
      throw std::runtime_error("a place does not have the size of its block");
    parts.push_back({place, &transfer});
    if (const auto& queue = queues.at(place.drive))
      for (Extent extent : extents) batch->route(queue, action, extent.offset, extent.size);
    else
      transfer.error = EIO;
  }
}

}  // namespace kvflash
