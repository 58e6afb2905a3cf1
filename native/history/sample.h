// A bounded sample of the keys that a store has had or refused, in their order of use.
//
// A key is in it if its hash is under a threshold, which is halved whenever the sample fills, as in
// SHARDS (Waldspurger and others, FAST 2015). So a small store has all of its keys here.
#pragma once

#include <unordered_map>
#include <vector>

#include "index/block.h"

namespace kvflash {

// What last happened to a key. All but the last are the causes of a miss.
enum class Fate : uint8_t { kNew, kEvicted, kExpired, kNotWritten, kRemoved, kLost, kStored };

// The same in every process, so that a replay gives the same figures each time.
inline uint64_t history_hash(const Key& key) { return hash_key(key, 0x243F6A8885A308D3); }

class Sample {
 public:
  static constexpr size_t kMaxKeys = 1 << 15;

  struct Entry {
    uint32_t slot, pages, used_s;
    Fate fate;

    // Whether a large enough store would have it.
    bool is_stacked() const { return fate == Fate::kStored || fate == Fate::kEvicted; }
  };

  bool covers(uint64_t hash) const { return hash <= UINT64_MAX >> halvings_; }
  // How many keys each sampled one stands for.
  uint64_t weight() const { return uint64_t(1) << halvings_; }
  Entry* find(uint64_t hash);
  // A key that was not here becomes the last used. It may move or remove any other entry.
  void set(uint64_t hash, Fate fate, uint32_t pages, uint32_t now_s);
  void touch(uint64_t hash, uint32_t now_s);
  // Its stack distance: the smallest LRU cache that would have it, in pages.
  uint64_t distance_pages(const Entry& entry) const;
  // In an empty sample: lowers the threshold to suit that many keys.
  void expect(size_t keys);

  // A full sample first forgets the keys that were last used before this many pages of others.
  uint64_t horizon_pages = 0;

 private:
  using Item = std::pair<const uint64_t, Entry>;

  void make_newest(Item& item);
  void account(const Entry& entry, int sign);
  void compact();

  int halvings_ = 0;
  std::unordered_map<uint64_t, Entry> entries_;
  std::vector<Item*> slots_;    // The oldest first. Null where an entry has moved on.
  std::vector<int64_t> sums_;   // A Fenwick tree of the slots' pages. Slot i is index i + 1.
  int64_t stacked_pages_ = 0;
};

}  // namespace kvflash
