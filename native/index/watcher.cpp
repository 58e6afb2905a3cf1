#include "index/watcher.h"

#include <utility>

#include "index/index.h"

namespace kvflash {

Watcher::Watcher(Index& flash, Index* ram) {
  for (Index* index : {&flash, ram}) {
    if (!index) continue;
    tiers_.push_back({index});
    index->watchers_.push_back(this);
  }
}

void Watcher::release() {
  for (Tier& tier : std::exchange(tiers_, {})) {
    auto& watchers = tier.index->watchers_;
    watchers.erase(std::find(watchers.begin(), watchers.end(), this));
  }
  events_ = {};
}

std::vector<BlockEvent> Watcher::take(size_t most) {
  for (Tier& tier : tiers_) {
    const Records& records = tier.index->records_;
    for (; events_.size() < most && tier.unlisted < records.allocated_count(); ++tier.unlisted)
      if (records[tier.unlisted].live) add_unless_known_elsewhere(*tier.index, tier.unlisted, true);
    if (tier.unlisted >= records.allocated_count()) tier.unlisted = kNone;
  }
  auto end = events_.begin() + std::min(most, events_.size());
  std::vector<BlockEvent> taken(events_.begin(), end);
  events_.erase(events_.begin(), end);
  return taken;
}

void Watcher::note(const Index& index, Id id, bool stored) {
  for (Tier& tier : tiers_)
    if (tier.index == &index && id < tier.unlisted) add_unless_known_elsewhere(index, id, stored);
}

void Watcher::add_unless_known_elsewhere(const Index& index, Id id, bool stored) {
  const Record& record = index.records_[id];
  if (record.internal) return;
  for (Tier& tier : tiers_)
    if (tier.index != &index && tier.index->records_.find(record.key) < tier.unlisted) return;
  events_.push_back({record.key, index.raw_size(id), stored, index.name_of(id)});
}

}  // namespace kvflash
