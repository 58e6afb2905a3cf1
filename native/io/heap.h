// Page-aligned memory on huge pages. Freed memory is kept for a moment, because having the kernel
// map and zero it again costs more than reading it from flash. Any thread may call.
#pragma once

#include <cstddef>
#include <memory>

namespace kvflash {

constexpr size_t kPage = 4096;

constexpr size_t pages_of(size_t bytes) { return (bytes + kPage - 1) / kPage; }

// Its contents start out undefined. Throws std::bad_alloc.
class Memory {
 public:
  explicit Memory(size_t size);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  char* const data;
  const size_t size;
};

using MemoryRef = std::shared_ptr<Memory>;

// Gives the kernel back what has lain unused for that long.
void trim_heap(double idle_s);

}  // namespace kvflash
