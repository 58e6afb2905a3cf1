#include "io/heap.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace kvflash {
namespace {

using Clock = std::chrono::steady_clock;
constexpr size_t kHugePage = 2 << 20, kRegionBytes = 32 << 20;
constexpr size_t kMaxIdleBytes = size_t(1) << 30, kLargest = size_t(1) << 46;

// Best fit over regions of whole huge pages; free neighbours within a region merge.
class Heap {
 public:
  Heap() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] { get().mutex_.unlock(); });
  }

  static Heap& get() {
    static Heap* heap = new Heap;  // Never destroyed: a hung I/O thread may outlive the statics.
    return *heap;
  }

  char* take(size_t size) {
    std::lock_guard lock(mutex_);
    auto fit = by_size_.lower_bound({size, nullptr});
    if (fit == by_size_.end()) {
      map_region(size);
      fit = by_size_.lower_bound({size, nullptr});
    }
    auto [room, start] = *fit;
    remove_free(by_start_.find(start));
    if (room > size) add_free(start + size, room - size);
    Region& region = region_of(start)->second;
    if (region.used == 0) idle_bytes_ -= region.size;
    region.used += size;
    region.changed = Clock::now();
    return start;
  }

  void give_back(char* start, size_t size, bool resident = true) {
    std::unique_lock lock(mutex_);
    auto& [base, region] = *region_of(start);
    region.used -= size;
    if (auto after = by_start_.find(start + size);
        after != by_start_.end() && start + size < base + region.size) {
      size += after->second;
      remove_free(after);
    }
    if (auto before = by_start_.lower_bound(start); start > base && before != by_start_.begin()) {
      if (--before; before->first + before->second == start) {
        start = before->first;
        size += before->second;
        remove_free(before);
      }
    }
    add_free(start, size);
    if (resident) region.changed = Clock::now(), region.trimmed = false;
    if (region.used) return;
    idle_bytes_ += region.size;
    if (idle_bytes_ <= kMaxIdleBytes) return;
    auto [address, length] = detach(region_of(start));
    lock.unlock();
    munmap(address, length);
  }

  // The system calls take milliseconds, so they are made outside the mutex.
  void trim(std::chrono::duration<double> idle) {
    std::vector<Range> regions, runs;
    {
      std::lock_guard lock(mutex_);
      auto now = Clock::now();
      for (auto next = regions_.begin(); next != regions_.end();) {
        auto region = next++;
        if (now - region->second.changed < idle) continue;
        if (!region->second.used)
          regions.push_back(detach(region));
        else if (!std::exchange(region->second.trimmed, true))
          take_long_runs(region, runs);
      }
    }
    for (auto [start, size] : regions) munmap(start, size);
    for (auto [start, size] : runs) {
      size_t lead = -reinterpret_cast<uintptr_t>(start) % kHugePage;
      madvise(start + lead, (size - lead) / kHugePage * kHugePage, MADV_DONTNEED);
      give_back(start, size, false);
    }
  }

 private:
  struct Region {
    size_t size, used;
    Clock::time_point changed;
    bool trimmed = true;
  };
  using Range = std::pair<char*, size_t>;
  using Regions = std::map<char*, Region>;

  void map_region(size_t least) {
    // Room for eight of a kind, so that no block size leaves much of a region unusable.
    size_t size = std::max(kRegionBytes, least <= kRegionBytes ? 8 * least : least);
    size = (size + kHugePage - 1) / kHugePage * kHugePage;
    void* mapped = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    char* base = static_cast<char*>(mapped) + lead;
    if (lead) munmap(mapped, lead);
    munmap(base + size, kHugePage - lead);
    madvise(base, size, MADV_HUGEPAGE);
    regions_[base] = {size, 0, Clock::now()};
    idle_bytes_ += size;
    add_free(base, size);
  }

  void take_long_runs(Regions::iterator region, std::vector<Range>& runs) {
    auto end = by_start_.lower_bound(region->first + region->second.size);
    for (auto next = by_start_.lower_bound(region->first); next != end;) {
      auto run = next++;
      if (run->second < kHugePage) continue;
      runs.push_back(*run);
      region->second.used += run->second;
      remove_free(run);
    }
  }

  Range detach(Regions::iterator region) {
    Range range{region->first, region->second.size};
    remove_free(by_start_.find(range.first));
    regions_.erase(region);
    idle_bytes_ -= range.second;
    return range;
  }

  Regions::iterator region_of(char* address) { return std::prev(regions_.upper_bound(address)); }

  void add_free(char* start, size_t size) {
    by_start_.emplace(start, size);
    by_size_.emplace(size, start);
  }

  void remove_free(std::map<char*, size_t>::iterator run) {
    by_size_.erase({run->second, run->first});
    by_start_.erase(run);
  }

  std::mutex mutex_;
  Regions regions_;
  std::map<char*, size_t> by_start_;
  std::set<std::pair<size_t, char*>> by_size_;
  size_t idle_bytes_ = 0;
};

size_t rounded(size_t size) {
  if (size > kLargest) throw std::bad_alloc();
  return std::max<size_t>(pages_of(size), 1) * kPage;
}

}  // namespace

Memory::Memory(size_t bytes) : data(Heap::get().take(rounded(bytes))), size(bytes) {}

Memory::~Memory() { Heap::get().give_back(data, rounded(size)); }

void trim_heap(double idle_s) { Heap::get().trim(std::chrono::duration<double>(idle_s)); }

}  // namespace kvflash
