// Sets of labels and block names, stored once each, with the usage and the quotas of each set.
//
// A set is its labels in order of name, each as u8 length, name, u16 length, value. A selector has
// the same form, with the length kAbsent for a label that must be missing. Both tiers of a store
// share one `Labels`. Every call needs the GIL.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "index/records.h"

namespace kvflash {

using TextId = uint32_t;  // 0 is the empty text.

constexpr size_t kMaxLabelBytes = 2048, kMaxTagBytes = 3072, kNameTailBytes = 43;
constexpr uint16_t kAbsent = 0xFFFF;

bool is_label_set(std::string_view text);
bool selects(std::string_view selector, std::string_view set);

// The end of a name belongs to its block. What comes before is shared with other blocks.
struct Name {
  TextId prefix;
  uint8_t tail_size;
  char tail[kNameTailBytes];
};
static_assert(sizeof(Name) == 48);

// What a block carries beside its key and its payload.
struct Tag {
  TextId labels = 0;
  Name name{};
  uint32_t raw_size = 0;  // Of the block as it was put, if its payload is compressed.
};

struct Usage {
  int64_t blocks = 0, bytes = 0, pages = 0, pinned_pages = 0;
  int64_t arriving_pages = 0;  // Admitted by puts that have not returned.
  void add(const Usage& change);
};

struct Quota {
  // A block that was under this quota, and when it had last been used. Either may be out of date.
  struct Candidate {
    uint64_t used_ns;
    Id id;
    bool upper;
    bool operator<(const Candidate& other) const { return used_ns > other.used_ns; }
  };

  std::string selector, anchor;
  int64_t limit_pages = 0;
  Usage usage;
  std::vector<Candidate> heap;  // The coldest first.
  size_t pinned_in_a_row = 0;
  bool filling = true;          // The heap lacks blocks that were there before the quota.
};

class Texts {
 public:
  struct Item {
    std::string text;
    uint64_t serial = 0;  // Unlike an id, never used again.
    uint32_t references = 0;
    Usage usage;
    std::vector<std::shared_ptr<Quota>> quotas;
  };

  Texts() : items_(1) {}
  Item& operator[](TextId id) { return items_[id]; }
  size_t size() const { return items_.size(); }
  size_t count() const { return items_.size() - free_.size() - 1; }

  // Takes a reference, as does `retain`.
  TextId intern(std::string_view text);
  void retain(TextId id) { items_[id].references += id != 0; }
  void release(TextId id);

 private:
  using Shard = std::unordered_map<std::string_view, TextId>;
  Shard& shard_of(std::string_view text);

  std::deque<Item> items_;
  std::vector<TextId> free_;
  std::vector<Shard> shards_;  // Many, so that no rehash takes long.
};

class Labels {
 public:
  // Takes references, as does `retain`.
  Tag make_tag(std::string_view set, std::string_view name_prefix, std::string_view name_tail);
  void retain(const Tag& tag) { sets.retain(tag.labels), prefixes.retain(tag.name.prefix); }
  void release(const Tag& tag) { sets.release(tag.labels), prefixes.release(tag.name.prefix); }
  std::string text_of(const Name& name);

  void account(TextId set, const Usage& change);
  // A negative limit lifts the quota. Each set has to be refreshed after that.
  void set_quota(const std::string& selector, int64_t limit_pages);
  void refresh_quotas(TextId set);

  Texts sets, prefixes;
  std::map<std::string, std::shared_ptr<Quota>> quotas;  // By selector.
  std::vector<std::string> purging;                      // Selectors.

 private:
  // Each quota is under one of the labels that it requires, or under the empty text.
  std::unordered_multimap<std::string_view, std::shared_ptr<Quota>> anchored_;
};

// The tags of one put's blocks.
class PutTags {
 public:
  PutTags(std::shared_ptr<Labels> labels, std::string_view set,
          const std::vector<std::string_view>& names);
  PutTags(const PutTags&) = delete;
  ~PutTags();

  const Tag& at(size_t position) const { return named_.empty() ? plain_ : named_.at(position); }
  TextId set() const { return plain_.labels; }

  bool internal = false;  // For a record of the store's own.

 private:
  const std::shared_ptr<Labels> labels_;
  Tag plain_;
  std::vector<Tag> named_;
};

// A value for each record, which takes memory only near records that have one.
template <typename T>
class SparseArray {
 public:
  T get(Id id) const { return has(id) ? chunks_[id / kChunk][id % kChunk] : T{}; }
  bool has(Id id) const { return id / kChunk < chunks_.size() && chunks_[id / kChunk]; }
  void set(Id id, const T& value) {
    if (id / kChunk >= chunks_.size()) chunks_.resize(id / kChunk + 1);
    if (!has(id)) chunks_[id / kChunk].reset(new T[kChunk]());
    chunks_[id / kChunk][id % kChunk] = value;
  }

 private:
  static constexpr size_t kChunk = 1 << 12;
  std::vector<std::unique_ptr<T[]>> chunks_;
};

}  // namespace kvflash
