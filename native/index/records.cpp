#include "index/records.h"

#include <algorithm>

namespace kvflash {

Id Records::allocate(const Key& key, uint32_t size) {
  Record record{};
  record.key = key;
  record.size = size;
  record.segment = kNone;
  if (free_ == kNone) {
    if (records_.size() == kNone) throw std::bad_alloc();
    records_.push_back(record);
    return records_.size() - 1;
  }
  Id id = free_;
  free_ = records_[id].same_bucket;
  records_[id] = record;
  return id;
}

void Records::release(Id id) {
  records_[id].same_bucket = free_;
  free_ = id;
}

Id& Records::bucket_of(const Key& key) const {
  size_t bucket = KeyHash{}(key) & (2 * round_ - 1);
  return buckets_[bucket < buckets_.size() ? bucket : bucket - round_];
}

void Records::expect(size_t count) {
  while (!live_count_ && buckets_.size() < count) split_bucket();
}

void Records::prefetch(const Key& key, int depth) const {
  const Id& bucket = bucket_of(key);
  if (depth == 0) return __builtin_prefetch(&bucket);
  if (bucket == kNone) return;
  __builtin_prefetch(&records_[bucket]);
  __builtin_prefetch(&records_[bucket].same_bucket);
}

Id Records::find(const Key& key) const {
  Id id = bucket_of(key);
  while (id != kNone && records_[id].key != key) id = records_[id].same_bucket;
  return id;
}

void Records::insert(Id id) {
  Record& record = records_[id];
  Id& bucket = bucket_of(record.key);
  record.same_bucket = bucket;
  record.live = true;
  bucket = id;
  if (!record.internal) link(id);
  if (++live_count_ > buckets_.size()) split_bucket();
}

void Records::erase(Id id) {
  Record& record = records_[id];
  Id* pointer = &bucket_of(record.key);
  while (*pointer != id) pointer = &records_[*pointer].same_bucket;
  *pointer = record.same_bucket;
  record.live = false;
  if (!record.internal) unlink(id);
  --live_count_;
}

void Records::split_bucket() {
  size_t splitting = buckets_.size() - round_;
  buckets_.push_back(kNone);
  Id id = buckets_[splitting];
  buckets_[splitting] = kNone;
  while (id != kNone) {
    Record& record = records_[id];
    Id next = record.same_bucket;
    Id& bucket = bucket_of(record.key);
    record.same_bucket = bucket;
    bucket = id;
    id = next;
  }
  if (buckets_.size() == 2 * round_) round_ *= 2;
}

void Records::link(Id id) {
  records_[id].older = newest_;
  records_[id].newer = kNone;
  (newest_ == kNone ? oldest_ : records_[newest_].newer) = id;
  newest_ = id;
  if (cursor_ == kNone) cursor_ = id;
}

void Records::unlink(Id id) {
  Record& record = records_[id];
  (record.older == kNone ? oldest_ : records_[record.older].newer) = record.newer;
  (record.newer == kNone ? newest_ : records_[record.newer].older) = record.older;
  if (cursor_ == id) cursor_ = record.newer;
}

void Records::make_newest(Id id) {
  unlink(id);
  link(id);
}

Id Records::oldest_unmarked() {
  while (cursor_ != kNone && records_[cursor_].evictable) cursor_ = records_[cursor_].newer;
  return cursor_;
}

void Records::sort_by_use() {
  std::vector<std::pair<uint64_t, Id>> order;
  order.reserve(live_count_);
  for (Id id = 0; id < records_.size(); ++id)
    if (records_[id].live && !records_[id].internal) order.emplace_back(records_[id].used_ns, id);
  std::sort(order.begin(), order.end());
  oldest_ = newest_ = cursor_ = kNone;
  for (size_t i = 0; i < order.size(); ++i) {
    if (i + 16 < order.size()) __builtin_prefetch(&records_[order[i + 16].second].older, 1);
    link(order[i].second);
  }
}

}  // namespace kvflash
