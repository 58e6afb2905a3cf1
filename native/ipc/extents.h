// Where blocks lie on the drives, as a server tells its clients, and a client's write to there.
//
// A packed list has, for each block, an ExtentsHead and then its extents.
#pragma once

#include "io/transfers.h"
#include "ipc/wire.h"

namespace kvflash {

using Queues = std::vector<std::shared_ptr<Queue>>;

struct ExtentsHead {
  uint32_t position, size, crc;
  uint32_t raw_size;  // More than `size` if the payload is compressed.
  uint32_t age_s;     // For a read: how long the block had lain unused.
  uint16_t drive;
  uint16_t count;  // 0 if the block is still in the server's staging.
};

struct Extent {
  uint64_t offset, size;
};

struct BlockExtents : ExtentsHead {
  std::vector<Extent> extents;
};

// What a client says of each block that it was to write.
struct WriteResult {
  uint32_t crc;
  int32_t error;
};

void append_extents(std::string& packed, Index& index, const Record& record, uint32_t position,
                    uint32_t raw_size, uint32_t age_s = 0);
// The packed extents of the blocks that are present: of all keys, or of those at `positions`.
std::string locate(Index& index, const Keys& keys, const std::optional<Positions>& positions = {});

// A list that a client has unpacked, with its own queues for the drives.
class Extents {
 public:
  Extents(Queues queues, std::string_view packed);

  // Null if the list does not have that block.
  const BlockExtents* find(uint32_t position) const;
  // Routes the batch's current transfer. It fails if this client has no queue for the drive.
  void route(Batch& batch, Action action, const BlockExtents& block) const;

  std::vector<BlockExtents> blocks;  // In order of position.

 private:
  const Queues queues_;
};

// Writes blocks to their extents, each in its encoded form if it has one. It needs no index.
class ExtentWrite : public Pending {
 public:
  // A position counts from `start` among the keys, and from 0 among the blocks.
  ExtentWrite(const Extents& extents, const Keys& keys, size_t start,
              std::shared_ptr<const Blocks> blocks);

  // Once it has settled: a WriteResult for each block.
  std::string results();
};

}  // namespace kvflash
