// Adds bytes to their transfer's checksum, in whichever order operations end.
#pragma once

#include <algorithm>

#include "io/batch.h"
#include "codec/crc32c.h"

namespace kvflash {

class Checksummer {
 public:
  ~Checksummer() { fold(); }

  // The bytes at `at` in the transfer are `from`. They also go to `to`, if given, and the mirror.
  void pass(Transfer* transfer, size_t at, const char* from, char* to, size_t size) {
    if (transfer != transfer_ || at != end_) {
      fold();
      transfer_ = transfer;
      crc_ = at ? 0 : transfer->seed;
    }
    end_ = at + size;
    char* mirror = transfer->mirror ? transfer->mirror->data + at : nullptr;
    size_t chunk = to || mirror ? kChunkBytes : size;
    for (size_t done = 0; done < size; done += chunk) {
      size_t step = std::min(chunk, size - done);
      const char* bytes = from + done;
      // What is checksummed is a copy, where there is one: it cannot change under the checksum.
      if (to) bytes = static_cast<char*>(memcpy(to + done, bytes, step));
      if (mirror) bytes = static_cast<char*>(memcpy(mirror + done, bytes, step));
      if (transfer->checksummed) crc_ = crc_update(crc_, bytes, step);
    }
  }

 private:
  // Copying and checksumming alternate at this size, so the bytes are still in the CPU's cache.
  static constexpr size_t kChunkBytes = 64 << 10;

  void fold() {
    if (transfer_ && transfer_->checksummed)
      transfer_->sum ^= crc_shift(crc_, transfer_->size - end_);
  }

  Transfer* transfer_ = nullptr;
  size_t end_ = 0;
  uint32_t crc_ = 0;
};

}  // namespace kvflash
