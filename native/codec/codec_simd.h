// The two steps of the codec that a compiler cannot vectorize, for each instruction set.
//
// The seven symbols from `base` on have the codes 0 to 6. Any other has kEscape, and is appended to
// the escapes. `encode` and `decode` take one group and give the new end of the escapes, of which
// they may touch a whole group's worth.
#pragma once

#include <algorithm>
#include <array>

#include "codec/codec_formats.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace kvflash::codec {

constexpr uint8_t kEscape = 7;

struct Plain {
  static uint8_t* encode(In symbols, uint8_t base, Out codes, Out escapes) {
    for (size_t i = 0; i < kGroup; ++i) {
      codes[i] = std::min<uint8_t>(symbols[i] - base, kEscape);
      *escapes = symbols[i];
      escapes += codes[i] == kEscape;
    }
    return escapes;
  }
  static const uint8_t* decode(In codes, uint8_t base, Out symbols, In escapes) {
    for (size_t i = 0; i < kGroup; ++i)
      symbols[i] = codes[i] == kEscape ? *escapes++ : codes[i] + base;
    return escapes;
  }
};

// For each mask of eight lanes, the byte shuffle that moves those lanes to the front.
inline constexpr auto kCompress = [] {
  std::array<std::array<uint8_t, 8>, 256> shuffles{};
  for (size_t mask = 0; mask < shuffles.size(); ++mask)
    for (uint8_t lane = 0, taken = 0; lane < 8; ++lane)
      if (mask >> lane & 1) shuffles[mask][taken++] = lane;
  return shuffles;
}();

#if defined(__x86_64__)
#define KVFLASH_AVX2 __attribute__((target("avx2,bmi2,popcnt")))
#define KVFLASH_AVX512 __attribute__((target("avx512bw,avx512vl,avx512vbmi2,bmi2,popcnt")))

struct Avx2 {
  KVFLASH_AVX2 static uint8_t* encode(In symbols, uint8_t base, Out codes, Out escapes) {
    const __m256i escape = _mm256_set1_epi8(kEscape), bases = _mm256_set1_epi8(base);
    for (size_t i = 0; i < kGroup; i += 32) {
      __m256i symbol = _mm256_loadu_si256((const __m256i*)(symbols + i));
      __m256i code = _mm256_min_epu8(_mm256_sub_epi8(symbol, bases), escape);
      _mm256_storeu_si256((__m256i*)(codes + i), code);
      uint32_t mask = _mm256_movemask_epi8(_mm256_cmpeq_epi8(code, escape));
      for (size_t lane = 0; lane < 32; lane += 8) {
        uint32_t part = mask >> lane & 255;
        __m128i eight = _mm_loadl_epi64((const __m128i*)(symbols + i + lane));
        __m128i shuffle = _mm_loadl_epi64((const __m128i*)kCompress[part].data());
        _mm_storel_epi64((__m128i*)escapes, _mm_shuffle_epi8(eight, shuffle));
        escapes += __builtin_popcount(part);
      }
    }
    return escapes;
  }

  KVFLASH_AVX2 static const uint8_t* decode(In codes, uint8_t base, Out symbols, In escapes) {
    const __m256i escape = _mm256_set1_epi8(kEscape), bases = _mm256_set1_epi8(base);
    for (size_t i = 0; i < kGroup; i += 32) {
      __m256i code = _mm256_loadu_si256((const __m256i*)(codes + i));
      __m256i escaped = _mm256_cmpeq_epi8(code, escape);
      uint32_t mask = _mm256_movemask_epi8(escaped);
      // In each half, minus the number of escapes up to each lane. Inverted, it indexes the last.
      __m256i sum = _mm256_add_epi8(escaped, _mm256_slli_si256(escaped, 1));
      sum = _mm256_add_epi8(sum, _mm256_slli_si256(sum, 2));
      sum = _mm256_add_epi8(sum, _mm256_slli_si256(sum, 4));
      sum = _mm256_add_epi8(sum, _mm256_slli_si256(sum, 8));
      const uint8_t* upper = escapes + __builtin_popcount(mask & 0xFFFF);
      __m256i next = _mm256_loadu2_m128i((const __m128i*)upper, (const __m128i*)escapes);
      __m256i spread = _mm256_shuffle_epi8(next, ~sum);
      __m256i symbol = _mm256_blendv_epi8(_mm256_add_epi8(code, bases), spread, escaped);
      _mm256_storeu_si256((__m256i*)(symbols + i), symbol);
      escapes += __builtin_popcount(mask);
    }
    return escapes;
  }
};

