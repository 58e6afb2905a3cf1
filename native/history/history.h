// What a store knows of keys beyond those that it holds: why each miss happened, what another
// capacity would have given, and which blocks are worth writing.
//
// It has no keys, only hashes of them, and none of it is saved. Every call needs the GIL.
#pragma once

#include <map>

#include "history/admission.h"

namespace kvflash {

class Index;
struct Record;

class History {
 public:
  struct Lookups {
    uint64_t blocks = 0, found_blocks = 0;
    uint64_t serial = 0;  // Of the last one.
  };
  static constexpr size_t kMaxLabelSets = 256;
  using Octaves = std::array<uint64_t, 34>;  // Counts by the bit length of a value.

  // From now on it follows this index, which may be another open of the same store.
  void attach(Index& index);
  void set_limits(uint64_t capacity_bytes, uint64_t ttl_ns);

  // The index makes these two calls.
  void note(const Key& key, Fate fate, uint32_t size, uint64_t now_ns);
  void touch(const Key& key, uint64_t now_ns) { sample_.touch(history_hash(key), seconds(now_ns)); }

  // Call it before the chain is touched. With `is_prefix`, only the leading run is found.
  void note_lookup(const Index& index, const Keys& chain, bool is_prefix, std::string_view set);
  void note_refused(const Index& index, const Keys& keys);
  void forget_labels(std::string_view selector);

  // What the same lookups would have found with this many times the capacity.
  double found_blocks_at(double multiple) const;

  Admission admission;
  Lookups total;
  std::map<std::string, Lookups, std::less<>> by_labels;  // The sets that were looked up last.
  std::array<uint64_t, size_t(Fate::kStored)> miss_causes{};
  // Of the lookups whose first miss was new: how many blocks they had found, and their lengths.
  Octaves matched_blocks{}, chain_blocks{};
  Octaves expired_after_s{};  // How long the blocks of those misses had lain unused.

 private:
  static constexpr size_t kStepsPerOctave = 16;
  static size_t step_of(double pages);
  static uint32_t seconds(uint64_t ns) { return ns / 1'000'000'000; }

  Sample sample_;
  double capacity_pages_ = 0;
  uint64_t ttl_ns_ = 0;
  uint32_t usual_size_ = 0;
  Fate last_cause_ = Fate::kNew;
  // Estimates from the sample: the lookups of blocks that were written, by their stack distance,
  // and those of them that LRU would have had at the capacity of their time.
  std::array<uint64_t, 44 * kStepsPerOctave> distances_{};
  uint64_t lru_hits_ = 0;
};

}  // namespace kvflash
