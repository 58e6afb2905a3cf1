#include "index.h"

#include <stdexcept>
#include <utility>

namespace kvflash {

// Threads read the clock a moment before they call. A larger step back means that it was set.
constexpr uint64_t kClockSlackNs = 1'000'000'000;

Index::~Index() {
  if (other_tier_) other_tier_->other_tier_ = nullptr;
}

void Index::stack_on(Index& lower) {
  if (size() || other_tier_ || lower.other_tier_) throw std::logic_error("cannot stack this index");
  other_tier_ = &lower;
  lower.other_tier_ = this;
}

void Index::advance(uint64_t now_ns) {
  if (now_ns + kClockSlackNs < last_ns_) last_ns_ = set_back_ns_ = now_ns;
  last_ns_ = std::max(last_ns_, now_ns);
}

const Record* Index::find(const Key& key) const {
  Id id = records_.find(key);
  return id == kNone ? nullptr : &records_[id];
}

bool Index::track(const Key& key, uint64_t now_ns) {
  if (find(key)) return false;
  enter(records_.allocate(key, 0), stamp(now_ns));
  return true;
}

bool Index::hold(const Copy& copy, uint64_t now_ns) {
  if (find(copy.key)) return false;
  Id id = records_.allocate(copy.key, copy.memory->size);
  copies_.emplace(id, copy);
  memory_pages += pages_of(copy.memory->size);
  records_[id].crc = copy.crc;
  records_[id].copied = true;
  enter(id, stamp(now_ns));
  return true;
}

bool Index::stage(const Copy& copy, uint8_t drive, uint8_t stream, uint64_t now_ns) {
  SegmentAllocator& target = allocator(drive);
  if (!hold(copy, now_ns)) return false;
  Id id = records_.find(copy.key);
  records_[id].drive = drive;
  records_[id].stream = stream % kStreams;
  records_[id].busy = true;
  target.staged.push_back(id);
  target.staged_pages += pages_of(copy.memory->size);
  return true;
}

void Index::enter(Id id, uint64_t used_ns) {
  Record& record = records_[id];
  record.used_ns = used_ns;
  record.pinned = is_pinned(record.key);
  records_.insert(id);
  account(record, +1);
  note(Change::kAdded, record.key);
  count_shared(record.key, +1);
  for (Watcher* watcher : watchers_) watcher->note(*this, id, true);
}

void Index::leave(Id id) {
  Record& record = records_[id];
  account(record, -1);
  records_.erase(id);
  note(record.evictable ? Change::kRemovedEvictable : Change::kRemoved, record.key);
  count_shared(record.key, -1);
  for (Watcher* watcher : watchers_) watcher->note(*this, id, false);
  if (!record.busy) discard(id);
}

void Index::discard(Id id) {
  Record& record = records_[id];
  if (record.segment != kNone) drives[record.drive].vacate(record);
  drop_copy(id);
  records_.release(id);
}

void Index::drop_copy(Id id) {
  if (!records_[id].copied) return;
  copies_.erase(id);
  memory_pages -= pages_of(records_[id].size);
  records_[id].copied = false;
}

void Index::account(const Record& record, int sign) {
  int64_t pages = sign * int64_t(pages_of(record.size));
  stored_bytes += sign * int64_t(record.size);
  if (!record.evictable) unmarked_count += sign;
  if (record.pinned) pinned_pages += pages;
  if (!record.kept()) return;
  kept_pages += pages;
  if (record.segment != kNone)
    drives[record.drive].walk(record, [&](Segment& each, auto...) { each.kept_pages += pages; });
}

void Index::note(Change change, const Key& key) {
  if (journal) journal->emplace_back(change, key);
}

void Index::count_shared(const Key& key, int change) {
  if (other_tier_ && other_tier_->find(key)) other_tier_->shared_count = shared_count += change;
}

void Index::touch(const Keys& chain, uint64_t now_ns, bool quietly) {
  size_t noted = journal ? journal->size() : 0;
  for (auto key = chain.rbegin(); key != chain.rend(); ++key) {
    Id id = records_.find(*key);
    if (id == kNone) continue;
    Record& record = records_[id];
    if (record.evictable) {
      account(record, -1);
      record.evictable = false;
      account(record, +1);
      note(Change::kRevived, *key);
    }
    record.used_ns = stamp(now_ns);
    records_.make_newest(id);
    if (record.segment != kNone) drives[record.drive].mark_touched(record);
  }
  if (!journal) return;
  std::reverse(journal->begin() + noted, journal->end());  // Back to chain order.
  for (const Key& key : chain)
    if (!quietly && find(key)) note(Change::kTouched, key);
  note(Change::kTouchEnded, {});
}

bool Index::remove(const Key& key) {
  Id id = records_.find(key);
  if (id != kNone) leave(id);
  return id != kNone;
}

bool Index::evict(const Key& key) {
  Id id = records_.find(key);
  if (id == kNone || records_[id].pinned) return false;
  ++counters.evicted_blocks;
  counters.evicted_age_s += (last_ns_ - std::min(last_ns_, records_[id].used_ns)) * 1e-9;
  leave(id);
  return true;
}

bool Index::expire_oldest(uint64_t ttl_ns, const Index& pins, size_t most) {
  for (; most; --most)
    if (!size() || !expire(Key(records_[records_.oldest()].key), ttl_ns, pins)) return false;
  return true;
}

// A time of use in the future counts as the time to which the clock was set back.
bool Index::expire(const Key& key, uint64_t ttl_ns, const Index& pins) {
  Id id = records_.find(key);
  if (id == kNone) return false;
  uint64_t used_ns = records_[id].used_ns > last_ns_ ? set_back_ns_ : records_[id].used_ns;
  if (last_ns_ - used_ns <= ttl_ns) return false;
  if (pins.is_pinned(key)) {
    touch({key}, last_ns_, true);
  } else {
    ++counters.expired_blocks;
    leave(id);
  }
  return true;
}

bool Index::mark_evictable(const Key& key) {
  Id id = records_.find(key);
  if (id == kNone || records_[id].evictable) return false;
  account(records_[id], -1);
  records_[id].evictable = true;
  account(records_[id], +1);
  note(Change::kEvictable, key);
  return true;
}

void Index::pin(const Key& key, int change) {
  if (change < 0 && !is_pinned(key)) return;
  bool pinned = pins_[key] += change;
  if (!pinned) pins_.erase(key);
  if (Id id = records_.find(key); id != kNone) {
    account(records_[id], -1);
    records_[id].pinned = pinned;
    account(records_[id], +1);
  }
}

size_t Index::pages_pinned_above() const {
  size_t pages = 0;
  for (auto& [key, count] : pins_)
    if (const Record* above = other_tier_ ? other_tier_->find(key) : nullptr; above && !find(key))
      pages += pages_of(above->size);
  return pages;
}

std::vector<Record> Index::residents(uint8_t drive, uint32_t number) {
  const Segment& segment = allocator(drive).segments.at(number);
  std::vector<Record> found;
  auto consider = [&](Id id) {
    if (id != kNone && records_[id].live) found.push_back(records_[id]);
  };
  consider(segment.incoming);
  for (Id id : segment.slots) consider(id);
  return found;
}

size_t Index::drop_stale_copies(uint8_t drive) {
  auto dropped = std::partition(stale_copies_.begin(), stale_copies_.end(),
                                [&](Id id) { return records_[id].drive != drive; });
  size_t count = stale_copies_.end() - dropped;
  std::for_each(dropped, stale_copies_.end(), [&](Id id) { discard(id); });
  stale_copies_.erase(dropped, stale_copies_.end());
  return count;
}

void Index::describe(uint8_t drive, PageAddress address, PageHead& head, Entry* entries) {
  SegmentAllocator& from = allocator(drive);
  const Segment& segment = from.segments.at(address.segment);
  head = {segment.generation, address.segment, address.page, from.directory_pages(segment),
          segment.next};
  for (size_t i = 0; i < kEntriesPerPage; ++i) {
    size_t slot = size_t(address.page) * kEntriesPerPage + i;
    Id id = slot < segment.slots.size() ? segment.slots[slot] : kNone;
    const Record* record = id == kNone || records_[id].busy ? nullptr : &records_[id];
    entries[i] = record
                     ? Entry{record->key, record->used_ns, record->page, record->size, record->crc}
                     : Entry{};
  }
}

size_t Index::restore(uint8_t drive, PageAddress address, const Entry* entries) {
  SegmentAllocator& to = allocator(drive);
  if (address.page >= to.directory_pages(to.segments.at(address.segment)))
    throw std::invalid_argument("no such directory page");
  for (int depth : {0, 1})
    for (size_t i = 0; i < kEntriesPerPage; ++i)
      if (entries[i].size) records_.prefetch(Key(entries[i].key), depth);
  size_t rejected = 0;
  for (size_t i = 0; i < kEntriesPerPage; ++i) {
    const Entry entry = entries[i];
    if (!entry.size) continue;
    Key key = entry.key;
    // Far from overflow, whatever the page says: later stamps count up from here.
    uint64_t used_ns = std::min(entry.used_ns + 0, uint64_t(1) << 63);
    Id rival = records_.find(key);
    if (rival != kNone && records_[rival].used_ns >= used_ns) {
      to.mark_changed(address);
      continue;
    }
    Id id = records_.allocate(key, entry.size);
    Record& record = records_[id];
    record.drive = drive;
    record.segment = address.segment;
    record.slot = address.page * kEntriesPerPage + i;
    record.page = entry.page;
    record.crc = entry.crc;
    record.used_ns = used_ns;
    if (entry.page >= kMostSegmentPages || !to.adopt(record, id)) {
      records_.release(id);
      to.mark_changed(address);
      ++rejected;
      continue;
    }
    if (rival != kNone) leave(rival);
    enter(id, used_ns);
    last_ns_ = std::max(last_ns_, used_ns);
  }
  return rejected;
}

void Index::finish_restore() {
  records_.sort_by_use();
  for (SegmentAllocator& each : drives) each.confine(each.segments.size());
}

void Index::clamp_uses(uint64_t now_ns) {
  advance(now_ns);
  if (last_ns_ != set_back_ns_) return;
  for (Id id = records_.oldest(); id != kNone; id = records_[id].newer) {
    Record& record = records_[id];
    if (record.used_ns <= now_ns) continue;
    record.used_ns = ++last_ns_;
    drives[record.drive].mark_touched(record);
  }
}

Reservation::Reservation(Index& index, const std::vector<size_t>& sizes, size_t limit_bytes)
    : index_(index) {
  for (; count < sizes.size(); ++count) {
    size_t pages = pages_of(sizes[count]);
    if ((index.memory_pages + pages) * kPage > limit_bytes) return;
    index.memory_pages += pages;
    pages_ += pages;
  }
}

void Reservation::release(size_t pages) {
  pages = std::min(pages, pages_);
  index_.memory_pages -= pages;
  pages_ -= pages;
}

void Pin::acquire() {
  ++depth_;
  for (const Key& key : keys_) index_.pin(key, +1);
}

void Pin::release() {
  if (!depth_) return;
  --depth_;
  for (const Key& key : keys_) index_.pin(key, -1);
}

}  // namespace kvflash
