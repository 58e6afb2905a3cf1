// Chooses which new blocks to write when not all can be: those with the most expected hits.
//
// It counts the uses of recent keys, stored or not. From those counts and its chain, each block
// gets a few traits, and its worth is a product with one factor for each. The factors are fitted to
// how often a sample of the blocks that were offered earlier has been used since. Not thread-safe.
#pragma once

#include "history/sample.h"

namespace kvflash {

class Admission {
 public:
  Admission();

  // It takes no time or memory before the first `choose`.
  void note_lookup(const Keys& chain);
  void set_refused(uint64_t hash, bool was_refused);
  // `offered` has the positions of a put's new blocks in its chain. Gives how many of the leading
  // ones are among the best `share` of all the blocks that were offered lately.
  size_t choose(const Keys& chain, const Positions& offered, double share, size_t stored_blocks);

 private:
  struct Uses {
    uint32_t fingerprint : 19;
    uint32_t count : 10;         // 0 in an empty place.
    uint32_t is_looked_up : 1;   // Its requests are counted by their lookups, and not their puts.
    uint32_t awaits_put : 1;     // So a further lookup is a repeat.
    uint32_t was_refused : 1;
  };
  static constexpr size_t kWays = 16;
  struct alignas(64) Bucket {
    Uses ways[kWays];  // The last used first.
  };

  enum Trait { kIsTip, kUses, kNewBlocks, kLength, kDepth, kGrowth, kTurns, kAge, kTraits };
  static constexpr size_t kLevels = 24, kRanks = 256;
  using Traits = std::array<uint8_t, kTraits>;
  using Factors = std::array<float, kLevels>;

  // A block that was offered.
  struct Trial {
    uint64_t hash, put;
    uint16_t uses_before, uses_since;
    Traits traits;
  };

  Bucket& bucket_of(uint64_t hash) { return buckets_[hash & (buckets_.size() - 1)]; }
  Uses* find(uint64_t hash);
  Uses& find_or_add(uint64_t hash);
  void hash_all(const Keys& chain);
  void add_trial(const Trial& trial);
  void fit();
  size_t lowest_rank(double share, double luck) const;

  std::vector<Bucket> buckets_;
  std::vector<uint64_t> hashes_;  // Of the call's chain.
  std::vector<Trial> trials_;
  std::array<Factors, kTraits> priors_, factors_;
  std::array<double, kRanks> recent_ranks_{};  // The blocks offered at each, as a decaying count.
  uint64_t puts_ = 0, trial_count_ = 0, next_fit_ = 32;
  std::mt19937_64 random_;
};

}  // namespace kvflash
