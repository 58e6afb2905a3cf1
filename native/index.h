// The index of one tier: which blocks it has, where, and when each was last used.
//
// The directories on flash are a picture of it, so whatever leaves the index is gone from flash
// after the next commit. It decides nothing: what to evict and when to commit is Python's job.
// Not thread-safe; every call is made with the GIL held.
#pragma once

#include <optional>
#include <unordered_map>

#include "resource.h"
#include "segments.h"
#include "watcher.h"

namespace kvflash {

// A directory slot on flash. Python treats it as opaque bytes.
struct __attribute__((packed)) Entry {
  Key key;
  uint64_t used_ns;
  uint32_t page;  // Where the payload starts in the segment.
  uint32_t size;  // In bytes; 0 if the slot is empty.
  uint32_t crc;   // Of the key and then the payload.
};

// What a directory page says of its segment.
struct PageHead {
  uint64_t generation;
  uint32_t segment, page, pages, next;
};

// What the journal records. kTouchEnded, with no key, closes the run of one chain.
enum class Change : uint8_t {
  kAdded, kRevived, kTouched, kEvictable, kRemoved, kRemovedEvictable, kTouchEnded
};

struct Counters {
  uint64_t memory_hits = 0, flash_hits = 0, misses = 0, flash_bytes_read = 0;
  uint64_t corrupt_blocks = 0, read_errors = 0, write_errors = 0;
  uint64_t bytes_written = 0, bytes_moved = 0;
  uint64_t evicted_blocks = 0, expired_blocks = 0;
  double evicted_age_s = 0;  // Summed over the evicted blocks.
};

class Index {
 public:
  Index() = default;
  Index(const Index&) = delete;
  ~Index();

  // Makes this empty index the tier above `lower`, so that both count the keys that they share.
  void stack_on(Index& lower);
  // Tells the time, as do all calls that take `now_ns`.
  void advance(uint64_t now_ns);

  const Record* find(const Key& key) const;
  size_t size() const { return records_.live_count(); }
  const Copy& copy_of(const Key& key) const { return copies_.at(records_.find(key)); }
  SegmentAllocator& allocator(size_t drive) { return drives.at(drive); }

  // Each gives false if the key is there already.
  bool track(const Key& key, uint64_t now_ns);
  bool hold(const Copy& copy, uint64_t now_ns);
  bool stage(const Copy& copy, uint8_t drive, uint8_t stream, uint64_t now_ns);

  // Tail first, so that a chain's head is the last of it to go.
  // With `quietly`, the journal does not count it as a use.
  void touch(const Keys& chain, uint64_t now_ns, bool quietly = false);
  bool remove(const Key& key);
  // Like `remove`, but counted as an eviction, and refused for a pinned block.
  bool evict(const Key& key);
  // Removes up to `most` blocks that were unused for `ttl_ns`, and says whether more may be due.
  // Blocks that are pinned in `pins` count as used instead.
  bool expire_oldest(uint64_t ttl_ns, const Index& pins, size_t most);
  bool expire(const Key& key, uint64_t ttl_ns, const Index& pins);
  bool mark_evictable(const Key& key);
  void pin(const Key& key, int change);
  bool is_pinned(const Key& key) const { return !pins_.empty() && pins_.count(key); }

  // Calls `visit(record)`, least recently used first, for as long as it gives true.
  template <typename Visit>
  void visit_unmarked(Visit visit) {
    for (Id id = records_.oldest_unmarked(); id != kNone; id = records_[id].newer)
      if (!records_[id].evictable && !visit(records_[id])) return;
  }
  // Of the keys that are pinned here, and whose blocks only the tier above has.
  size_t pages_pinned_above() const;
  // The live records with bytes in a segment, in the order in which they lie there.
  std::vector<Record> residents(uint8_t drive, uint32_t segment);

  // A moved block stays listed at its old place until a commit has listed the new one. This ends
  // those listings and gives their number.
  size_t drop_stale_copies(uint8_t drive);

  void describe(uint8_t drive, PageAddress address, PageHead& head, Entry* entries);
  // Gives the number of entries that name no possible place. Of two for a key, the later used wins.
  size_t restore(uint8_t drive, PageAddress address, const Entry* entries);
  void expect(size_t count) { records_.expect(count); }
  void finish_restore();
  // After a restore: times of use that lie ahead become `now_ns`, in their order and for good.
  void clamp_uses(uint64_t now_ns);

  std::deque<SegmentAllocator> drives;
  Counters counters;
  uint64_t stored_bytes = 0, kept_pages = 0, pinned_pages = 0, unmarked_count = 0;
  uint64_t shared_count = 0;  // Keys that the other tier has too.
  uint64_t memory_pages = 0;  // Of copies, and reserved for copies that are being made.
  std::optional<std::vector<std::pair<Change, Key>>> journal;

 private:
  friend class Read;
  friend class Watcher;
  friend class Write;

  uint64_t stamp(uint64_t now_ns) { return advance(now_ns), ++last_ns_; }
  void enter(Id id, uint64_t used_ns);
  void leave(Id id);
  // Frees a record that is neither live nor busy, with its place and its copy.
  void discard(Id id);
  void drop_copy(Id id);
  // Brackets every change to a live record's state or place: -1 before, +1 after.
  void account(const Record& record, int sign);
  void note(Change change, const Key& key);
  void count_shared(const Key& key, int change);

  Records records_;
  std::unordered_map<Id, Copy> copies_;
  std::unordered_map<Key, uint32_t, KeyHash> pins_;
  std::vector<Id> stale_copies_;
  std::vector<Watcher*> watchers_;
  Index* other_tier_ = nullptr;
  uint64_t last_ns_ = 0;
  uint64_t set_back_ns_ = 0;  // What the clock was last set back to.
};

// Counts towards an index's memory until it is released.
class Reservation : public Resource {
 public:
  // For as many of the leading blocks as fit within `limit_bytes`.
  Reservation(Index& index, const std::vector<size_t>& sizes, size_t limit_bytes);
  ~Reservation() { release(); }
  void release() override { release(pages_); }
  void release(size_t pages);

  size_t count = 0;

 private:
  Index& index_;
  size_t pages_ = 0;
};

// Keeps blocks from eviction from each `acquire` to its `release`.
class Pin : public Resource {
 public:
  Pin(Index& index, Keys keys) : index_(index), keys_(std::move(keys)) {}
  ~Pin() {
    while (depth_) release();
  }
  void acquire();
  void release() override;

 private:
  Index& index_;
  const Keys keys_;
  size_t depth_ = 0;
};

}  // namespace kvflash
