#include "index/labels.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace kvflash {
namespace {

struct Label {
  std::string_view name, bytes;  // The second is all of its packed form.
  bool absent = false;
};

// Takes the first label off `text`. False at its end, or if it is cut short.
bool take_label(std::string_view& text, Label& label) {
  size_t name_size = text.empty() ? 0 : uint8_t(text[0]);
  if (text.size() < name_size + 3) return false;
  uint16_t value_size;
  memcpy(&value_size, text.data() + 1 + name_size, sizeof value_size);
  size_t size = name_size + 3 + (value_size == kAbsent ? 0 : value_size);
  if (text.size() < size) return false;
  label = {text.substr(1, name_size), text.substr(0, size), value_size == kAbsent};
  text.remove_prefix(size);
  return true;
}

}  // namespace

bool is_label_set(std::string_view text) {
  if (text.size() > kMaxLabelBytes) return false;
  for (Label label, last; take_label(text, label); last = label)
    if (label.absent || label.name <= last.name) return false;
  return text.empty();
}

bool selects(std::string_view selector, std::string_view set) {
  Label wanted, own;
  bool more = take_label(set, own);
  while (take_label(selector, wanted)) {
    while (more && own.name < wanted.name) more = take_label(set, own);
    bool has = more && own.name == wanted.name;
    if (wanted.absent ? has : !has || own.bytes != wanted.bytes) return false;
  }
  return true;
}

void Usage::add(const Usage& change) {
  blocks += change.blocks, bytes += change.bytes;
  pages += change.pages, pinned_pages += change.pinned_pages;
  arriving_pages += change.arriving_pages;
}

Texts::Shard& Texts::shard_of(std::string_view text) {
  shards_.resize(256);
  return shards_[std::hash<std::string_view>{}(text) >> 56];
}

TextId Texts::intern(std::string_view text) {
  static std::atomic<uint64_t> serials;
  if (text.empty()) return 0;
  Shard& shard = shard_of(text);
  if (auto found = shard.find(text); found != shard.end())
    return retain(found->second), found->second;
  if (free_.empty()) free_.push_back(items_.size()), items_.emplace_back();
  TextId id = free_.back();
  free_.pop_back();
  items_[id] = {std::string(text), ++serials, 1, {}, {}};
  shard.emplace(items_[id].text, id);
  return id;
}

void Texts::release(TextId id) {
  if (!id || --items_[id].references) return;
  shard_of(items_[id].text).erase(items_[id].text);
  Item freed;
  std::swap(items_[id], freed);
  free_.push_back(id);
}

Tag Labels::make_tag(std::string_view set, std::string_view prefix, std::string_view tail) {
  Tag tag{sets.intern(set), {prefixes.intern(prefix), uint8_t(tail.size()), {}}};
  tail.copy(tag.name.tail, kNameTailBytes);
  if (!quotas.empty() && sets[tag.labels].references == 1) refresh_quotas(tag.labels);
  return tag;
}

std::string Labels::text_of(const Name& name) {
  return prefixes[name.prefix].text + std::string(name.tail, name.tail_size);
}

void Labels::account(TextId set, const Usage& change) {
  sets[set].usage.add(change);
  for (auto& quota : sets[set].quotas) quota->usage.add(change);
}

void Labels::set_quota(const std::string& selector, int64_t limit_pages) {
  std::shared_ptr<Quota> quota = quotas[selector];
  if (!quota) {
    quota = quotas[selector] = std::make_shared<Quota>();
    quota->selector = selector;
    std::string_view rest = selector, anchor;
    for (Label label; take_label(rest, label);)
      if (!label.absent && (anchor.empty() || anchored_.count(anchor))) anchor = label.bytes;
    anchored_.emplace(quota->anchor = anchor, quota);
  }
  quota->limit_pages = limit_pages;
  if (limit_pages >= 0) return;
  quota->filling = true;  // So it is not enforced while sets still refer to it.
  auto [first, end] = anchored_.equal_range(quota->anchor);
  anchored_.erase(std::find_if(first, end, [&](auto& each) { return each.second == quota; }));
  quotas.erase(selector);
}

void Labels::refresh_quotas(TextId id) {
  Texts::Item& set = sets[id];
  if (id && !set.references) return;
  auto before = std::move(set.quotas);
  set.quotas.clear();
  std::string_view rest = set.text;
  Label label;
  do {
    for (auto [each, end] = anchored_.equal_range(label.bytes); each != end; ++each) {
      if (!selects(each->second->selector, set.text)) continue;
      set.quotas.push_back(each->second);
      if (std::find(before.begin(), before.end(), each->second) == before.end())
        each->second->usage.add(set.usage);
    }
  } while (take_label(rest, label));
}

PutTags::PutTags(std::shared_ptr<Labels> labels, std::string_view set,
                 const std::vector<std::string_view>& names)
    : labels_(std::move(labels)) {
  // A record of the store's own has its selector as its name, which may be as long as a set.
  auto too_long = [&](auto name) { return name.size() + set.size() > kMaxTagBytes; };
  if (!is_label_set(set) || std::any_of(names.begin(), names.end(), too_long))
    throw std::invalid_argument("labels or names that no directory page can hold");
  plain_ = labels_->make_tag(set, {}, {});
  for (std::string_view name : names) {
    size_t cut = name.size() - std::min(name.size(), kNameTailBytes);
    named_.push_back(labels_->make_tag({}, name.substr(0, cut), name.substr(cut)));
    named_.back().labels = plain_.labels;
  }
}

PutTags::~PutTags() {
  for (const Tag& tag : named_) labels_->prefixes.release(tag.name.prefix);
  labels_->release(plain_);
}

}  // namespace kvflash
