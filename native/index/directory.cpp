#include "index/directory.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "index/labels.h"
#include "codec/payload.h"

namespace kvflash {
namespace {

constexpr size_t kEntriesAt = 64 - kBodyOffset, kRoom = kBodyBytes - kEntriesAt;
constexpr uint8_t kNewText = 0xFF;
enum Flags : uint8_t { kLabels = 1, kPrefix = 2, kTail = 4, kInternal = 8, kCompressed = 16 };

class Packer {
 public:
  Packer(char* at, char* end) : at_(at), end_(end) {}

  void put(const void* data, size_t size) {
    if (size > size_t(end_ - at_)) throw std::logic_error("a directory page overflows");
    at_ = std::copy_n(static_cast<const char*>(data), size, at_);
  }
  template <typename T>
  void put(T number) { put(&number, sizeof number); }

  // Equal texts are one object, so their addresses are equal too.
  void put_shared(std::string_view text) {
    auto seen = std::find(texts_.begin(), texts_.end(), text.data());
    if (seen != texts_.end()) return put<uint8_t>(seen - texts_.begin());
    texts_.push_back(text.data());
    put(kNewText), put<uint16_t>(text.size()), put(text.data(), text.size());
  }

 private:
  char *at_, *const end_;
  std::vector<const char*> texts_;
};

// After reading past the end it gives zeros and empty texts.
class Unpacker {
 public:
  explicit Unpacker(std::string_view rest) : rest_(rest) {}

  std::string_view take(size_t size) {
    if (!(valid &= size <= rest_.size())) return {};
    std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  template <typename T>
  T take() {
    T number = 0;
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string_view take_shared() {
    uint8_t number = take<uint8_t>();
    if (number == kNewText) return texts_.emplace_back(take(take<uint16_t>()));
    return (valid &= number < texts_.size()) ? texts_[number] : std::string_view();
  }

  bool valid = true;

 private:
  std::string_view rest_;
  std::vector<std::string_view> texts_;
};

}  // namespace

bool PageBudget::has(uint64_t serial) const {
  return std::find(serials_.rbegin(), serials_.rend(), serial) != serials_.rend();
}

size_t PageBudget::bytes_of(const Cost& cost) const {
  auto shared = [&](std::string_view text, uint64_t serial) -> size_t {
    return text.empty() ? 0 : has(serial) ? 1 : 3 + text.size();
  };
  size_t tail = cost.listing.name_tail.size();
  return sizeof(Entry) + 1 + shared(cost.listing.labels, cost.labels_serial) +
         shared(cost.listing.name_prefix, cost.prefix_serial) + (tail ? 1 + tail : 0) +
         (cost.listing.raw_size ? sizeof(uint32_t) : 0);
}

bool PageBudget::fits(const Cost& cost) const {
  if (!tagged_ && !cost.listing.tagged()) return entries_ < kEntriesPerPage;
  return bytes_ + bytes_of(cost) <= kRoom;
}

void PageBudget::add(const Cost& cost) {
  ++entries_;
  bytes_ += bytes_of(cost);
  tagged_ |= cost.listing.tagged();
  for (uint64_t serial : {cost.labels_serial, cost.prefix_serial})
    if (serial && !has(serial)) serials_.push_back(serial);
}

void pack_body(const std::vector<Listing>& listings, char* body) {
  Packer packer(body + kEntriesAt, body + kBodyBytes);
  for (const Listing& each : listings) packer.put(&each.entry, sizeof(Entry));
  if (std::none_of(listings.begin(), listings.end(), std::mem_fn(&Listing::tagged))) return;
  body[0] = listings.size();
  for (const Listing& each : listings) {
    packer.put<uint8_t>((each.labels.size() ? kLabels : 0) | (each.internal ? kInternal : 0) |
                        (each.name_prefix.size() ? kPrefix : 0) |
                        (each.name_tail.size() ? kTail : 0) | (each.raw_size ? kCompressed : 0));
    if (each.labels.size()) packer.put_shared(each.labels);
    if (each.name_prefix.size()) packer.put_shared(each.name_prefix);
    if (size_t size = each.name_tail.size())
      packer.put<uint8_t>(size), packer.put(each.name_tail.data(), size);
    if (each.raw_size) packer.put(each.raw_size);
  }
}

bool unpack_body(const char* body, std::vector<Listing>& listings) {
  size_t tagged_count = uint8_t(body[0]);
  Unpacker unpacker({body + kEntriesAt, kRoom});
  listings.assign(tagged_count ? tagged_count : kEntriesPerPage, {});
  for (Listing& each : listings)
    unpacker.take(sizeof(Entry)).copy(reinterpret_cast<char*>(&each.entry), sizeof(Entry));
  if (!tagged_count) return true;
  // Packing these again must fit too, which it might not if a set and a prefix shared a text.
  PageBudget budget;
  auto serial = [&](std::string_view text, int kind) -> uint64_t {
    return text.empty() ? 0 : 2 * (text.data() - body) + kind;
  };
  std::string_view checked;
  for (Listing& each : listings) {
    uint8_t flags = unpacker.take<uint8_t>();
    each.internal = flags & kInternal;
    if (flags & kLabels) each.labels = unpacker.take_shared();
    if (flags & kPrefix) each.name_prefix = unpacker.take_shared();
    if (flags & kTail) each.name_tail = unpacker.take(unpacker.take<uint8_t>());
    if (flags & kCompressed) each.raw_size = unpacker.take<uint32_t>();
    PageBudget::Cost cost{each, serial(each.labels, 0), serial(each.name_prefix, 1)};
    if (flags >= 2 * kCompressed || each.name_tail.size() > kNameTailBytes || !budget.fits(cost) ||
        (flags & kCompressed && !saves_a_page(each.entry.size, each.raw_size)) ||
        (each.name_prefix.size() && each.name_tail.empty()) ||
        (each.labels != checked && !is_label_set(each.labels)))
      return false;
    checked = each.labels;
    budget.add(cost);
  }
  return unpacker.valid;
}

}  // namespace kvflash
