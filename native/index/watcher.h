// The events of a store for one reader: each block that is present, and then each change.
//
// A block that moves between tiers gives no event. Every call needs the GIL.
#pragma once

#include <deque>
#include <string>

#include "index/records.h"
#include "io/resource.h"

namespace kvflash {

class Index;

struct BlockEvent {
  Key key;
  uint32_t size;
  bool stored;
  std::string name;
};

class Watcher : public Resource {
 public:
  Watcher(Index& flash, Index* ram);
  ~Watcher() { release(); }
  void release() override;

  // Empty only if there is nothing more to tell.
  std::vector<BlockEvent> take(size_t most);
  size_t backlog() const { return events_.size(); }
  // For the index: a record has entered or left it.
  void note(const Index& index, Id id, bool stored);

 private:
  // The blocks that were there at the start are listed in steps, by record number. The reader
  // knows of a block if, and only if, some tier has it in a record below `unlisted`.
  struct Tier {
    Index* index;
    Id unlisted = 0;
  };

  void add_unless_known_elsewhere(const Index& index, Id id, bool stored);

  std::vector<Tier> tiers_;
  std::deque<BlockEvent> events_;
};

}  // namespace kvflash
