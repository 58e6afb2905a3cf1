// Compares each checksum and codec kernel with the plain one, and decodes damaged frames.
//
// It needs no Python, so it runs under a sanitizer or an emulator. Buffers have their exact sizes,
// for ASan to see any byte too many. Usage: check_kernels ROUNDS. It prints the kernels' names.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "codec/codec.h"
#include "codec/crc32c.h"

using namespace kvflash;
using Bytes = std::vector<char>;

namespace {

std::mt19937_64 draw;
size_t round_number;

void require(bool holds, const char* kernel, const char* what) {
  if (holds) return;
  fprintf(stderr, "round %zu, %s: %s\n", round_number, kernel, what);
  exit(1);
}

// Floats of any width, whose exponents spread by any amount around any value, some of them noise.
Bytes make_input() {
  size_t sizes[] = {draw() % 1500, draw() % 8192, draw() % kFrameBytes, kFrameBytes};
  Bytes bytes(sizes[draw() % 4]);
  size_t width = 1 << draw() % 3, shift = 8 * width - (width == 1 || draw() % 2 ? 6 : 9);
  size_t centre = draw(), spread = 1 + draw() % 24, noise = draw() % 3 ? 0 : draw() % 64;
  uint32_t exponent_bits = (1u << (8 * width - 1)) - (1u << shift);
  for (size_t at = 0; at < bytes.size(); at += width) {
    uint64_t random = draw();
    uint32_t value = random, exponent = centre + (random >> 32) % spread + (random >> 44) % spread;
    if (random >> 56 >= noise)
      value = (value & ~exponent_bits) | (exponent << shift & exponent_bits);
    memcpy(&bytes[at], &value, std::min(width, bytes.size() - at));
  }
  return bytes;
}

// Mostly near the ends, where the heads are, and with a length that agrees, to get past its check.
Bytes damage(Bytes frame) {
  if (draw() % 4 == 0)
    frame.resize(draw() % 2 ? draw() % frame.size() : frame.size() + draw() % 200);
  for (size_t n = draw() % 4; n && !frame.empty(); --n) {
    size_t from_end = draw() % std::min<size_t>(frame.size(), 1 << draw() % 17);
    size_t at = draw() % 4 ? frame.size() - 1 - from_end : from_end;
    if (draw() % 4) frame[at] = draw();
    else memset(&frame[at], draw() % 2 ? 255 : 0, draw() % (frame.size() - at));
  }
  if (size_t length = frame.size(); length >= 3 && draw() % 8) memcpy(frame.data(), &length, 3);
  return Bytes(frame.begin(), frame.end());
}

Bytes encode(const CodecKernel& kernel, const Bytes& input) {
  Bytes room(input.size() + kFrameHeadBytes);
  size_t length = kernel.encode(input.data(), input.size(), room.data());
  return Bytes(room.begin(), room.begin() + length);
}

}  // namespace

int main(int, char** arguments) {
  const CodecKernel& plain = codec_kernels().back();
  size_t rounds = atol(arguments[1]), codings[256] = {}, refused = 0;
  for (; round_number < rounds; ++round_number) {
    Bytes input = make_input(), frame = encode(plain, input);
    ++codings[uint8_t(frame[3])];
    uint32_t seed = draw(), crc = crc_kernels().back().update(seed, input.data(), input.size());
    for (const CrcKernel& kernel : crc_kernels())
      require(kernel.update(seed, input.data(), input.size()) == crc, kernel.name, "checksum");
    for (const CodecKernel& kernel : codec_kernels()) {
      Bytes back(input.size());
      require(encode(kernel, input) == frame, kernel.name, "another frame");
      bool valid = kernel.decode(frame.data(), frame.size(), back.data(), back.size());
      require(valid && back == input, kernel.name, "other bytes came back");
    }
    for (int i = 0; i < 8; ++i) {
      Bytes damaged = damage(frame), expected(draw() % 8 ? input.size() : draw() % kFrameRoom);
      bool valid = plain.decode(damaged.data(), damaged.size(), expected.data(), expected.size());
      refused += !valid;
      for (const CodecKernel& kernel : codec_kernels()) {
        Bytes back(expected.size());
        bool also = kernel.decode(damaged.data(), damaged.size(), back.data(), back.size());
        require(also == valid && (!valid || back == expected), kernel.name, "damaged frame");
      }
    }
  }
  require(codings[0] && codings[1] && codings[2] && codings[3] && codings[4] && refused, "all",
          "the inputs left a coding or a refusal untried");
  for (const CrcKernel& kernel : crc_kernels()) printf("checksum/%s\n", kernel.name);
  for (const CodecKernel& kernel : codec_kernels()) printf("codec/%s\n", kernel.name);
}
