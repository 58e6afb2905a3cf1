#include "codec/crc32c.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#include <arm_acle.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#endif
#endif

namespace kvflash {
namespace {

// Polynomials are bit-reversed: the top bit is x^0.
constexpr uint32_t kPolynomial = 0x82F63B78, kOne = 0x80000000;

constexpr uint32_t times_x(uint32_t a) { return (a >> 1) ^ (-(a & 1) & kPolynomial); }

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= -(a >> 31) & b;
  return product;
}

constexpr auto kSquares = [] {  // x^(2^i)
  std::array<uint32_t, 64> squares{times_x(kOne)};
  for (size_t i = 1; i < squares.size(); ++i) squares[i] = multiply(squares[i - 1], squares[i - 1]);
  return squares;
}();

constexpr uint32_t times_x_to(uint32_t a, uint64_t exponent) {
  for (; exponent; exponent &= exponent - 1) a = multiply(a, kSquares[__builtin_ctzll(exponent)]);
  return a;
}

uint32_t update_table(uint32_t crc, const char* data, size_t size) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> entries{};
    for (uint32_t i = 0; i < entries.size(); ++i) entries[i] = times_x_to(i, 8);
    return entries;
  }();
  for (size_t i = 0; i < size; ++i) crc = (crc >> 8) ^ table[uint8_t(crc ^ data[i])];
  return crc;
}

#ifdef CRC_TARGET
inline uint64_t word_at(const char* data) {
  uint64_t word;
  memcpy(&word, data, sizeof word);
  return word;
}

// The instruction takes three cycles but a new one can start in each, so three stripes run at once.
CRC_TARGET uint32_t update_instruction(uint32_t crc, const char* data, size_t size) {
  constexpr size_t kStripe = 4096;
  constexpr uint32_t kSkip = times_x_to(kOne, 8 * kStripe);
  for (; size >= 3 * kStripe; data += 3 * kStripe, size -= 3 * kStripe) {
    uint64_t a = crc, b = 0, c = 0;
    for (size_t i = 0; i < kStripe; i += 8) {
      a = CRC_WORD(a, word_at(data + i));
      b = CRC_WORD(b, word_at(data + kStripe + i));
      c = CRC_WORD(c, word_at(data + 2 * kStripe + i));
    }
    crc = multiply(kSkip, multiply(kSkip, a) ^ b) ^ c;
  }
  for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, word_at(data));
  for (; size; ++data, --size) crc = CRC_BYTE(crc, *data);
  return crc;
}
#endif

#ifdef __x86_64__
// Carry-less multiplication folds each 16-byte lane onto the one a stride further on, which
// keeps the remainder. What is left in the end is one stride of bytes with the same checksum.
#define FOLDING_KERNEL(name, features, Vector, clmul)                                            \
  __attribute__((target(features))) uint32_t name(uint32_t crc, const char* data, size_t size) { \
    constexpr size_t kWidth = sizeof(Vector), kLanes = 4, kStride = kLanes * kWidth;             \
    constexpr uint32_t kLow = times_x_to(kOne, 8 * kStride + 31);                                \
    constexpr uint32_t kHigh = times_x_to(kOne, 8 * kStride - 33);                               \
    if (size < 2 * kStride) return update_instruction(crc, data, size);                          \
    Vector factors{}, sums[kLanes], next;                                                        \
    for (size_t i = 0; i < kWidth / 8; ++i) factors[i] = i % 2 ? kHigh : kLow;                   \
    memcpy(sums, data, kStride);                                                                 \
    sums[0][0] ^= crc;                                                                           \
    for (data += kStride, size -= kStride; size >= kStride; data += kStride, size -= kStride) {  \
      _Pragma("GCC unroll 4") for (size_t i = 0; i < kLanes; ++i) {                              \
        __builtin_prefetch(data + 2048 + i * kWidth);                                            \
        memcpy(&next, data + i * kWidth, kWidth);                                                \
        sums[i] = clmul(sums[i], factors, 0x00) ^ clmul(sums[i], factors, 0x11) ^ next;          \
      }                                                                                          \
    }                                                                                            \
    char folded[kStride];                                                                        \
    memcpy(folded, sums, kStride);                                                               \
    return update_instruction(update_instruction(0, folded, kStride), data, size);               \
  }

FOLDING_KERNEL(fold_avx512, "sse4.2,avx512f,vpclmulqdq", __m512i, _mm512_clmulepi64_epi128)
FOLDING_KERNEL(fold_avx2, "sse4.2,avx2,vpclmulqdq", __m256i, _mm256_clmulepi64_epi128)

// Below this size, combining the checksums of stripes would cost what striping gains.
constexpr size_t kMinStriped = 128 << 10;

