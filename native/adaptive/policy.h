// The adaptive policy: turns a tier's changes back into requests, and gives their blocks a class.
//
// It evicts the blocks with the fewest expected hits for the time that they would be held. A call's
// work grows with its keys, and at most with the logarithm of the tier's. Not thread-safe.
#pragma once

#include "forest.h"
#include "pace.h"

namespace kvflash::adaptive {

class Policy {
 public:
  // Ghosts are evicted keys that are remembered. Without them, the reuse of a class that is evicted
  // early would never be seen.
  static constexpr size_t kGhostsPerKey = 3, kFewestGhosts = 65'536;

  explicit Policy(size_t fewest_ghosts = kFewestGhosts) : fewest_ghosts_(fewest_ghosts) {}

  // These are the calls of `kvflash.EvictionPolicy`. Keys come in chain order, head first.
  size_t admit(const Keys& chain, size_t capacity_blocks, double now_s);
  void created(const Keys& keys);
  void touched(const Keys& chain, double now_s);  // It ignores keys that are not held.
  void removed(const Keys& keys);
  Keys victims(size_t count);
  std::vector<uint8_t> lifetime_classes(const Keys& keys, size_t start);

  // A block that a tier had before its policy. They come coldest first.
  void restore(const Key& key, size_t later_chains) {
    forest_.set_held(forest_.add(key, hazards.now() - kStepsPerChain * later_chains), true);
  }
  size_t held_count() const { return forest_.held_count(); }
  size_t known_count() const { return forest_.known_count(); }

  Hazards hazards;

 private:
  // More than 1, since a tier keeps no trace of requests that were evicted or continued.
  static constexpr double kStepsPerChain = 2;

  // Calls `visit(begin, end)` for each run of neighbours that have the same history.
  template <typename Visit>
  void visit_runs(const Ids& ids, Visit visit);
  void tick(double now_s) { hazards.tick(pace_.step(now_s)); }
  void read(const Ids& ids);
  void put(const Ids& chain, bool announced, double now_s);
  void classify(const Ids& chain, const Request& request, uint32_t new_blocks);
  void abandon(const Request& earlier, uint32_t kept_blocks);
  void end_waits(const Ids& ids, bool reused);
  size_t refused_count(const Ids& chain, size_t capacity_blocks);
  uint8_t classify_lifetime(double steps);
  void trim_history(size_t added);

  const size_t fewest_ghosts_;
  Forest forest_;
  Pace pace_;
  Ids ids_;  // Of the call in progress.
  uint32_t serial_ = 0;
  double victim_score_ = 0;  // A moving average. 0 until the tier has been full.
  double mean_log_lifetime_ = 0, lifetime_count_ = 0;
};

}  // namespace kvflash::adaptive
