// How the codec takes each kind of float apart, a group of values at a time.
//
// Only the exponents of KV compress. They become symbols of one byte, and the other bits are kept
// as they are. The loops are plain, and the compiler vectorizes them for each kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace kvflash::codec {

using In = const uint8_t* __restrict;
using Out = uint8_t* __restrict;

constexpr size_t kGroup = 256, kRow = kGroup / 8, kPackedBytes = 3 * kRow;

template <typename T>
T load(const uint8_t* from, size_t i = 0) {
  T value;
  memcpy(&value, from + i * sizeof value, sizeof value);
  return value;
}

template <typename T>
void store(uint8_t* to, size_t i, T value) {
  memcpy(to + i * sizeof value, &value, sizeof value);
}

// Eight rows of 3-bit codes become three rows of bytes, so no bit changes its SIMD lane.
inline void pack(In codes, Out packed) {
  for (size_t i = 0; i < kRow; i += 8) {
    constexpr uint64_t kLow = 0x0303030303030303, kHigh = 0x0404040404040404;
    auto row = [&](size_t n) { return load<uint64_t>(codes + n * kRow + i); };
    store(packed + i, 0, row(0) | row(1) << 3 | (row(6) & kLow) << 6);
    store(packed + kRow + i, 0, row(2) | row(3) << 3 | (row(7) & kLow) << 6);
    store(packed + 2 * kRow + i, 0,
          row(4) | row(5) << 3 | (row(6) & kHigh) << 4 | (row(7) & kHigh) << 5);
  }
}

inline void unpack(In packed, Out codes) {
  for (size_t i = 0; i < kRow; ++i) {
    uint8_t a = packed[i], b = packed[kRow + i], c = packed[2 * kRow + i];
    auto row = [&](size_t n) -> uint8_t& { return codes[n * kRow + i]; };
    row(0) = a & 7, row(1) = a >> 3 & 7;
    row(2) = b & 7, row(3) = b >> 3 & 7;
    row(4) = c & 7, row(5) = c >> 3 & 7;
    row(6) = a >> 6 | (c >> 4 & 4), row(7) = b >> 6 | (c >> 5 & 4);
  }
}

struct Bfloat16 {
  using Value = uint16_t;
  static constexpr size_t kRestBytes = kGroup;

  static uint8_t symbol(Value value) { return value >> 7; }
  static void split(In values, Out symbols, Out rest) {
    for (size_t i = 0; i < kGroup; ++i) {
      Value value = load<Value>(values, i);
      symbols[i] = symbol(value);
      rest[i] = (value >> 8 & 0x80) | (value & 0x7F);
    }
  }
  static void join(In symbols, In rest, Out values) {
    for (size_t i = 0; i < kGroup; ++i) {
      values[2 * i] = symbols[i] << 7 | (rest[i] & 0x7F);
      values[2 * i + 1] = symbols[i] >> 1 | (rest[i] & 0x80);
    }
  }
};

// The symbol is the five bits after the sign: E5M2's exponent, or E4M3's and one bit more.
struct Float8 {
  using Value = uint8_t;
  static constexpr size_t kRestBytes = kPackedBytes;

  static uint8_t symbol(Value value) { return value >> 2 & 31; }
  static void split(In values, Out symbols, Out rest) {
    uint8_t others[kGroup];
    for (size_t i = 0; i < kGroup; ++i) {
      symbols[i] = symbol(values[i]);
      others[i] = (values[i] >> 5 & 4) | (values[i] & 3);
    }
    pack(others, rest);
  }
  static void join(In symbols, In rest, Out values) {
    uint8_t others[kGroup];
    unpack(rest, others);
    for (size_t i = 0; i < kGroup; ++i)
      values[i] = (others[i] & 4) << 5 | symbols[i] << 2 | (others[i] & 3);
  }
};

// A float whose upper half is an `Upper`. The lower halves follow that one's rest.
template <typename Upper, typename Whole>
struct Doubled {
  using Value = Whole;
  using Half = typename Upper::Value;
  static constexpr size_t kRestBytes = Upper::kRestBytes + kGroup * sizeof(Half);

  static uint8_t symbol(Value value) { return Upper::symbol(value >> 8 * sizeof(Half)); }
  static void split(In values, Out symbols, Out rest) {
    uint8_t upper[kGroup * sizeof(Half)];
    for (size_t i = 0; i < kGroup; ++i) {
      store(rest + Upper::kRestBytes, i, load<Half>(values, 2 * i));
      store(upper, i, load<Half>(values, 2 * i + 1));
    }
    Upper::split(upper, symbols, rest);
  }
  static void join(In symbols, In rest, Out values) {
    uint8_t upper[kGroup * sizeof(Half)];
    Upper::join(symbols, rest, upper);
    for (size_t i = 0; i < kGroup; ++i) {
      store(values, 2 * i, load<Half>(rest + Upper::kRestBytes, i));
      store(values, 2 * i + 1, load<Half>(upper, i));
    }
  }
};

using Float16 = Doubled<Float8, uint16_t>;
using Float32 = Doubled<Bfloat16, uint32_t>;

}  // namespace kvflash::codec
