// The part of `Index` that writes the directories on flash, and rebuilds itself from them.
#include <stdexcept>

#include "index/index.h"

namespace kvflash {

PageBudget::Cost Index::cost_of(Id id, Tag& tag) const {
  tag = tag_of(id);
  Texts::Item &set = labels->sets[tag.labels], &prefix = labels->prefixes[tag.name.prefix];
  Listing listing{{}, set.text, prefix.text, {tag.name.tail, tag.name.tail_size}};
  listing.internal = records_[id].internal;
  listing.raw_size = tag.raw_size;
  return {listing, set.serial, prefix.serial};
}

uint64_t Index::describe(uint8_t drive, PageAddress address, PageHead& head, char* body) {
  SegmentAllocator& from = allocator(drive);
  const Segment& segment = from.segments.at(address.segment);
  head = {segment.generation, address.segment, address.page, from.directory_pages(segment),
          segment.next};
  std::array<Tag, kEntriesPerPage> tags;
  std::vector<Listing> listings;
  listings.reserve(kEntriesPerPage);
  uint64_t features = 0;
  for (auto [slot, end] = segment.slots_of(address.page); slot < end; ++slot) {
    Id id = segment.slots[slot];
    if (id == kNone || records_[id].busy) continue;
    const Record& record = records_[id];
    Listing& listing = listings.emplace_back(cost_of(id, tags.at(listings.size())).listing);
    auto keep = keeps_.empty() ? keeps_.end() : keeps_.find(record.key);
    uint64_t used_ns = keep == keeps_.end() ? record.used_ns : keep->second | kKeptBit;
    listing.entry = {record.key, used_ns, record.page, record.size, record.crc};
    if (listing.tagged() || keep != keeps_.end()) features |= kTagsFeature;
    if (listing.raw_size) features |= kCompressionFeature;
  }
  pack_body(listings, body);
  return features;
}

size_t Index::restore(uint8_t drive, PageAddress address, const char* body, uint64_t features) {
  bool format_2 = features & kTagsFeature;
  SegmentAllocator& to = allocator(drive);
  to.restore_page(address);
  std::vector<Listing> listings;
  if ((body[0] && !format_2) || !unpack_body(body, listings)) return to.mark_changed(address), 1;
  for (int depth : {0, 1})
    for (const Listing& each : listings)
      if (each.entry.size) records_.prefetch(Key(each.entry.key), depth);
  size_t rejected = 0;
  for (const Listing& each : listings) {
    const Entry& entry = each.entry;
    if (!entry.size) continue;
    Key key = entry.key;
    // Far from overflow, whatever the page says: later stamps count up from here.
    uint64_t used_ns = std::min(entry.used_ns & ~kKeptBit, kKeptBit / 2);
    Id rival = records_.find(key);
    if (rival != kNone && records_[rival].used_ns >= used_ns) {
      to.mark_changed(address);
      continue;
    }
    Id id = records_.allocate(key, entry.size);
    Record& record = records_[id];
    record.drive = drive;
    record.segment = address.segment;
    record.page = entry.page;
    record.crc = entry.crc;
    record.used_ns = used_ns;
    record.internal = each.internal;
    bool is_allowed = !each.raw_size || features & kCompressionFeature;
    if (!is_allowed || entry.page >= kMaxSegmentPages || !to.adopt(record, id)) {
      records_.release(id);
      to.mark_changed(address);
      ++rejected;
      continue;
    }
    if (each.tagged()) {
      Tag tag = labels->make_tag(each.labels, each.name_prefix, each.name_tail);
      tag.raw_size = each.raw_size;
      set_tag(id, tag);
      labels->release(tag);
    }
    if (rival != kNone) leave(rival);
    enter(id, used_ns);
    if (format_2 && entry.used_ns & kKeptBit) keeps_[key] = used_ns;
    last_ns_ = std::max(last_ns_, used_ns);
  }
  return rejected;
}

void Index::finish_restore() {
  records_.sort_by_use();
  for (SegmentAllocator& each : drives) each.confine(each.segments.size());
}

void Index::resume(uint64_t now_ns) {
  advance(now_ns);
  bool is_behind = last_ns_ == set_back_ns_;
  for (Id id = records_.oldest(); is_behind && id != kNone; id = records_[id].newer) {
    Record& record = records_[id];
    if (record.used_ns <= now_ns) continue;
    record.used_ns = ++last_ns_;
    if (!keeps_.count(record.key)) drives[record.drive].mark_touched(record);
  }
  for (auto each = keeps_.begin(); each != keeps_.end();) {
    auto [key, until_ns] = *each;
    each = until_ns > now_ns ? std::next(each) : keeps_.erase(each);
    if (until_ns > now_ns) keep_ends_.emplace(until_ns, key), pin(key, +1);
  }
}

}  // namespace kvflash
