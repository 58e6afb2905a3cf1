// What a process measures of its own calls. Every call needs the GIL, so nothing here is atomic.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>

namespace kvflash {

// The clock of Python's `time.monotonic_ns`.
inline uint64_t monotonic_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A bucket counts the values up to its bound, and the last one all others.
template <const auto& kBounds>
struct Histogram {
  void add(uint64_t value) {
    ++counts[std::lower_bound(std::begin(kBounds), std::end(kBounds), value) - kBounds];
    sum += value;
  }

  std::array<uint64_t, std::size(kBounds) + 1> counts{};
  uint64_t sum = 0;
};

inline constexpr uint64_t kLatencyBoundsNs[] = {
    10'000,      25'000,      50'000,        100'000,       250'000,       500'000,   1'000'000,
    2'500'000,   5'000'000,   10'000'000,    25'000'000,    50'000'000,    100'000'000,
    250'000'000, 500'000'000, 1'000'000'000, 2'500'000'000, 5'000'000'000, 10'000'000'000};
inline constexpr uint64_t kAgeBoundsS[] = {
    1, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14400, 28800, 86400, 259200, 604800};

using Latencies = Histogram<kLatencyBoundsNs>;

// Why a block was not stored. `kvflash/core/stats.py` has their names and meanings.
enum class DropCause : uint8_t {
  kFailed, kNoRoom, kQuota, kPolicy, kWriteBudget, kSlowDrive, kInvalid, kCount
};

// Only 64-bit counts, so that meters are added and subtracted as arrays.
struct Meter {
  uint64_t looked_up_blocks = 0, found_blocks = 0;
  uint64_t ram_hits = 0, flash_hits = 0, misses = 0, read_bytes = 0;
  uint64_t stored_blocks = 0, duplicate_blocks = 0, dropped_blocks = 0, put_bytes = 0;
  uint64_t loaded_tokens = 0;
  std::array<uint64_t, size_t(DropCause::kCount)> drop_causes{};
  Latencies lookups, reads, writes, flushes;
  Histogram<kAgeBoundsS> hit_ages;
};

// Seconds in one byte, to within 7%: a float's exponent and three bits. Under a second is 0.
inline uint8_t pack_age(uint64_t ns) {
  if (ns < 1'000'000'000) return 0;
  float seconds = std::min(ns / 1'000'000'000, uint64_t(1) << 30);
  uint32_t bits;
  memcpy(&bits, &seconds, sizeof bits);
  return (bits >> 20) - (127 << 3) + 1;
}

inline uint32_t unpack_age_s(uint8_t age) {
  if (!age) return 0;
  uint32_t bits = (age - 1 + (127 << 3)) << 20 | 1 << 19;
  float seconds;
  memcpy(&seconds, &bits, sizeof seconds);
  return seconds;
}

}  // namespace kvflash
