#include "history/admission.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvflash {
namespace {

// The table of uses: 4 bytes for each key, and 8 to 16 keys for each stored block.
constexpr size_t kMinBuckets = 1 << 14, kMaxBuckets = 1 << 20, kKeysPerBlock = 8;
constexpr uint32_t kMaxUses = 1023;
constexpr size_t kMaxTrials = 8192, kTrialsPerPut = 4, kMaxTrialsBetweenFits = 512;
// A factor stays near its prior until about this many trials have had its level.
constexpr double kPriorTrials = 8;
// The ranks cover about this many puts.
constexpr double kRecentPuts = 1024;
constexpr double kRanksPerOctave = 12;

uint32_t fingerprint_of(uint64_t hash) { return hash >> 20 & ((1 << 19) - 1); }

// A logarithmic scale, from 0 for a value of 1. It reads the logarithm off the bits of a float.
uint8_t level_of(float value, float per_octave = 1) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return std::min(23.0f, (bits - (127 << 23)) * per_octave / (1 << 23));
}

// A block that is used very often can be written at a later use, at the cost of a few hits. So
// each further use adds less to the worth of writing it now.
double worth_of(uint32_t later_uses) { return std::sqrt(std::min(later_uses, 64u)); }

}  // namespace

Admission::Admission() {
  for (Factors& each : priors_) each.fill(1);
  // Until it has learned more, a head is worth more than a tail.
  for (size_t level = 0; level < kLevels; ++level) priors_[kDepth][level] = std::exp2(-0.1 * level);
  factors_ = priors_;
}

Admission::Uses* Admission::find(uint64_t hash) {
  for (Uses& uses : bucket_of(hash).ways)
    if (uses.fingerprint == fingerprint_of(hash) && uses.count) return &uses;
  return nullptr;
}

Admission::Uses& Admission::find_or_add(uint64_t hash) {
  Uses *first = bucket_of(hash).ways, *found = find(hash);
  Uses uses = found ? *found : Uses{fingerprint_of(hash), 0, false, false, false};
  Uses* last = found ? found : first + kWays - 1;
  std::copy_backward(first, last, last + 1);
  return *first = uses;
}

void Admission::hash_all(const Keys& chain) {
  hashes_.clear();
  for (const Key& key : chain) {
    hashes_.push_back(history_hash(key));
    __builtin_prefetch(&bucket_of(hashes_.back()));
  }
}

void Admission::note_lookup(const Keys& chain) {
  if (buckets_.empty() || chain.empty()) return;
  if (Uses* tip = find(history_hash(chain.back())); tip && tip->awaits_put) return;
  hash_all(chain);
  for (uint64_t hash : hashes_) {
    Uses& uses = find_or_add(hash);
    uses.count += uses.count < kMaxUses;
    uses.is_looked_up = true;
    uses.awaits_put = hash == hashes_.back();
  }
}

void Admission::set_refused(uint64_t hash, bool was_refused) {
  if (Uses* uses = buckets_.empty() ? nullptr : find(hash)) uses->was_refused = was_refused;
}

size_t Admission::choose(const Keys& chain, const Positions& offered, double share,
                         size_t stored_blocks) {
  if (buckets_.empty()) buckets_.resize(kMinBuckets);
  // Each key is then in both halves. The copy that no hash leads to ages out.
  size_t size = buckets_.size();
  if (size < kMaxBuckets && size * kWays < stored_blocks * kKeysPerBlock) {
    buckets_.resize(2 * size);
    std::copy_n(buckets_.begin(), size, buckets_.begin() + size);
  }
  hash_all(chain);
  std::vector<uint16_t> counts;
  bool has_lost_head = false;
  for (uint64_t hash : hashes_) {
    Uses& uses = find_or_add(hash);
    uses.count += !uses.is_looked_up && uses.count < kMaxUses;
    uses.awaits_put = false;
    has_lost_head |= uses.was_refused && !offered.empty() && counts.size() < offered[0];
    counts.push_back(uses.count);
  }
  if (offered.empty() || (has_lost_head && share < 1)) return 0;

  size_t length = chain.size(), known = length;
  while (known && counts[known - 1] == 1) --known;
  Traits common{};
  common[kNewBlocks] = level_of(length - known + 1);
  common[kLength] = level_of(length, 1.5);
  // The blocks that each request has added, over the later half of the chain.
  common[kGrowth] = level_of(1 + float(length - length / 2) / counts[length / 2], 1.5);
  common[kTurns] = level_of(counts[known - (known > 0)]);
  auto traits_of = [&](uint32_t position) {
    Traits traits = common;
    // A prompt's last block is often not whole, and then its next turn has another in its place.
    traits[kIsTip] = position == length - 1 && known < length;
    traits[kUses] = level_of(counts.at(position), 1.5);
    traits[kDepth] = level_of(position + 1);
    return traits;
  };

  ++puts_;
  for (size_t i = 0; i < std::min(kTrialsPerPut, offered.size()); ++i) {
    uint32_t position = offered[offered.size() > kTrialsPerPut ? random_() % offered.size() : i];
    if (counts.at(position) < kMaxUses)
      add_trial({hashes_[position], puts_, counts[position], 0, traits_of(position)});
  }

  for (double& count : recent_ranks_) count *= 1 - 1 / kRecentPuts;
  std::vector<uint8_t> ranks;
  float least = INFINITY;  // A block can hit only with all that come before it.
  uint8_t rank = 0;
  for (uint32_t position : offered) {
    Traits traits = traits_of(position);
    float worth = 1;
    for (size_t trait = 0; trait < kAge; ++trait) worth *= factors_[trait][traits[trait]];
    if (worth < least) {
      least = worth;
      rank = std::clamp(kRanks / 2 + kRanksPerOctave * std::log2(worth), 0.0, kRanks - 1.0);
    }
    ranks.push_back(rank);
    ++recent_ranks_[rank];
  }
  // All puts of one request draw the same luck, so that it is not cut between two equal blocks.
  uint64_t draw = (hashes_.back() + counts.back()) * 0x9E3779B97F4A7C15;
  size_t lowest = lowest_rank(share, std::ldexp(double(draw), -64));
  size_t count = std::count_if(ranks.begin(), ranks.end(), [&](auto r) { return r >= lowest; });
  for (size_t i = 0; i < offered.size(); ++i) set_refused(hashes_[offered[i]], i >= count);
  return count;
}