// It compresses and expands in registers, since the forms that take memory are slow on Zen 4.
struct Avx512 {
  KVFLASH_AVX512 static uint8_t* encode(In symbols, uint8_t base, Out codes, Out escapes) {
    const __m512i escape = _mm512_set1_epi8(kEscape), bases = _mm512_set1_epi8(base);
    for (size_t i = 0; i < kGroup; i += 64) {
      __m512i symbol = _mm512_loadu_si512(symbols + i);
      __m512i code = _mm512_min_epu8(_mm512_sub_epi8(symbol, bases), escape);
      __mmask64 mask = _mm512_cmpeq_epi8_mask(code, escape);
      _mm512_storeu_si512(codes + i, code);
      _mm512_storeu_si512(escapes, _mm512_mask_compress_epi8(symbol, mask, symbol));
      escapes += __builtin_popcountll(mask);
    }
    return escapes;
  }

  KVFLASH_AVX512 static const uint8_t* decode(In codes, uint8_t base, Out symbols, In escapes) {
    const __m512i escape = _mm512_set1_epi8(kEscape), bases = _mm512_set1_epi8(base);
    for (size_t i = 0; i < kGroup; i += 64) {
      __m512i code = _mm512_loadu_si512(codes + i), next = _mm512_loadu_si512(escapes);
      __mmask64 mask = _mm512_cmpeq_epi8_mask(code, escape);
      asm("" : "+v"(next));  // Or the compiler would fold the load in.
      __m512i symbol = _mm512_mask_expand_epi8(_mm512_add_epi8(code, bases), mask, next);
      _mm512_storeu_si512(symbols + i, symbol);
      escapes += __builtin_popcountll(mask);
    }
    return escapes;
  }
};

#elif defined(__aarch64__)

struct Neon {
  static uint8_t* encode(In symbols, uint8_t base, Out codes, Out escapes) {
    const uint8x16_t escape = vdupq_n_u8(kEscape), bases = vdupq_n_u8(base);
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    auto append = [&](uint8x8_t eight, uint8x8_t escaped_bits) {
      uint8x8_t shuffle = vld1_u8(kCompress[vaddv_u8(escaped_bits)].data());
      vst1_u8(escapes, vtbl1_u8(eight, shuffle));
      escapes += vaddv_u8(vcnt_u8(escaped_bits));
    };
    for (size_t i = 0; i < kGroup; i += 16) {
      uint8x16_t symbol = vld1q_u8(symbols + i), code = vminq_u8(symbol - bases, escape);
      uint8x16_t escaped_bits = vceqq_u8(code, escape) & bits;
      vst1q_u8(codes + i, code);
      append(vget_low_u8(symbol), vget_low_u8(escaped_bits));
      append(vget_high_u8(symbol), vget_high_u8(escaped_bits));
    }
    return escapes;
  }

  static const uint8_t* decode(In codes, uint8_t base, Out symbols, In escapes) {
    const uint8x16_t escape = vdupq_n_u8(kEscape), bases = vdupq_n_u8(base), zero = vdupq_n_u8(0);
    for (size_t i = 0; i < kGroup; i += 16) {
      uint8x16_t code = vld1q_u8(codes + i), escaped = vceqq_u8(code, escape);
      // Minus the number of escapes up to each lane. Inverted, it indexes the last of them.
      uint8x16_t sum = escaped + vextq_u8(zero, escaped, 15);
      sum += vextq_u8(zero, sum, 14);
      sum += vextq_u8(zero, sum, 12);
      sum += vextq_u8(zero, sum, 8);
      vst1q_u8(symbols + i, vbslq_u8(escaped, vqtbl1q_u8(vld1q_u8(escapes), ~sum), code + bases));
      escapes += uint8_t(-vgetq_lane_u8(sum, 15));
    }
    return escapes;
  }
};

#endif

}  // namespace kvflash::codec
