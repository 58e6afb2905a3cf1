// What the policy remembers of each key: chains as a forest, with the leaves of each class by age.
//
// No key is its own ancestor, so while any key is held, one is a leaf: a held key with no held
// child. The table splits one hash bucket at a time, so no insertion pauses for the rest.
#pragma once

#include <set>

#include "hazards.h"
#include "index/records.h"

namespace kvflash::adaptive {

// The last put of a key.
struct Request {
  uint32_t serial;  // 0 if there was none.
  uint32_t length;
  Id last;  // Its last key, if that still has this serial.
  uint32_t turn;
};

// Only `Forest` changes what stands above `request`.
struct Node {
  Key key;
  double since;  // When it got its class.
  Id same_bucket;
  Id parent, child;  // The child that was last looked up after it: only a guess.
  uint32_t generation, parent_generation;  // A parent's place may have gone to another key.
  uint32_t held_children;
  Id older, newer;  // Among the ghosts.
  Class group;
  bool known : 1;
  bool held : 1;  // In the tier. Otherwise it is a ghost.
  bool listed : 1;  // During `follow`.

  bool read : 1;     // Since it was last put.
  bool putting : 1;  // Its put has been counted, and has yet to end.
  uint16_t uses;
  float weight;  // What it counts in the statistics.
  Request request;
};
static_assert(sizeof(Node) == 96);

using Ids = std::vector<Id>;

class Forest {
 public:
  Forest() { buckets_.push_back(kNone); }

  Node& operator[](Id id) const { return nodes_[id]; }
  size_t known_count() const { return known_count_; }
  size_t held_count() const { return held_count_; }

  Id find(const Key& key) const;
  // An unknown key becomes a ghost.
  Id add(const Key& key, double now);
  // Both give the chain's keys without repeats.
  void add_all(const Keys& chain, double now, Ids& ids);
  void find_held(const Keys& chain, Ids& ids);
  Id oldest_ghost() const { return oldest_; }
  void renew_ghost(Id id) { unlink_ghost(id), link_ghost(id); }
  void forget_ghost(Id id);

  Id parent_of(Id id) const {
    const Node& node = nodes_[id];
    bool is_gone = node.parent == kNone || nodes_[node.parent].generation != node.parent_generation;
    return is_gone ? kNone : node.parent;
  }
  // `parent` must not descend from `id`.
  void set_parent(Id id, Id parent);
  void set_held(Id id, bool held);
  void reclassify(Id id, Class group, double since) {
    Node& node = nodes_[id];
    if (is_leaf(node)) unlist_leaf(id);
    node.group = group;
    node.since = since;
    if (is_leaf(node)) list_leaf(id);
  }

  // Up to `count` held keys, the lowest score first, and none before its children.
  Ids worst(size_t count, Hazards& hazards);

 private:
  using Leaves = std::set<std::pair<double, Id>>;

  static bool is_leaf(const Node& node) { return node.held && !node.held_children; }
  template <typename Find>
  void follow(const Keys& chain, Ids& ids, Find find);
  void list_leaf(Id id);
  void unlist_leaf(Id id) { leaves_[nodes_[id].group].erase({nodes_[id].since, id}); }
  void count_child(Id parent, int change);
  void link_ghost(Id id);
  void unlink_ghost(Id id);
  Id& bucket_of(const Key& key) const;
  void enter_bucket(Id id);
  void split_bucket();

  ChunkedArray<Node> nodes_;
  ChunkedArray<Id> buckets_;
  size_t round_ = 1;  // The power of two at or below the number of buckets.
  size_t known_count_ = 0, held_count_ = 0;
  Id free_ = kNone, oldest_ = kNone, newest_ = kNone;
  std::array<Leaves, kClasses> leaves_;
};

}  // namespace kvflash::adaptive
