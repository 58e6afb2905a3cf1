#include "policy.h"

namespace kvflash::adaptive {
namespace {

// A put that adds at most this many blocks to an unread chain counts as decoding, not as a turn.
constexpr uint32_t kDecodedBlocks = 4;
// A put is compared with at most this many victims beyond its own number of new blocks.
constexpr size_t kMaxBacklog = 2048;
constexpr double kSmoothing = 0.05;
// Where the lifetime classes meet, in multiples of the geometric mean of recent lifetimes.
constexpr double kLifetimeEdges[] = {0.4, 1, 2};
constexpr double kLifetimeMeanOverBlocks = 2000;

void count_use(Node& node) { node.uses += node.uses < UINT16_MAX; }

}  // namespace

template <typename Visit>
void Policy::visit_runs(const Ids& ids, Visit visit) {
  for (size_t begin = 0, end = 0; begin < ids.size(); begin = end) {
    const Node& first = forest_[ids[begin]];
    auto is_alike = [&](const Node& node) {
      return node.since == first.since && node.group == first.group && node.weight == first.weight;
    };
    while (++end < ids.size() && is_alike(forest_[ids[end]])) continue;
    visit(begin, end);
  }
}

size_t Policy::admit(const Keys& chain, size_t capacity_blocks, double now_s) {
  if (chain.empty()) return 0;
  forest_.add_all(chain, hazards.now(), ids_);
  put(ids_, true, now_s);
  size_t refused = victim_score_ ? refused_count(ids_, capacity_blocks) : 0;
  trim_history(chain.size());
  return chain.size() - refused;
}

// The tail that would be evicted at once. Flash makes room before it writes, so that tail would
// first push out better blocks.
size_t Policy::refused_count(const Ids& chain, size_t capacity_blocks) {
  Ids absent;
  for (Id id : chain)
    if (!forest_[id].held) absent.push_back(id);
  size_t needed = held_count() + absent.size();
  if (absent.empty() || needed <= capacity_blocks) return 0;
  for (auto id = absent.rbegin(); id != absent.rend(); ++id) forest_.set_held(*id, true);
  size_t count = 0, excess = std::min(needed - capacity_blocks, absent.size() + kMaxBacklog);
  for (Id id : forest_.worst(excess, hazards))  // They come tail first.
    count += count < chain.size() && id == chain[chain.size() - 1 - count];
  for (Id id : absent) forest_.set_held(id, false);
  return count;
}

void Policy::created(const Keys& keys) {
  forest_.add_all(keys, hazards.now(), ids_);
  Ids returned;  // Promoted, or read after they were given up.
  Id parent = kNone;
  for (Id id : ids_) {
    const Node& node = forest_[id];
    bool is_new = !node.held && !node.uses;
    if (is_new) forest_.set_parent(id, parent);
    if (!is_new && !node.held && !node.putting) returned.push_back(id);
    parent = is_new ? id : kNone;
  }
  read(returned);
  // Tail first, so that only one of them is ever listed as a leaf.
  for (auto id = ids_.rbegin(); id != ids_.rend(); ++id) forest_.set_held(*id, true);
}

void Policy::touched(const Keys& chain, double now_s) {
  forest_.find_held(chain, ids_);
  if (ids_.empty()) return;
  auto was_never_put = [&](Id id) { return !forest_[id].request.serial; };
  auto was_just_read = [&](Id id) {
    return forest_[id].read && forest_[id].since == hazards.now();
  };
  if (forest_[ids_.back()].putting) {
    for (Id id : ids_) forest_[id].putting = false;
  } else if (std::any_of(ids_.begin(), ids_.end(), was_never_put)) {
    put(ids_, false, now_s);
  } else {
    ids_.erase(std::remove_if(ids_.begin(), ids_.end(), was_just_read), ids_.end());
    if (!ids_.empty()) tick(now_s);
    read(ids_);
  }
}

void Policy::removed(const Keys& keys) {
  for (const Key& key : keys) {
    Id id = forest_.find(key);
    if (id == kNone || !forest_[id].held) continue;
    forest_[id].putting = forest_[id].read = false;
    forest_.set_held(id, false);
  }
  trim_history(keys.size());
}

Keys Policy::victims(size_t count) {
  Ids ids = forest_.worst(count, hazards);
  Keys keys;
  for (Id id : ids) keys.push_back(forest_[id].key);
  if (!ids.empty()) {
    const Node& best = forest_[ids.back()];
    victim_score_ += kSmoothing * (hazards.score(best.group, best.since) - victim_score_);
  }
  return keys;
}

std::vector<uint8_t> Policy::lifetime_classes(const Keys& keys, size_t start) {
  std::vector<uint8_t> classes;
  const Node* last = nullptr;
  double steps = 0;
  for (size_t i = start; i < keys.size(); ++i) {
    Id id = victim_score_ ? forest_.find(keys[i]) : kNone;
    const Node* node = id == kNone ? nullptr : &forest_[id];
    if (node && !(last && last->group == node->group && last->since == node->since))
      steps = hazards.lifetime(node->group, node->since, victim_score_);
    classes.push_back(node && steps ? classify_lifetime(steps) : 0);
    last = node;
  }
  return classes;
}

uint8_t Policy::classify_lifetime(double steps) {
  double log_steps = std::log(steps);
  lifetime_count_ = std::min(lifetime_count_ + 1, kLifetimeMeanOverBlocks);
  mean_log_lifetime_ += (log_steps - mean_log_lifetime_) / lifetime_count_;
  auto is_passed = [&](double edge) { return log_steps > mean_log_lifetime_ + std::log(edge); };
  return std::count_if(std::begin(kLifetimeEdges), std::end(kLifetimeEdges), is_passed);
}

void Policy::end_waits(const Ids& ids, bool reused) {
  visit_runs(ids, [&](size_t begin, size_t end) {
    const Node& first = forest_[ids[begin]];
    hazards.end(first.group, first.since, double(first.weight) * (end - begin), reused);
  });
}

void Policy::read(const Ids& ids) {
  end_waits(ids, true);
  visit_runs(ids, [&](size_t begin, size_t end) {
    Class group = read_class(forest_[ids[begin]].uses + 1);
    float weight = 1.0f / (end - begin);
    hazards.begin(group, double(weight) * (end - begin));
    for (size_t i = begin; i < end; ++i) {
      Node& node = forest_[ids[i]];
      count_use(node);
      node.read = true;
      node.weight = weight;
      forest_.reclassify(ids[i], group, hazards.now());
    }
  });
}

// Records a put of a whole chain, without counting again what its get has counted.
void Policy::put(const Ids& chain, bool announced, double now_s) {
  uint32_t length = chain.size(), known = 0, turn = 0;
  while (known < length && forest_[chain[known]].request.serial) ++known;
  bool was_read = forest_[chain[0]].read, is_decoding = false;
  Request earlier{};
  if (known) {
    const Node& last = forest_[chain[known - 1]];
    earlier = last.request;
    bool has_grown = known == earlier.length && known < length && length <= known + kDecodedBlocks;
    is_decoding = has_grown && last.held && !last.read && !was_read;
    if (is_decoding)
      turn = earlier.turn;
    else if (known >= std::max(2u, earlier.length - 1))
      turn = std::min<uint32_t>(earlier.turn + 1, UINT16_MAX);
  }
  if (!is_decoding && !was_read) tick(now_s);
  end_waits(chain, !is_decoding);
  if (!++serial_) ++serial_;
  Request request{serial_, length, chain.back(), turn};
  Id parent = kNone;
  for (Id id : chain) {
    Node& node = forest_[id];
    if (!node.read && !(is_decoding && node.uses)) count_use(node);
    node.request = request;
    node.read = false;
    node.putting = announced;
    forest_.set_parent(id, std::exchange(parent, id));
  }
  classify(chain, request, length - known);
  if (known >= 2 && known < std::min(length, earlier.length)) abandon(earlier, known);
}

// One request's blocks in one class share a weight of 1.
void Policy::classify(const Ids& chain, const Request& request, uint32_t new_blocks) {
  std::array<uint32_t, kClasses> counts{};
  Class ordinary = ordinary_class(request.turn, new_blocks);
  for (Id id : chain) {
    Node& node = forest_[id];
    bool is_shared = node.uses > request.turn + 1;
    Class group = is_shared ? shared_class(request.turn, node.uses) : ordinary;
    if (id == request.last && new_blocks && request.length > 1) {
      group = tip_class(request.turn, new_blocks);
      node.uses = 1;
    }
    forest_.reclassify(id, group, hazards.now());
    if (!counts[group]++) hazards.begin(group, 1);
  }
  for (auto id = chain.rbegin(); id != chain.rend(); ++id) {
    Node& node = forest_[*id];
    node.weight = 1.0f / counts[node.group];
    if (!node.held) forest_.renew_ghost(*id);
  }
}

// Moves the blocks of `earlier` that lie past a fork to an abandoned class.
void Policy::abandon(const Request& earlier, uint32_t kept_blocks) {
  Ids ids;
  for (Id id = earlier.last; id != kNone && forest_[id].request.serial == earlier.serial;
       id = forest_.parent_of(id))
    ids.push_back(id);
  end_waits(ids, false);
  Class group = abandoned_class(kept_blocks, earlier.length);
  float weight = 1.0f / (earlier.length - kept_blocks);
  hazards.begin(group, double(weight) * ids.size());
  for (Id id : ids) {
    forest_[id].weight = weight;
    forest_.reclassify(id, group, hazards.now());
  }
}

// Forgets the oldest ghosts over the limit, in proportion to `added`, to bound the time of a call.
void Policy::trim_history(size_t added) {
  size_t limit = held_count() + std::max(fewest_ghosts_, kGhostsPerKey * held_count());
  size_t excess = known_count() - std::min(known_count(), limit);
  Ids ids(std::min(excess, (kGhostsPerKey + 2) * added));
  Id next = forest_.oldest_ghost();
  for (Id& id : ids) id = std::exchange(next, forest_[next].newer);
  end_waits(ids, false);
  for (Id id : ids) forest_.forget_ghost(id);
}

}  // namespace kvflash::adaptive
