#include "forest.h"

#include <queue>
#include <tuple>
#include <utility>

namespace kvflash::adaptive {

Id& Forest::bucket_of(const Key& key) const {
  size_t bucket = KeyHash{}(key) & (2 * round_ - 1);
  return buckets_[bucket < buckets_.size() ? bucket : bucket - round_];
}

void Forest::enter_bucket(Id id) {
  nodes_[id].same_bucket = std::exchange(bucket_of(nodes_[id].key), id);
}

void Forest::split_bucket() {
  Id id = std::exchange(buckets_[buckets_.size() - round_], kNone);
  buckets_.push_back(kNone);
  while (id != kNone) enter_bucket(std::exchange(id, nodes_[id].same_bucket));
  if (buckets_.size() == 2 * round_) round_ *= 2;
}

Id Forest::find(const Key& key) const {
  Id id = bucket_of(key);
  while (id != kNone && nodes_[id].key != key) id = nodes_[id].same_bucket;
  return id;
}

Id Forest::add(const Key& key, double now) {
  if (Id id = find(key); id != kNone) return id;
  Id id = free_;
  if (id == kNone) {
    if (nodes_.size() == kNone) throw std::bad_alloc();
    id = nodes_.size();
    nodes_.push_back({});
  } else {
    free_ = nodes_[id].same_bucket;
  }
  Node& node = nodes_[id];
  node.key = key;
  node.since = now;
  node.group = kUnchained;
  node.parent = node.child = kNone;
  node.known = true;
  enter_bucket(id);
  link_ghost(id);
  if (2 * ++known_count_ > buckets_.size()) split_bucket(), split_bucket();
  return id;
}

// Most chains have been seen before, so following the guesses spares them the hash table.
template <typename Find>
void Forest::follow(const Keys& chain, Ids& ids, Find find) {
  ids.clear();
  Id first = kNone, *guess = &first;
  for (const Key& key : chain) {
    if (*guess == kNone || !nodes_[*guess].known ||
        memcmp(&nodes_[*guess].key, &key, sizeof key) != 0)
      *guess = find(key);
    if (*guess == kNone) continue;
    Node& node = nodes_[*guess];
    if (!node.listed) ids.push_back(*guess);
    node.listed = true;
    guess = &node.child;
  }
  for (Id id : ids) nodes_[id].listed = false;
}

void Forest::add_all(const Keys& chain, double now, Ids& ids) {
  follow(chain, ids, [&](const Key& key) { return add(key, now); });
}

void Forest::find_held(const Keys& chain, Ids& ids) {
  follow(chain, ids, [&](const Key& key) { return find(key); });
  auto is_ghost = [&](Id id) { return !nodes_[id].held; };
  ids.erase(std::remove_if(ids.begin(), ids.end(), is_ghost), ids.end());
}

void Forest::forget_ghost(Id id) {
  Node& node = nodes_[id];
  unlink_ghost(id);
  Id* pointer = &bucket_of(node.key);
  while (*pointer != id) pointer = &nodes_[*pointer].same_bucket;
  *pointer = node.same_bucket;
  uint32_t generation = node.generation + 1;
  node = {};
  node.generation = generation;
  node.same_bucket = std::exchange(free_, id);
  --known_count_;
}

void Forest::link_ghost(Id id) {
  nodes_[id].older = newest_;
  nodes_[id].newer = kNone;
  (newest_ == kNone ? oldest_ : nodes_[newest_].newer) = id;
  newest_ = id;
}

void Forest::unlink_ghost(Id id) {
  const Node& node = nodes_[id];
  (node.older == kNone ? oldest_ : nodes_[node.older].newer) = node.newer;
  (node.newer == kNone ? newest_ : nodes_[node.newer].older) = node.older;
}

void Forest::list_leaf(Id id) {
  Leaves& leaves = leaves_[nodes_[id].group];
  leaves.emplace_hint(leaves.end(), nodes_[id].since, id);
}

void Forest::count_child(Id parent, int change) {
  if (parent == kNone) return;
  if (is_leaf(nodes_[parent])) unlist_leaf(parent);
  nodes_[parent].held_children += change;
  if (is_leaf(nodes_[parent])) list_leaf(parent);
}

void Forest::set_parent(Id id, Id parent) {
  Node& node = nodes_[id];
  if (Id old = parent_of(id); old != parent && node.held) {
    count_child(old, -1);
    count_child(parent, +1);
  }
  node.parent = parent;
  if (parent != kNone) node.parent_generation = nodes_[parent].generation;
}

void Forest::set_held(Id id, bool held) {
  Node& node = nodes_[id];
  if (node.held == held) return;
  if (is_leaf(node)) unlist_leaf(id);
  node.held = held;
  if (is_leaf(node)) list_leaf(id);
  held ? unlink_ghost(id) : link_ghost(id);
  held_count_ += held ? 1 : -1;
  count_child(parent_of(id), held ? 1 : -1);
}

Ids Forest::worst(size_t count, Hazards& hazards) {
  // Score, since, the key, and whether it came from its class's leaves.
  using Candidate = std::tuple<double, double, Id, bool>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> heap;
  std::array<std::pair<Leaves::iterator, Leaves::iterator>, kClasses> left;
  // A class's score rises and then falls with age, so its lowest is at one end.
  auto offer_leaf = [&](Class group) {
    auto& [old, end] = left[group];
    if (old == end) return;
    auto young = std::prev(end);
    double old_score = hazards.score(group, old->first);
    double young_score = young == old ? old_score : hazards.score(group, young->first);
    auto [since, id] = old_score <= young_score ? *old++ : *--end;
    heap.emplace(std::min(old_score, young_score), since, id, true);
  };
  for (size_t group = 0; group < kClasses; ++group) {
    left[group] = {leaves_[group].begin(), leaves_[group].end()};
    offer_leaf(group);
  }
  Ids victims;
  victims.reserve(std::min(count, held_count_));
  while (!heap.empty() && victims.size() < count) {
    auto [score, since, id, is_listed] = heap.top();
    heap.pop();
    Class group = nodes_[id].group;
    if (is_listed) offer_leaf(group);
    while (victims.size() < count) {
      victims.push_back(id);
      if ((id = parent_of(id)) == kNone) break;
      Node& parent = nodes_[id];
      if (--parent.held_children || !parent.held) break;
      if (parent.group == group && parent.since == since) continue;
      heap.emplace(hazards.score(parent.group, parent.since), parent.since, id, false);
      break;
    }
  }
  for (Id id : victims)  // The tier may take less than it is offered.
    if (Id parent = parent_of(id); parent != kNone) ++nodes_[parent].held_children;
  return victims;
}

}  // namespace kvflash::adaptive
