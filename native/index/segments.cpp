#include "index/segments.h"

#include <stdexcept>
#include <tuple>
#include <utility>

namespace kvflash {

using State = Segment::State;

namespace {

constexpr uint16_t kNoSlot = 0xFFFF;

// Lists the segment the first time.
template <typename List>
void set_bit(std::vector<bool>& bits, uint32_t page, List& list, uint32_t segment) {
  if (bits.empty()) list.push_back(segment);
  if (bits.size() <= page) bits.resize(page + 1);
  bits[page] = true;
}

}  // namespace

uint32_t Segment::page_of(uint16_t slot) const {
  return std::upper_bound(first_slots.begin(), first_slots.end(), slot) - first_slots.begin() - 1;
}

std::pair<size_t, size_t> Segment::slots_of(uint32_t page) const {
  if (page >= first_slots.size()) return {};
  size_t end = page + 1 < first_slots.size() ? first_slots[page + 1] : kNoSlot;
  return {first_slots[page], std::min(end, slots.size())};
}

SegmentAllocator::SegmentAllocator(std::shared_ptr<Queue> queue, uint64_t first_byte,
                                   uint32_t segment_pages, uint32_t count)
    : queue(std::move(queue)),
      segments(count),
      first_byte_(first_byte),
      segment_pages_(segment_pages),
      usable_count_(count) {
  if (segment_pages < 3 || segment_pages > kMaxSegmentPages)
    throw std::invalid_argument("segment size out of range");
  std::random_device entropy;
  std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
  generations_.seed(seed);
  heads_.fill(kNone);
}

void SegmentAllocator::confine(uint32_t count) {
  usable_count_ = std::min<size_t>(count, segments.size());
  for (uint32_t& head : heads_)
    if (head != kNone && head >= usable_count_) seal(segments[std::exchange(head, kNone)]);
  free_.clear();
  emptied_.clear();
  for (uint32_t number = 0; number < segments.size(); ++number) {
    const Segment& segment = segments[number];
    if (is_available(segment)) free_.push_back(number);
    if (segment.state == State::kSealed && !segment.records) emptied_.push_back(number);
  }
}

void SegmentAllocator::set_quarantined(uint32_t number, bool quarantined) {
  Segment& segment = segments.at(number);
  segment.quarantined = quarantined;
  segment.erased = false;
  free_.erase(std::remove(free_.begin(), free_.end(), number), free_.end());
  if (is_available(segment)) free_.push_back(number);
}

bool SegmentAllocator::place(Record& record, Id id, uint32_t reserve,
                             const PageBudget::Cost& cost) {
  uint32_t& head = heads_.at(record.stream);
  PageBudget& last_page = last_pages_[record.stream];
  bool starts_page = !last_page.fits(cost);
  size_t pages = pages_of(record.size), room = 0, fresh_room = segment_pages_ - 2;
  if (head != kNone) {
    const Segment& segment = segments[head];
    size_t taken = segment.filled_pages + 2 * (segment.first_slots.size() + starts_page);
    room = segment_pages_ - std::min<size_t>(taken, segment_pages_);
  }
  size_t needed = pages > room ? (pages - room + fresh_room - 1) / fresh_room : 0;
  if (needed && needed + reserve > free_.size()) return false;

  if (!room) open_next(head);
  Segment* segment = &segments[head];
  record.segment = head;
  record.page = segment->filled_pages;
  record.slot = segment->slots.size();
  segment->slots.push_back(id);
  if (!room || starts_page) last_page = {};
  if (room && starts_page) {
    segment->first_slots.push_back(record.slot);
    mark_changed({head, 0});  // The first page says how many there are.
    mark_entry_changed(record);
  }
  last_page.add(cost);
  for (;;) {
    size_t step = std::min(pages, payload_pages(*segment) - segment->filled_pages);
    segment->filled_pages += step;
    ++segment->records;
    if ((pages -= step) == 0) return true;
    mark_changed({head, 0});
    segment->next = open_next(head);
    segment = &segments[head];
    segment->incoming = id;
    last_page = {};
  }
}

uint32_t SegmentAllocator::open_next(uint32_t& head) {
  if (head != kNone) seal(segments[head]);
  head = free_.front();
  free_.pop_front();
  segments[head].state = State::kOpen;
  segments[head].first_slots = {0};
  segments[head].generation = generations_();
  mark_changed({head, 0});
  return head;
}

void SegmentAllocator::seal(Segment& segment) {
  segment.state = State::kSealed;
  segment.slots.shrink_to_fit();
  if (!segment.records) emptied_.push_back(number_of(segment));
}

void SegmentAllocator::restore(uint32_t number, uint64_t generation, uint32_t directory_pages,
                    uint32_t next) {
  Segment& segment = segments.at(number);
  if (!directory_pages || 2 * directory_pages >= segment_pages_)
    throw std::invalid_argument("directory size out of range");
  segment.state = State::kSealed;
  segment.generation = generation;
  segment.next = next < segments.size() ? next : kNone;
  segment.first_slots.assign(directory_pages, kNoSlot);
}

void SegmentAllocator::restore_page(PageAddress address) {
  Segment& segment = segments.at(address.segment);
  segment.first_slots.at(address.page) = segment.slots.size();
  if (!address.page)
    segment.slots.reserve(
        std::min(segment.first_slots.size() * kEntriesPerPage, payload_pages(segment)));
}

bool SegmentAllocator::adopt(Record& record, Id id) {
  Segment& home = segments.at(record.segment);
  if (home.slots.size() >= kMaxSegmentPages || record.page >= payload_pages(home)) return false;
  // Claiming each further segment as it is reached also ends a chain that loops.
  std::vector<Segment*> further;
  Segment* segment = &home;
  for (size_t end = record.page + pages_of(record.size); end > payload_pages(*segment);) {
    end -= payload_pages(*segment);
    segment = segment->next == kNone ? nullptr : &segments[segment->next];
    if (!segment || segment == &home || !segment->in_use() || segment->incoming != kNone) {
      for (Segment* claimed : further) claimed->incoming = kNone;
      return false;
    }
    further.emplace_back(segment)->incoming = id;
  }
  record.slot = home.slots.size();
  home.slots.push_back(id);
  walk(record, [&](Segment& each, auto...) {
    ++each.records;
    each.note_use(record);
  });
  return true;
}

void SegmentAllocator::vacate(const Record& record, Id heir) {
  walk(record, [&](Segment& segment, auto...) {
    (number_of(segment) == record.segment ? segment.slots[record.slot] : segment.incoming) = heir;
    segment.erased &= heir != kNone;
    if (heir == kNone && --segment.records == 0 && segment.state == State::kSealed)
      emptied_.push_back(number_of(segment));
  });
  mark_entry_changed(record);
}

void SegmentAllocator::mark_changed(PageAddress address) {
  set_bit(segments.at(address.segment).changed, address.page, changed_, address.segment);
}

void SegmentAllocator::mark_entry_changed(const Record& record) {
  mark_changed({record.segment, segments[record.segment].page_of(record.slot)});
}

void SegmentAllocator::mark_touched(const Record& record) {
  Segment& segment = segments[record.segment];
  segment.note_use(record);
  set_bit(segment.touched, segment.page_of(record.slot), touched_, record.segment);
}

std::vector<PageAddress> SegmentAllocator::begin_commit(size_t max_touched) {
  for (uint32_t number : emptied_) {
    Segment& segment = segments[number];
    segment.state = State::kRetired;
    segment.erased = false;  // All of its directory but the first page is old data now.
    retired_.push_back(number);
    mark_changed({number, 0});
  }
  emptied_.clear();
  for (size_t taken = 0; taken < max_touched && !touched_.empty(); touched_.pop_front()) {
    Segment& segment = segments[touched_.front()];
    for (uint32_t page = 0; page < segment.touched.size(); ++page)
      if (segment.touched[page]) mark_changed({touched_.front(), page}), ++taken;
    segment.touched.clear();
  }
  std::vector<PageAddress> pages;
  for (uint32_t number : changed_) {
    Segment& segment = segments[number];
    for (uint32_t page = 0; page < segment.changed.size(); ++page)
      if (segment.changed[page] && page < std::max(directory_pages(segment), 1u))
        pages.push_back({number, page});
    segment.changed.clear();
  }
  changed_.clear();
  return pages;
}

void SegmentAllocator::end_commit() {
  for (uint32_t number : retired_) {
    segments[number].state = State::kDraining;
    ++draining_;
    if (!segments[number].readers) release(segments[number]);
  }
  retired_.clear();
}

void SegmentAllocator::end_read(Segment& segment) {
  if (--segment.readers == 0 && segment.state == State::kDraining) release(segment);
}

void SegmentAllocator::release(Segment& segment) {
  Segment fresh;
  fresh.changed = segment.changed;  // They stand for its entries in `changed_` and `touched_`.
  fresh.touched = segment.touched;
  fresh.erased = segment.erased;
  fresh.quarantined = segment.quarantined;
  segment = std::move(fresh);
  --draining_;
  if (is_available(segment)) free_.push_back(number_of(segment));
}

std::vector<uint64_t> SegmentAllocator::begin_erase(uint32_t number, const Records& records) {
  Segment& segment = segments.at(number);
  // Its last readers may want blocks that have moved, and are still present.
  if (segment.state == State::kDraining) return ++segment.readers, std::vector<uint64_t>();
  if (segment.state == State::kFree) {
    free_.erase(std::remove(free_.begin(), free_.end(), number), free_.end());
    segment.state = State::kDraining;
    ++draining_;
  }
  for (uint32_t& head : heads_)
    if (head == number) seal(segments[std::exchange(head, kNone)]);
  ++segment.readers;
  segment.erased = !segment.writers;  // Old data lies under a write until that has been done.
  uint64_t start = first_byte_ + uint64_t(number) * segment_pages_ * kPage;
  std::vector<bool> used(segment.in_use() ? payload_pages(segment) : segment_pages_ - 2);
  auto mark = [&](Id id) {
    if (id == kNone) return;
    walk(records[id], [&](Segment& each, uint64_t offset, size_t size) {
      if (&each == &segment)
        std::fill_n(used.begin() + (offset - start) / kPage, pages_of(size), 1);
    });
  };
  mark(segment.incoming);
  std::for_each(segment.slots.begin(), segment.slots.end(), mark);
  std::vector<uint64_t> offsets;
  for (size_t page = 0; page < used.size(); ++page)
    if (!used[page]) offsets.push_back(start + page * kPage);
  return offsets;
}

std::vector<std::pair<uint32_t, uint64_t>> SegmentAllocator::cheapest(size_t count) const {
  std::vector<std::tuple<uint64_t, uint64_t, uint32_t>> ranked;
  for (uint32_t number = 0; number < usable_count_; ++number) {
    const Segment& segment = segments[number];
    if (segment.state != State::kSealed || !segment.records) continue;
    if (segment.writers || segment.quarantined) continue;
    // Long tags make a directory larger than callers allow for, and they move with their blocks.
    uint64_t pages = segment.kept_pages;
    if (segment.first_slots.size() > segment_pages_ / kEntriesPerPage + 1)
      pages = pages * (segment_pages_ - 2) / payload_pages(segment);
    ranked.emplace_back(pages, segment.used_ns, number);
  }
  count = std::min(count, ranked.size());
  std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end());
  ranked.resize(count);
  std::vector<std::pair<uint32_t, uint64_t>> costs;
  for (auto [kept_pages, used_ns, number] : ranked) costs.emplace_back(number, kept_pages * kPage);
  return costs;
}

}  // namespace kvflash
