// CRC32C on the fastest instructions that this CPU has.
//
// These functions work on the bare register: start from ~0 and invert the end result for the
// standard checksum. The register is linear, so slices summed apart combine with crc_shift and
// XOR.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvflash {

struct CrcKernel {
  const char* name;
  uint32_t (*update)(uint32_t crc, const char* data, size_t size);
};

// The kernels that this CPU can run, fastest first.
const std::vector<CrcKernel>& crc_kernels();

uint32_t crc_update(uint32_t crc, const char* data, size_t size);

// The register after `size` more zero bytes.
uint32_t crc_shift(uint32_t crc, uint64_t size);

}  // namespace kvflash
