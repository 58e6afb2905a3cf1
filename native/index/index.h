// The index of one tier: which blocks it has, where, and when each was last used.
//
// The directories on flash are a picture of it, so whatever leaves the index is gone from flash
// after the next commit. It decides nothing: what to evict and when to commit is Python's job.
// Not thread-safe; every call is made with the GIL held.
#pragma once

#include <optional>
#include <set>
#include <unordered_map>

#include "history/history.h"
#include "index/labels.h"
#include "index/meter.h"
#include "io/resource.h"
#include "index/segments.h"
#include "index/watcher.h"

namespace kvflash {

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
  uint64_t corrupt_blocks = 0, read_errors = 0, write_errors = 0;
  uint64_t bytes_written = 0, bytes_moved = 0;
  uint64_t evicted_blocks = 0, expired_blocks = 0;
  uint64_t saved_pages = 0;  // That compression spared the new blocks which were stored.
  double evicted_age_s = 0;  // Summed over the evicted blocks.
};

// The position of each repeat of a key, with that of its first occurrence.
using Repeats = std::vector<std::pair<uint32_t, uint32_t>>;

class Index {
 public:
  Index() = default;
  Index(const Index&) = delete;
  ~Index();

  // Makes this empty index the tier above `lower`, so that both count the keys that they share.
  void stack_on(Index& lower);
  // Tells the time, as do all calls that take `now_ns`.
  void advance(uint64_t now_ns);

  uint64_t now_ns() const { return last_ns_; }

  const Record* find(const Key& key) const;
  // In either tier.
  bool has(const Key& key) const { return find(key) || (other_tier_ && other_tier_->find(key)); }
  // These three lookups also see the blocks of `upper`. How many leading keys are present:
  size_t match(const Keys& keys, const Index* upper = nullptr) const;
  // The bytes of each block as it was put, or 0 if it is absent.
  std::vector<uint32_t> sizes(const Keys& keys, const Index* upper = nullptr) const;
  // Where each absent key first stands, counted from `start`, and where it stands again.
  std::pair<Positions, Repeats> absent(const Keys& keys, size_t start, const Index* upper) const;
  Keys present(Keys keys) const;
  size_t unpinned_pages(const Keys& keys) const;
  size_t size() const { return records_.live_count() - internal_.size(); }
  // Of a live record's block, as it was put.
  uint32_t raw_size(const Record& record) const {
    return record.compressed ? raw_sizes_.get(records_.find(record.key)) : record.size;
  }
  const Copy& copy_of(const Key& key) const { return copies_.at(records_.find(key)); }
  SegmentAllocator& allocator(size_t drive) { return drives.at(drive); }

  // Lists a block that another index has, or marks it as used if it is listed just so.
  void mirror(const Key& key, uint32_t size, const std::string& name, uint64_t now_ns);
  // Each gives false if the key is there already.
  bool track(const Key& key, uint64_t now_ns);
  // A block that the other tier has keeps its tag. Without `tags`, the other tier must have it.
  bool hold(const Copy& copy, uint64_t now_ns, const PutTags* tags);
  bool stage(const Copy& copy, uint8_t drive, uint8_t stream, uint64_t now_ns, const PutTags* tags);

  // Tail first, so that a chain's head is the last of it to go.
  // With `quietly`, the journal does not count it as a use.
  void touch(const Keys& chain, uint64_t now_ns, bool quietly = false);
  // For a hit, after its `touch`: the age of the block, which then starts anew.
  uint32_t take_age_s(const Key& key);
  bool remove(const Key& key);
  // Like `remove`, for a block that a fault has taken.
  bool lose(const Key& key);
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
  // In no order, and so much faster.
  template <typename Visit>
  void visit_all(Visit visit) const {
    for (Id id = 0; id < records_.allocated_count(); ++id)
      if (records_[id].live && !records_[id].internal) visit(records_[id]);
  }
  // The live records with bytes in a segment, in the order in which they lie there.
  std::vector<Record> residents(uint8_t drive, uint32_t segment);

  std::vector<uint64_t> begin_erase(uint8_t drive, uint32_t segment) {
    return allocator(drive).begin_erase(segment, records_);
  }

  // A moved block stays listed at its old place until a commit has listed the new one. This ends
  // those listings and gives their number.
  size_t drop_stale_copies(uint8_t drive);

  // In index_directory.cpp.
  // `body` must be zeroed. Gives the features that the page needs.
  uint64_t describe(uint8_t drive, PageAddress address, PageHead& head, char* body);
  // A segment's pages come in order. Gives the number of entries that are malformed or name no
  // possible place. Of two for a key, the later used wins.
  size_t restore(uint8_t drive, PageAddress address, const char* body, uint64_t features);
  void expect(size_t count) { records_.expect(count); }
  void finish_restore();
  // Before a restored index serves: pins the kept blocks, and turns times of use that lie ahead
  // into `now_ns`, in their order and for good.
  void resume(uint64_t now_ns);

