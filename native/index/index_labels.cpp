// The part of `Index` that keeps tags, and acts on them: purges, quotas, and blocks that are kept.
#include <algorithm>

#include "index/index.h"

namespace kvflash {

void Index::set_tag(Id id, const Tag& tag) {
  labels->retain(tag);
  labels->release(tag_of(id));
  if (tag.labels || label_ids_.has(id)) label_ids_.set(id, tag.labels);
  if (tag.name.tail_size || names_.has(id)) names_.set(id, tag.name);
  if (tag.raw_size || raw_sizes_.has(id)) raw_sizes_.set(id, tag.raw_size);
  records_[id].compressed = tag.raw_size;
}

std::vector<std::pair<Record, std::string>> Index::internal_records() const {
  std::vector<std::pair<Record, std::string>> found;
  for (Id id : internal_) found.emplace_back(records_[id], name_of(id));
  return found;
}

void Index::keep(const Key& key, uint64_t until_ns) {
  auto found = keeps_.find(key);
  if (found == keeps_.end() && !until_ns) return;
  if (found != keeps_.end()) {
    if (keep_ends_.erase({found->second, key})) pin(key, -1);
    keeps_.erase(found);
  }
  if (until_ns) keeps_[key] = until_ns, keep_ends_.emplace(until_ns, key), pin(key, +1);
  if (const Record* record = find(key); record && record->segment != kNone)
    drives[record->drive].mark_entry_changed(*record);
}

void Index::keep_within(const Keys& chain, uint64_t until_ns, uint64_t limit_pages) {
  for (const Key& key : chain) {
    Id id = records_.find(key);
    if (id == kNone) continue;
    if (auto kept = keeps_.find(key); kept != keeps_.end()) {
      keep(key, std::max(kept->second, until_ns));
      continue;
    }
    int64_t pages = is_pinned(key) ? 0 : pages_of(records_[id].size);
    if (pinned_pages + pages > limit_pages) return;
    for (auto& quota : labels->sets[label_ids_.get(id)].quotas)
      if (quota->limit_pages >= 0 && 2 * (quota->usage.pinned_pages + pages) > quota->limit_pages)
        return;
    keep(key, until_ns);
  }
}

bool Index::end_keeps(uint64_t now_ns, size_t most) {
  for (; most; --most) {
    if (keep_ends_.empty() || keep_ends_.begin()->first > now_ns) return false;
    auto [until_ns, key] = *keep_ends_.begin();
    keep_ends_.erase(keep_ends_.begin());
    keeps_.erase(key);
    pin(key, -1);
    touch({key}, now_ns, true);  // It was in use until now, as far as the TTL goes.
  }
  return true;
}

Id Index::purge(const std::string& selector, int drive, Id from, size_t most, Keys& removed) {
  TextId last_set = 0;
  bool selected = selects(selector, {});
  Id end = std::min<size_t>(records_.allocated_count(), from + kScanRecords);
  for (; from < end && removed.size() < most; ++from) {
    if (TextId set = label_ids_.get(from); set != last_set)
      selected = selects(selector, labels->sets[last_set = set].text);
    if (!selected) continue;
    const Record& record = records_[from];
    if (!record.live || record.internal || (drive >= 0 && record.drive != drive)) continue;
    const Key& key = removed.emplace_back(record.key);
    if (other_tier_) other_tier_->remove(key);
    remove(key);
  }
  return from < records_.allocated_count() ? from : kNone;
}

Id Index::fill_quotas(Id from) {
  Id end = std::min<size_t>(records_.allocated_count(), from + kScanRecords);
  for (; from < end; ++from)
    for (auto& quota : labels->sets[label_ids_.get(from)].quotas)
      if (quota->filling && records_[from].live && !records_[from].internal) offer(*quota, from);
  return from < records_.allocated_count() ? from : kNone;
}

bool Index::is_under(const Quota& quota, Id id) const {
  auto& quotas = labels->sets[label_ids_.get(id)].quotas;
  return records_[id].live && !records_[id].internal &&
         std::any_of(quotas.begin(), quotas.end(), [&](auto& q) { return q.get() == &quota; });
}

void Index::offer(Quota& quota, Id id) {
  auto& heap = quota.heap;
  // Blocks that leave by other ways stay in the heap, so now and then it is cleaned.
  if (heap.size() > size_t(4 * quota.usage.blocks + 1024)) {
    auto place = [](const Quota::Candidate& each) { return std::pair(each.id, each.upper); };
    auto gone = [&](auto& each) {
      Index* index = each.upper == is_upper_ ? this : other_tier_;
      return !index || !index->is_under(quota, each.id);
    };
    heap.erase(std::remove_if(heap.begin(), heap.end(), gone), heap.end());
    std::sort(heap.begin(), heap.end(), [&](auto& a, auto& b) { return place(a) < place(b); });
    auto same = [&](auto& a, auto& b) { return place(a) == place(b); };
    heap.erase(std::unique(heap.begin(), heap.end(), same), heap.end());
    for (auto& each : heap) each.used_ns = 0;  // Which is looked up when it comes to the top.
  }
  heap.push_back({records_[id].used_ns, id, is_upper_});
  std::push_heap(heap.begin(), heap.end());
}

int64_t Index::quota_room_pages(TextId set, const Keys& chain) const {
  int64_t least = INT64_MAX / kPage;
  for (auto& quota : labels->sets[set].quotas) {
    if (quota->limit_pages < 0) continue;
    int64_t room = quota->limit_pages - quota->usage.pinned_pages - quota->usage.arriving_pages;
    for (const Key& key : chain) {
      const Index* index = other_tier_ && !find(key) ? other_tier_ : this;
      Id id = index->records_.find(key);
      if (id != kNone && !is_pinned(key) && index->is_under(*quota, id))
        room -= pages_of(index->records_[id].size);
    }
    least = std::min(least, room);
  }
  return least;
}

bool Index::enforce(Quota& quota, int64_t new_pages, size_t most, Keys& evicted) {
  auto& heap = quota.heap;
  auto is_over = [&] {
    const Usage& used = quota.usage;
    return !quota.filling && used.pages > used.pinned_pages &&
           used.pages + new_pages > quota.limit_pages;
  };
  // A pinned block goes to the back. Once all of them have gone there in a row, none can be
  // evicted.
  for (; most && is_over() && quota.pinned_in_a_row < heap.size(); --most) {
    std::pop_heap(heap.begin(), heap.end());
    Quota::Candidate coldest = heap.back();
    heap.pop_back();
    Index* index = coldest.upper ? other_tier_ : this;
    if (!index || !index->is_under(quota, coldest.id)) continue;
    const Record& record = index->records_[coldest.id];
    if (record.used_ns > coldest.used_ns) {
      quota.pinned_in_a_row = 0;
      index->offer(quota, coldest.id);
    } else if (is_pinned(record.key)) {
      ++quota.pinned_in_a_row;
      heap.push_back({++last_ns_, coldest.id, coldest.upper});
      std::push_heap(heap.begin(), heap.end());
    } else {
      quota.pinned_in_a_row = 0;
      const Key& key = evicted.emplace_back(record.key);
      counters.evicted_blocks += !evict(key);
      if (other_tier_) other_tier_->remove(key);
    }
  }
  if (most) quota.pinned_in_a_row = 0;
  return !most;
}

}  // namespace kvflash
