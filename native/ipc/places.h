// Where blocks lie on the drives, as a server tells its clients, and a client's I/O on them.
//
// A list of places is, for each block, a PlaceHead and then its extents.
#pragma once

#include "io/transfers.h"

namespace kvflash {

struct PlaceHead {
  uint32_t position, size, crc;
  uint32_t raw_size;  // More than `size` if the payload is compressed.
  uint32_t age_s;     // For a read: how long the block had lain unused.
  uint16_t drive, extents;
};

struct Extent {
  uint64_t offset, size;
};

// What a client says of each block that it was to write.
struct WriteResult {
  uint32_t crc;
  int32_t error;
};

template <typename T>
void append(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_place(std::string& places, Index& index, const Record& record, uint32_t position,
                  uint32_t raw_size, uint32_t age_s = 0);

// Reads or writes blocks at their places. It needs no index.
class PlacedIo : public Pending {
 public:
  struct Part {
    PlaceHead place;
    Transfer* transfer;
  };

  // A place's position counts from `start` among the keys, and from 0 among the blocks. A read
  // without `blocks` gives each block memory of its own, and leaves out those of size 0 and those
  // in `skip`. A write takes the encoded form of each block that has one. A drive whose queue is
  // null fails.
  PlacedIo(Action action, const std::vector<std::shared_ptr<Queue>>& queues, const Keys& keys,
           size_t start, std::shared_ptr<const Blocks> blocks, std::string_view places,
           const Positions& skip);

  std::vector<Part> parts;
};

}  // namespace kvflash
