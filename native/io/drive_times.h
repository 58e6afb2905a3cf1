// How much a drive may be given to write and to sync, so that a read waits no longer than a goal.
//
// The goals are times, and the drive's measured speeds turn them into bytes.
#pragma once

#include <algorithm>
#include <cstddef>

namespace kvflash {

// Some drives serve no read while they empty their write cache, so a read may wait for all the
// writes since the last sync. A sync takes a fixed time, `floor_s`, and more for each byte. If it
// takes no longer for more bytes, as with a small cache, the steps grow until none is ever due.
class SyncSteps {
 public:
  // Gives the new floor, which only small syncs can raise. Before the first of those it is 0.
  double note_sync(size_t bytes, double seconds, double floor_s) {
    if (!bytes) return floor_s;  // The drive may have had nothing to do.
    if (bytes < kMinBytes) return floor_s ? std::min(seconds, floor_s * kFloorRise) : seconds;
    floor_s = std::min(floor_s, seconds);
    bytes_ = bytes_ * kKept + bytes, seconds_ = seconds_ * kKept + seconds - floor_s;
    return floor_s;
  }

  // The floor is at most a third of a step's time, and a twentieth while nobody reads. A step is
  // no larger than the recent ones together: after a trickle, the cache may have been empty.
  size_t step_bytes(bool beside_reads, double floor_s) const {
    double goal_s = beside_reads ? std::max(kReadGoalS, 2 * floor_s)
                                 : std::max(kFirstReadGoalS, 19 * floor_s);
    return std::max(kMinBytes, bytes_ * goal_s / std::max(seconds_, goal_s));
  }

  // From the end of one sync to the next, so that floors take at most a ninth of the drive's time.
  static double pause_s(double floor_s) { return 8 * floor_s; }

 private:
  static constexpr double kReadGoalS = 0.001, kFirstReadGoalS = 0.02;
  static constexpr double kKept = 0.75, kFloorRise = 1.25, kMinBytes = 1 << 20;

  // Fading sums over recent syncs, without their floors. They start as a guess of 1 GB/s.
  double bytes_ = 20e6, seconds_ = 0.02;
};

// The bytes of writes in flight while no read is. It shrinks while they take longer than the goal.
class WriteWindow {
 public:
  void note_write(size_t bytes, double seconds) {
    bytes_ = std::clamp(bytes_ + (seconds > kGoalS ? -0.5 : 0.5) * bytes, kMinBytes, kMaxBytes);
  }

  size_t bytes() const { return bytes_; }

 private:
  // The largest window also bounds the bounce buffers.
  static constexpr double kGoalS = 0.02, kMinBytes = 4 << 20, kMaxBytes = 16 << 20;

  double bytes_ = kMaxBytes;
};

}  // namespace kvflash
