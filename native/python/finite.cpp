// The scan for NaN and infinity. `kvflash/core/finite.py` has each dtype's bit pattern.
#include <cstring>

#include "arguments.h"

namespace kvflash {
namespace {

// With no early exit and no branch, so that the compiler vectorizes it.
template <typename Word>
__attribute__((always_inline)) inline bool scan(const char* data, size_t size, Word mask,
                                                Word pattern) {
  Word found = 0;
  for (size_t i = 0; i < size / sizeof(Word); ++i) {
    Word word;
    memcpy(&word, data + i * sizeof word, sizeof word);
    found |= Word(word & mask) == pattern ? Word(-1) : Word(0);
  }
  return found;
}

#ifdef __x86_64__
template <typename Word>
__attribute__((target("avx2"))) bool scan_avx2(const char* data, size_t size, Word mask,
                                               Word pattern) {
  return scan(data, size, mask, pattern);
}
#endif

template <typename Word>
bool has_pattern(const View& view, Word mask, Word pattern) {
  if (view.size() % sizeof(Word))
    throw std::invalid_argument("a buffer of " + std::to_string(view.size()) +
                                " bytes does not hold whole values of " +
                                std::to_string(sizeof(Word)) + " bytes");
  std::optional<ReleasedGil> released;
  if (view.size() >= (1 << 20)) released.emplace();
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return scan_avx2(view.data(), view.size(), mask, pattern);
#endif
  return scan(view.data(), view.size(), mask, pattern);
}

}  // namespace

void bind_finite(nb::module_& module) {
  module.def("has_bit_pattern", [](nb::handle data, size_t width, uint64_t mask, uint64_t pattern,
                                   nb::handle to_buffer) {
    View view(PyObject_CheckBuffer(data.ptr()) ? nb::borrow(data) : to_buffer(data, "a buffer"));
    switch (width) {
      case 1: return has_pattern<uint8_t>(view, mask, pattern);
      case 2: return has_pattern<uint16_t>(view, mask, pattern);
      case 4: return has_pattern<uint32_t>(view, mask, pattern);
      case 8: return has_pattern<uint64_t>(view, mask, pattern);
      default: throw std::invalid_argument("a value has 1, 2, 4 or 8 bytes");
    }
  });
}

}  // namespace kvflash
