// How many bytes of writes a drive may have in flight while it serves reads.
//
// A lone read should find next to nothing in front of it. But behind reads that fill the drive's
// queue, so small a window would starve the writes, and no larger one suits all drives. So there it
// grows until the reads have lost a set share of their speed, and shrinks when they lose more.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace kvflash {

class BulkShare {
 public:
  using Clock = std::chrono::steady_clock;

  // A drive's running totals, of all processes.
  struct Reads {
    uint64_t bytes, count, ns;
  };

  size_t window_bytes() const { return size_t(window_mib_) << 20; }

  // Call it when a write ends beside reads.
  void note_write(Clock::time_point now, Reads reads, bool others_wait) {
    has_kept_up_ |= !others_wait;
    std::chrono::duration<double> elapsed = now - sampled_at_;
    if (elapsed < kSample) return;
    if (elapsed > kPause) {  // The reads that come next may be of another kind.
      window_mib_ = 1, best_rate_ = 0;
    } else {
      double rate = (reads.bytes - last_.bytes) / elapsed.count();
      uint64_t count = std::max<uint64_t>(1, reads.count - last_.count);
      double latency_s = (reads.ns - last_.ns) / 1e9 / count;
      best_rate_ = std::max(best_rate_, rate);
      bool is_starved = !has_kept_up_ && rate * latency_s > kFullQueueBytes;  // By Little's law.
      bool grows = is_starved && rate > kReadShare * best_rate_;
      window_mib_ = std::clamp(window_mib_ + (grows ? 1 : -1), 1, kMaxMib);
    }
    sampled_at_ = now, last_ = reads, has_kept_up_ = false;
  }

 private:
  static constexpr double kReadShare = 0.7, kFullQueueBytes = 20 << 20;
  static constexpr int kMaxMib = 16;
  static constexpr std::chrono::milliseconds kSample{50}, kPause{1000};

  int window_mib_ = 1;
  bool has_kept_up_ = false;
  double best_rate_ = 0;  // Of the reads. They have it while the window is small.
  Clock::time_point sampled_at_{};
  Reads last_{};
};

}  // namespace kvflash