// A core fetches several streams from memory faster than one, so each lane folds its own stripe.
__attribute__((target("sse4.2,avx512f,vpclmulqdq"))) uint32_t update_avx512(uint32_t crc,
                                                                            const char* data,
                                                                            size_t size) {
  constexpr size_t kLine = 64, kLanes = 6, kAhead = 1024;
  constexpr uint32_t kLow = times_x_to(kOne, 8 * kLine + 31);
  constexpr uint32_t kHigh = times_x_to(kOne, 8 * kLine - 33);
  if (size < kMinStriped) return fold_avx512(crc, data, size);
  const size_t stripe = size / (kLanes * kLine) * kLine;
  const __m512i factors = {kLow, kHigh, kLow, kHigh, kLow, kHigh, kLow, kHigh};
  __m512i sums[kLanes], next;
  for (size_t i = 0; i < kLanes; ++i) memcpy(&sums[i], data + i * stripe, kLine);
  sums[0][0] ^= crc;
  for (size_t at = kLine; at < stripe; at += kLine) {
#pragma GCC unroll 6
    for (size_t i = 0; i < kLanes; ++i) {
      __builtin_prefetch(data + i * stripe + at + kAhead);
      memcpy(&next, data + i * stripe + at, kLine);
      sums[i] = _mm512_clmulepi64_epi128(sums[i], factors, 0x00) ^
                _mm512_clmulepi64_epi128(sums[i], factors, 0x11) ^ next;
    }
  }
  char folded[kLanes][kLine];
  memcpy(folded, sums, sizeof folded);
  uint32_t skip = times_x_to(kOne, 8 * stripe);
  crc = 0;
  for (const char* line : folded) crc = multiply(skip, crc) ^ update_instruction(0, line, kLine);
  return update_instruction(crc, data + kLanes * stripe, size - kLanes * stripe);
}

// At this width, folding is no faster than the CRC instruction, but the two use different execution
// units. So the first half of the bytes is folded while three stripes of the second are summed.
__attribute__((target("sse4.2,avx2,vpclmulqdq"))) uint32_t update_avx2(uint32_t crc,
                                                                       const char* data,
                                                                       size_t size) {
  constexpr size_t kLine = 64, kLanes = 6, kStride = 3 * kLine, kAhead = 1024;
  constexpr uint32_t kLow = times_x_to(kOne, 8 * kStride + 31);
  constexpr uint32_t kHigh = times_x_to(kOne, 8 * kStride - 33);
  if (size < kMinStriped) return fold_avx2(crc, data, size);
  const size_t stripe = (size - kStride) / (2 * kStride) * kLine;
  const __m256i factors = {kLow, kHigh, kLow, kHigh};
  __m256i sums[kLanes], next;
  memcpy(sums, data, kStride);
  sums[0][0] ^= crc;
  data += kStride;
  const char* words = data + 3 * stripe;
  uint64_t stripes[3] = {};
  for (const char* end = words; data < end; data += kStride, words += kLine) {
#pragma GCC unroll 3
    for (size_t s = 0; s < 3; ++s) {
      __builtin_prefetch(data + 3 * kAhead + s * kLine);
      __builtin_prefetch(words + kAhead + s * stripe);
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < kLine / 8; ++i) {
      if (i < kLanes) {
        memcpy(&next, data + i * sizeof next, sizeof next);
        sums[i] = _mm256_clmulepi64_epi128(sums[i], factors, 0x00) ^
                  _mm256_clmulepi64_epi128(sums[i], factors, 0x11) ^ next;
      }
#pragma GCC unroll 3
      for (size_t s = 0; s < 3; ++s)
        stripes[s] = CRC_WORD(stripes[s], word_at(words + s * stripe + 8 * i));
    }
  }
  char folded[kStride];
  memcpy(folded, sums, kStride);
  crc = update_instruction(0, folded, kStride);
  uint32_t skip = times_x_to(kOne, 8 * stripe);
  for (uint64_t sum : stripes) crc = multiply(skip, crc) ^ sum;
  return update_instruction(crc, data + 3 * stripe, size - kStride - 6 * stripe);
}
#endif

std::vector<CrcKernel> detect_kernels() {
  std::vector<CrcKernel> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("vpclmulqdq")) {
    if (__builtin_cpu_supports("avx512f")) kernels.push_back({"avx512", update_avx512});
    if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", update_avx2});
  }
  if (__builtin_cpu_supports("sse4.2")) kernels.push_back({"sse4.2", update_instruction});
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) kernels.push_back({"armv8", update_instruction});
#endif
  kernels.push_back({"table", update_table});
  return kernels;
}

}  // namespace

const std::vector<CrcKernel>& crc_kernels() {
  static const auto kernels = detect_kernels();
  return kernels;
}

uint32_t crc_update(uint32_t crc, const char* data, size_t size) {
  static const auto update = crc_kernels().front().update;
  return update(crc, data, size);
}

uint32_t crc_shift(uint32_t crc, uint64_t size) { return times_x_to(crc, 8 * size); }

}  // namespace kvflash
