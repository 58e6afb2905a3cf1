#include "history/history.h"

#include <cmath>

#include "index/index.h"

namespace kvflash {
namespace {

// The hit curve goes up to eight times the capacity.
constexpr double kHorizonCapacities = 16;

void count_octave(History::Octaves& octaves, uint32_t value) {
  ++octaves[value ? 32 - __builtin_clz(value) : 0];
}

}  // namespace

void History::attach(Index& index) {
  bool is_first = !total.serial && !usual_size_;
  index.history = this;
  if (!is_first) return;
  sample_.expect(index.size());
  std::vector<const Record*> sampled;
  index.visit_all([&](const Record& record) {
    if (sample_.covers(history_hash(record.key))) sampled.push_back(&record);
  });
  std::sort(sampled.begin(), sampled.end(), [](auto a, auto b) { return a->used_ns < b->used_ns; });
  for (const Record* record : sampled)
    note(record->key, Fate::kStored, index.raw_size(*record), record->used_ns);
}

void History::set_limits(uint64_t capacity_bytes, uint64_t ttl_ns) {
  capacity_pages_ = double(capacity_bytes) / kPage;
  sample_.horizon_pages = kHorizonCapacities * capacity_pages_;
  ttl_ns_ = ttl_ns;
}

void History::note(const Key& key, Fate fate, uint32_t size, uint64_t now_ns) {
  usual_size_ = size;
  uint64_t hash = history_hash(key);
  admission.set_refused(hash, fate == Fate::kNotWritten);
  if (sample_.covers(hash)) sample_.set(hash, fate, pages_of(size), seconds(now_ns));
}

void History::note_lookup(const Index& index, const Keys& chain, bool is_prefix,
                          std::string_view set) {
  admission.note_lookup(chain);
  // The sample has the blocks' sizes as they were put.
  double shrinkage = index.raw_bytes ? double(index.stored_bytes) / index.raw_bytes : 1;
  uint32_t found = 0, now_s = seconds(index.now_ns());
  std::optional<Fate> first_cause;
  for (size_t i = 0; i < chain.size(); ++i) {
    uint64_t hash = history_hash(chain[i]);
    const Sample::Entry* entry = sample_.find(hash);
    bool is_present = index.has(chain[i]), is_found = is_present && (!is_prefix || found == i);
    uint32_t idle_s = entry ? now_s - std::min(now_s, entry->used_s) : 0;
    // An evicted block that would have expired by now is no reason to buy flash.
    bool is_too_old = !is_present && ttl_ns_ && idle_s > seconds(ttl_ns_);
    if (entry && entry->is_stacked() && !is_too_old) {
      size_t step = step_of(sample_.distance_pages(*entry) * shrinkage);
      distances_[step] += sample_.weight();
      if (step <= step_of(capacity_pages_)) lru_hits_ += sample_.weight();
    }
    if (!is_present && sample_.covers(hash)) {
      // One that is absent and yet noted as stored did not survive a change to the store.
      last_cause_ = !entry                 ? Fate::kNew
                    : !entry->is_stacked() ? entry->fate
                    : is_too_old           ? Fate::kExpired
                                           : Fate::kEvicted;
      if (last_cause_ == Fate::kExpired) count_octave(expired_after_s, idle_s);
      first_cause = first_cause.value_or(last_cause_);
    }
    // Each miss outside the sample goes to the cause of the last one inside. That has no bias, and
    // the causes add up to the misses.
    is_found ? ++found : ++miss_causes[size_t(last_cause_)];
  }
  if (first_cause == Fate::kNew)
    count_octave(matched_blocks, found), count_octave(chain_blocks, chain.size());

  auto add_to = [&, serial = total.serial + 1](Lookups& lookups) {
    lookups = {lookups.blocks + chain.size(), lookups.found_blocks + found, serial};
  };
  add_to(total);
  if (set.empty()) return;
  auto row = by_labels.find(set);
  add_to(row == by_labels.end() ? by_labels[std::string(set)] : row->second);
  auto is_older = [](auto& a, auto& b) { return a.second.serial < b.second.serial; };
  if (by_labels.size() > kMaxLabelSets)
    by_labels.erase(std::min_element(by_labels.begin(), by_labels.end(), is_older));
}

void History::note_refused(const Index& index, const Keys& keys) {
  for (const Key& key : keys)
    if (!index.has(key)) note(key, Fate::kNotWritten, std::max(usual_size_, 1u), index.now_ns());
}

void History::forget_labels(std::string_view selector) {
  for (auto row = by_labels.begin(); row != by_labels.end();)
    row = selects(selector, row->first) ? by_labels.erase(row) : std::next(row);
}

// Only the difference from LRU at the actual capacity is estimated. So the curve passes through the
// measured hit ratio under any policy, and a hot key weighs nothing, whether it is sampled or not.
double History::found_blocks_at(double multiple) const {
  auto end = distances_.begin() + step_of(multiple * capacity_pages_) + 1;
  double found = std::accumulate(distances_.begin(), end, double(total.found_blocks)) - lru_hits_;
  return std::clamp<double>(found, 0, total.blocks);
}

size_t History::step_of(double pages) {
  return std::clamp(kStepsPerOctave * std::log2(pages), 0.0, 44.0 * kStepsPerOctave - 1);
}

}  // namespace kvflash
