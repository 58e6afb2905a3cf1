#include "history/sample.h"

#include <algorithm>
#include <utility>

namespace kvflash {

Sample::Entry* Sample::find(uint64_t hash) {
  auto found = covers(hash) ? entries_.find(hash) : entries_.end();
  return found == entries_.end() ? nullptr : &found->second;
}

void Sample::set(uint64_t hash, Fate fate, uint32_t pages, uint32_t now_s) {
  if (Entry* entry = find(hash)) {
    account(*entry, -1);
    entry->fate = fate, entry->pages = pages;
    return account(*entry, +1);
  }
  if (slots_.size() + 1 >= sums_.size() || entries_.size() >= kMaxKeys) compact();
  if (covers(hash)) make_newest(*entries_.emplace(hash, Entry{0, pages, now_s, fate}).first);
}

void Sample::touch(uint64_t hash, uint32_t now_s) {
  if (!covers(hash)) return;
  if (slots_.size() + 1 >= sums_.size()) compact();
  auto found = entries_.find(hash);
  if (found == entries_.end()) return;
  account(found->second, -1);
  slots_[found->second.slot] = nullptr;
  found->second.used_s = now_s;
  make_newest(*found);
}

uint64_t Sample::distance_pages(const Entry& entry) const {
  int64_t newer = stacked_pages_ - entry.pages;
  for (size_t i = entry.slot; i; i &= i - 1) newer -= sums_[i];
  return newer * weight() + entry.pages;
}

void Sample::expect(size_t keys) {
  while (keys >> halvings_ > kMaxKeys / 2) ++halvings_;
}

void Sample::make_newest(Item& item) {
  item.second.slot = slots_.size();
  slots_.push_back(&item);
  account(item.second, +1);
}

void Sample::account(const Entry& entry, int sign) {
  if (!entry.is_stacked()) return;
  int64_t pages = sign * int64_t(entry.pages);
  stacked_pages_ += pages;
  for (size_t i = entry.slot + 1; i < sums_.size(); i += i & -i) sums_[i] += pages;
}

// Closes the gaps between the slots. In a full sample, it also frees a quarter or more.
void Sample::compact() {
  auto forget_if = [&](auto is_unwanted) {
    for (auto item = slots_.rbegin(); item != slots_.rend(); ++item)
      if (*item && is_unwanted(**item))
        entries_.erase(uint64_t(std::exchange(*item, nullptr)->first));
  };
  if (entries_.size() >= kMaxKeys) {
    uint64_t pages = 0;
    forget_if([&](const Item& item) {
      pages += item.second.pages * weight();
      return pages > horizon_pages && item.second.fate != Fate::kStored;
    });
    while (entries_.size() > kMaxKeys / 4 * 3) {
      ++halvings_;
      forget_if([&](const Item& item) { return !covers(item.first); });
    }
  }
  sums_.assign(2 * entries_.size() + 256, 0);
  stacked_pages_ = 0;
  for (Item* item : std::exchange(slots_, {}))
    if (item) make_newest(*item);
}

}  // namespace kvflash