// The rank that the share ends in is taken by a matching part of the puts, by their `luck`.
size_t Admission::lowest_rank(double share, double luck) const {
  if (share >= 1) return 0;
  double left = share * std::accumulate(recent_ranks_.begin(), recent_ranks_.end(), 0.0);
  size_t rank = kRanks;
  for (; rank && left > luck * recent_ranks_[rank - 1]; --rank) left -= recent_ranks_[rank - 1];
  return rank;
}

// The trials are a uniform sample, of at most as many puts as the table of uses remembers.
void Admission::add_trial(const Trial& trial) {
  size_t slot = random_() % std::min(++trial_count_, 2 * buckets_.size());
  if (trials_.size() < kMaxTrials)
    trials_.push_back(trial);
  else if (slot < kMaxTrials)
    trials_[slot] = trial;
  if (trial_count_ < next_fit_) return;
  next_fit_ += std::clamp<uint64_t>(trial_count_ / 16, 32, kMaxTrialsBetweenFits);
  fit();
}

// Iterative proportional fitting. A trial's age is one more trait, since a recent one has had less
// time to be used; that factor is then left out of a block's worth.
void Admission::fit() {
  std::vector<float> seen, expected;
  double sum = 0, squares = 0;
  for (Trial& trial : trials_) {
    if (Uses* uses = find(trial.hash))
      trial.uses_since = std::max<int>(trial.uses_since, uses->count - trial.uses_before);
    trial.traits[kAge] = level_of(puts_ - trial.put + 1);
    sum += seen.emplace_back(worth_of(trial.uses_since));
    squares += seen.back() * seen.back();
    float& product = expected.emplace_back(1);
    for (size_t trait = 0; trait < kTraits; ++trait)
      product *= factors_[trait][trial.traits[trait]];
  }
  for (size_t step = 0; step < 2 * kTraits; ++step) {
    size_t trait = kTraits - 1 - step % kTraits;
    Factors &factors = factors_[trait], ratios;
    std::array<double, kLevels + 2> got{}, due{};  // With an empty level at each end.
    for (size_t i = 0; i < trials_.size(); ++i) {
      got[trials_[i].traits[trait] + 1] += seen[i];
      due[trials_[i].traits[trait] + 1] += expected[i];
    }
    for (size_t level = 0; level < kLevels; ++level)
      due[level + 1] *= priors_[trait][level] / factors[level];
    // Neighbouring levels of a scale share their evidence.
    bool is_scale = trait != kAge && trait != kIsTip;
    double near = is_scale ? 0.25 : 0, doubt = kPriorTrials * (squares + 1) / (sum + 1);
    doubt *= is_scale ? 1 : trait == kIsTip ? 0.1 : 1e-4;
    for (size_t level = 0; level < kLevels; ++level) {
      auto around = [&](auto& sums) {
        return sums[level + 1] + near * (sums[level] + sums[level + 2]);
      };
      float factor = priors_[trait][level] * (around(got) + doubt) / (around(due) + doubt);
      ratios[level] = factor / std::exchange(factors[level], factor);
    }
    for (size_t i = 0; i < trials_.size(); ++i) expected[i] *= ratios[trials_[i].traits[trait]];
  }
}

}  // namespace kvflash