  // In index_labels.cpp. A call with `from` does one short step of a scan over all records, and
  // gives the next `from`, or kNone at the end.
  std::string name_of(Id id) const { return labels->text_of(names_.get(id)); }
  std::vector<std::pair<Record, std::string>> internal_records() const;
  // Pins the key until that time, also on flash. 0 ends that.
  void keep(const Key& key, uint64_t until_ns);
  // Keeps the leading blocks of a chain until then, or longer if they are kept already. It stops
  // where pins would pass `limit_pages`, or half of a quota.
  void keep_within(const Keys& chain, uint64_t until_ns, uint64_t limit_pages);
  // True if more may be due.
  bool end_keeps(uint64_t now_ns, size_t most);
  bool is_kept(const Key& key) const { return keeps_.count(key); }
  size_t keep_count() const { return keeps_.size(); }
  // Removes this tier's selected blocks from both tiers; with a `drive` of 0 or more, only its own.
  Id purge(const std::string& selector, int drive, Id from, size_t most, Keys& removed);
  Id fill_quotas(Id from);
  // These two are for the lower tier. What the set's quotas leave beside pins, other puts and the
  // chain:
  int64_t quota_room_pages(TextId set, const Keys& chain) const;
  // Evicts from both tiers until `new_pages` more fit. True if it ran out of its `most` steps.
  bool enforce(Quota& quota, int64_t new_pages, size_t most, Keys& evicted);

  std::deque<SegmentAllocator> drives;
  std::shared_ptr<Labels> labels = std::make_shared<Labels>();
  Counters counters;
  History* history = nullptr;  // Only a store's flash tier has one.
  uint64_t stored_bytes = 0, kept_pages = 0, pinned_pages = 0, unmarked_count = 0;
  uint64_t raw_bytes = 0;  // What `stored_bytes` would be without compression.
  uint64_t shared_count = 0;  // Keys that the other tier has too.
  uint64_t pinned_above_pages = 0;  // Of keys that are pinned here, and that only RAM has.
  uint64_t memory_pages = 0;  // Of copies, and reserved for copies that are being made.
  std::optional<std::vector<std::pair<Change, Key>>> journal;

 private:
  friend class Encoding;
  friend class Read;
  friend class Watcher;
  friend class Write;

  static constexpr size_t kScanRecords = 8192;

  uint64_t stamp(uint64_t now_ns) { return advance(now_ns), ++last_ns_; }
  void enter(Id id, uint64_t used_ns);
  void leave(Id id, Fate fate = Fate::kLost);
  // Frees a record that is neither live nor busy, with its place and its copy.
  void discard(Id id);
  void drop_copy(Id id);
  // Brackets every change to a live record's state or place: -1 before, +1 after.
  void account(Id id, int sign);
  void note(Change change, const Key& key);
  // What depends on whether the other tier has the record's key too.
  void account_across_tiers(Id id, int sign);
  // For the lower tier: a block of that set is pinned and only RAM has it, or no longer so.
  void account_pinned_above(TextId set, int64_t pages);
  Tag tag_of(Id id) const { return {label_ids_.get(id), names_.get(id), raw_sizes_.get(id)}; }
  uint32_t raw_size(Id id) const {
    return records_[id].compressed ? raw_sizes_.get(id) : records_[id].size;
  }
  // Gives a live record that has no place yet the size of its compressed payload.
  void shrink(Id id, uint32_t stored_size);
  void set_tag(Id id, const Tag& tag);
  // The listing points into `tag`.
  PageBudget::Cost cost_of(Id id, Tag& tag) const;
  bool is_under(const Quota& quota, Id id) const;
  void offer(Quota& quota, Id id);

  Records records_;
  std::unordered_map<Id, Copy> copies_;
  std::unordered_map<Key, uint32_t, KeyHash> pins_;
  SparseArray<TextId> label_ids_;
  SparseArray<Name> names_;
  SparseArray<uint32_t> raw_sizes_;
  std::map<Key, uint64_t> keeps_;  // Until when. Trees, since a rehash would stall the caller.
  std::set<std::pair<uint64_t, Key>> keep_ends_;
  std::set<Id> internal_;
  std::vector<Id> stale_copies_;
  std::vector<Watcher*> watchers_;
  Index* other_tier_ = nullptr;
  bool is_upper_ = false;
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
  Pin(Index& index, Keys keys) : keys(std::move(keys)), index_(index) {}
  ~Pin() {
    while (depth_) release();
  }
  void acquire();
  void release() override;

  const Keys keys;

 private:
  Index& index_;
  size_t depth_ = 0;
};

}  // namespace kvflash
