#include "segments.h"

#include <stdexcept>
#include <tuple>
#include <utility>

namespace kvflash {

using State = Segment::State;

SegmentAllocator::SegmentAllocator(std::shared_ptr<Queue> queue, uint64_t first_byte,
                                   uint32_t segment_pages, uint32_t count)
    : queue(std::move(queue)),
      segments(count),
      first_byte_(first_byte),
      segment_pages_(segment_pages),
      usable_count_(count) {
  if (segment_pages < 3 || segment_pages > kMostSegmentPages)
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
    if (segment.state == State::kFree && number < usable_count_) free_.push_back(number);
    if (segment.state == State::kSealed && !segment.records) emptied_.push_back(number);
  }
}

bool SegmentAllocator::place(Record& record, Id id, uint32_t reserve) {
  uint32_t& head = heads_.at(record.stream);
  size_t pages = pages_of(record.size), room = 0, fresh_room = segment_pages_ - 2;
  if (head != kNone) {
    const Segment& segment = segments[head];
    size_t taken = segment.filled_pages + 2 * pages_for(segment.slots.size() + 1);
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
  if (record.slot % kEntriesPerPage == 0) {
    mark_changed({head, 0});  // The first page says how many there are.
    mark_changed({head, record.slot / kEntriesPerPage});
  }
  for (;;) {
    size_t step = std::min(pages, payload_pages(*segment) - segment->filled_pages);
    segment->filled_pages += step;
    ++segment->records;
    if ((pages -= step) == 0) return true;
    mark_changed({head, 0});
    segment->next = open_next(head);
    segment = &segments[head];
    segment->incoming = id;
  }
}

uint32_t SegmentAllocator::open_next(uint32_t& head) {
  if (head != kNone) seal(segments[head]);
  head = free_.front();
  free_.pop_front();
  segments[head].state = State::kOpen;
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
  if (!directory_pages || directory_pages > segment.changed.size() ||
      2 * directory_pages >= segment_pages_)
    throw std::invalid_argument("directory size out of range");
  segment.state = State::kSealed;
  segment.generation = generation;
  segment.next = next < segments.size() ? next : kNone;
  segment.slots.assign(directory_pages * kEntriesPerPage, kNone);
}

bool SegmentAllocator::adopt(Record& record, Id id) {
  Segment& home = segments.at(record.segment);
  if (record.slot >= home.slots.size() || home.slots[record.slot] != kNone ||
      record.page >= payload_pages(home))
    return false;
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
  home.slots[record.slot] = id;
  walk(record, [&](Segment& each, auto...) {
    ++each.records;
    each.note_use(record);
  });
  return true;
}

void SegmentAllocator::vacate(const Record& record, Id heir) {
  walk(record, [&](Segment& segment, auto...) {
    (number_of(segment) == record.segment ? segment.slots[record.slot] : segment.incoming) = heir;
    if (heir == kNone && --segment.records == 0 && segment.state == State::kSealed)
      emptied_.push_back(number_of(segment));
  });
  mark_changed({record.segment, record.slot / kEntriesPerPage});
}

void SegmentAllocator::mark_changed(PageAddress address) {
  Segment& segment = segments.at(address.segment);
  if (segment.changed.none()) changed_.push_back(address.segment);
  segment.changed.set(address.page);
}

void SegmentAllocator::mark_touched(const Record& record) {
  Segment& segment = segments[record.segment];
  segment.note_use(record);
  if (segment.touched.none()) touched_.push_back(record.segment);
  segment.touched.set(record.slot / kEntriesPerPage);
}

std::vector<PageAddress> SegmentAllocator::begin_commit(size_t most_touched) {
  for (uint32_t number : emptied_) {
    Segment& segment = segments[number];
    segment.state = State::kRetired;
    retired_.push_back(number);
    mark_changed({number, 0});
  }
  emptied_.clear();
  for (size_t taken = 0; taken < most_touched && !touched_.empty(); touched_.pop_front()) {
    Segment& segment = segments[touched_.front()];
    for (uint32_t page = 0; page < directory_pages(segment); ++page)
      if (segment.touched[page]) mark_changed({touched_.front(), page}), ++taken;
    segment.touched.reset();
  }
  std::vector<PageAddress> pages;
  for (uint32_t number : changed_) {
    Segment& segment = segments[number];
    for (uint32_t page = 0; page < std::max(directory_pages(segment), 1u); ++page)
      if (segment.changed[page]) pages.push_back({number, page});
    segment.changed.reset();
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
  segment = std::move(fresh);
  --draining_;
  if (number_of(segment) < usable_count_) free_.push_back(number_of(segment));
}

std::vector<std::pair<uint32_t, uint64_t>> SegmentAllocator::cheapest(size_t count) const {
  std::vector<std::tuple<uint64_t, uint64_t, uint32_t>> ranked;
  for (uint32_t number = 0; number < usable_count_; ++number) {
    const Segment& segment = segments[number];
    if (segment.state == State::kSealed && segment.records && !segment.writers)
      ranked.emplace_back(segment.kept_pages, segment.used_ns, number);
  }
  count = std::min(count, ranked.size());
  std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end());
  ranked.resize(count);
  std::vector<std::pair<uint32_t, uint64_t>> costs;
  for (auto [kept_pages, used_ns, number] : ranked) costs.emplace_back(number, kept_pages * kPage);
  return costs;
}

}  // namespace kvflash
