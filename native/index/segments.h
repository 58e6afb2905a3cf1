// The segments of one drive: where blocks lie, and which directory pages are behind.
//
// Payload fills a segment from the front and its directory from the back, two copies of each page.
// A block that does not fit runs on at the front of its stream's next segment, and is listed only
// where it starts. A segment goes round: free, open, sealed, retired, free. It is free again only
// once its retirement is durable and its last reader has finished.
#pragma once

#include <algorithm>
#include <deque>

#include "index/directory.h"
#include "index/records.h"

namespace kvflash {

class Queue;

constexpr uint32_t kMaxSegmentPages = 1 << 14, kStreams = 8;

struct Segment {
  enum class State : uint8_t { kFree, kOpen, kSealed, kRetired, kDraining };

  std::vector<Id> slots;  // The directory. A slot is never used twice.
  std::vector<uint16_t> first_slots;  // Of each page of the directory.
  Id incoming = kNone;    // The block that runs on into this segment.
  uint32_t next = kNone;
  uint32_t filled_pages = 0;
  uint32_t records = 0, writers = 0, readers = 0;
  uint64_t generation = 0;
  uint64_t kept_pages = 0;  // What emptying it would copy: all of each kept block that touches it.
  uint64_t used_ns = 0;
  std::vector<bool> changed, touched;  // By directory page. Empty if none has.
  bool erased = false;  // No page outside its blocks and its directory holds old data.
  bool quarantined = false;  // Another process may still write to it, so it is not used again.
  State state = State::kFree;

  uint32_t page_of(uint16_t slot) const;
  std::pair<size_t, size_t> slots_of(uint32_t page) const;
  void note_use(const Record& record) { used_ns = std::max(used_ns, record.used_ns); }
  bool in_use() const { return state == State::kOpen || state == State::kSealed; }
};

struct PageAddress {
  uint32_t segment, page;
};

class SegmentAllocator {
 public:
  SegmentAllocator(std::shared_ptr<Queue> queue, uint64_t first_byte, uint32_t segment_pages,
                   uint32_t count);

  // Gives the record a place, unless that would leave fewer than `reserve` segments free.
  bool place(Record& record, Id id, uint32_t reserve, const PageBudget::Cost& cost);
  // Lists a record in the page that was last restored, at the place that it names.
  // False if no block can lie there.
  bool adopt(Record& record, Id id);
  // Frees a record's place, or passes it on to `heir`.
  void vacate(const Record& record, Id heir = kNone);
  void restore(uint32_t number, uint64_t generation, uint32_t directory_pages, uint32_t next);
  void restore_page(PageAddress address);
  // Hands out only the first `count` segments from now on.
  void confine(uint32_t count);

  void set_quarantined(uint32_t number, bool quarantined);

  // Calls `visit(segment, offset, size)` for each stretch of a placed record.
  template <typename Visit>
  void walk(const Record& record, Visit visit) {
    uint32_t number = record.segment, page = record.page;
    for (size_t left = record.size; left; page = 0) {
      Segment& segment = segments[number];
      size_t size = std::min(left, (payload_pages(segment) - page) * kPage);
      visit(segment, first_byte_ + (uint64_t(number) * segment_pages_ + page) * kPage, size);
      left -= size;
      number = segment.next;
    }
  }

  void mark_changed(PageAddress address);
  void mark_entry_changed(const Record& record);
  void mark_touched(const Record& record);
  // Retires the sealed segments that are empty, and takes the pages to write: all that changed,
  // and up to `max_touched` in which only times of use did.
  std::vector<PageAddress> begin_commit(size_t max_touched);
  void end_commit();
  void end_read(Segment& segment);

  // Gives the offset of each page of the segment that no block and no directory has. Nothing is
  // written there until `end_read`. The segment counts as erased, until a block leaves it, unless
  // I/O in flight is in the way.
  std::vector<uint64_t> begin_erase(uint32_t number, const Records& records);

  // The sealed segments that are cheapest to empty, cheapest first, with the bytes that each keeps.
  std::vector<std::pair<uint32_t, uint64_t>> cheapest(size_t count) const;
  // The payload that a free segment takes.
  int64_t fresh_pages() const { return segment_pages_ - 2; }
  size_t free_count() const { return free_.size(); }
  // Empty already, and free after the next commit or read.
  size_t freeing_count() const { return emptied_.size() + retired_.size() + draining_; }
  uint32_t directory_pages(const Segment& segment) const {
    return segment.in_use() ? segment.first_slots.size() : 0;
  }

  const std::shared_ptr<Queue> queue;
  std::vector<Segment> segments;
  std::deque<Id> staged;  // Records that wait for a place.
  size_t writing = 0;     // Records that have one and are being written.
  uint64_t staged_pages = 0;  // All that have ever been staged.
  uint64_t waiting_pages = 0;  // Those of them that no write has taken yet.
  uint64_t new_bytes = 0;      // Of all the new blocks that were given pages.
  bool has_waiters = false;    // A write waits for room, and new ones should queue behind it.

 private:
  size_t payload_pages(const Segment& segment) const {
    return segment_pages_ - 2 * std::max<size_t>(1, segment.first_slots.size());
  }
  uint32_t number_of(const Segment& segment) const { return &segment - segments.data(); }
  bool is_available(const Segment& segment) const {
    return segment.state == Segment::State::kFree && !segment.quarantined &&
           number_of(segment) < usable_count_;
  }
  uint32_t open_next(uint32_t& head);
  void seal(Segment& segment);
  void release(Segment& segment);

  const uint64_t first_byte_;
  const uint32_t segment_pages_;
  uint32_t usable_count_;
  std::array<uint32_t, kStreams> heads_;
  std::array<PageBudget, kStreams> last_pages_;  // Of those segments' directories.
  std::deque<uint32_t> free_, touched_;
  std::vector<uint32_t> changed_, emptied_, retired_;
  size_t draining_ = 0;
  std::mt19937_64 generations_;
};

}  // namespace kvflash
