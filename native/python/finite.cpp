// The scan for NaN and infinity. `kvflash/core/finite.py` has each dtype's bit pattern.
#include <algorithm>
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

// Whether a word that is a multiple of `stride` has the pattern, and so do the `run` words from
// it on or the `run` before it.
template <typename Word>
bool has_run(const View& view, Word mask, Word pattern, size_t stride, size_t run) {
  size_t count = view.size() / sizeof(Word);
  auto is_run = [&](size_t start, size_t length) {
    for (size_t i = start; i < start + length; ++i)
      if (!scan(view.data() + i * sizeof(Word), sizeof(Word), mask, pattern)) return false;
    return true;
  };
  for (size_t i = 0; i < count; i += stride)
    if (is_run(i, 1) && ((i + run <= count && is_run(i, run)) || (i >= run && is_run(i - run, run))))
      return true;
  return false;
}

// Calls `work` with the mask and the pattern as words of `width` bytes.
template <typename Work>
auto as_words(size_t width, uint64_t mask, uint64_t pattern, Work work) {
  switch (width) {
    case 1: return work(uint8_t(mask), uint8_t(pattern));
    case 2: return work(uint16_t(mask), uint16_t(pattern));
    case 4: return work(uint32_t(mask), uint32_t(pattern));
    case 8: return work(mask, pattern);
    default: throw std::invalid_argument("a value has 1, 2, 4 or 8 bytes");
  }
}

}  // namespace

void bind_finite(nb::module_& module) {
  module.def("has_bit_pattern", [](nb::handle data, size_t width, uint64_t mask, uint64_t pattern,
                                   nb::handle to_buffer) {
    View view(PyObject_CheckBuffer(data.ptr()) ? nb::borrow(data) : to_buffer(data, "a buffer"));
    return as_words(width, mask, pattern,
                    [&](auto... words) { return has_pattern(view, words...); });
  });
  module.def("count_without_run", [](nb::list buffers, size_t width, uint64_t mask,
                                     uint64_t pattern, size_t stride, size_t run) {
    std::deque<View> views;
    for (nb::handle buffer : buffers) views.emplace_back(buffer);
    ReleasedGil released;
    return as_words(width, mask, pattern, [&](auto... words) {
      auto is_spoiled = [&](const View& view) { return has_run(view, words..., stride, run); };
      return std::find_if(views.begin(), views.end(), is_spoiled) - views.begin();
    });
  });
}

}  // namespace kvflash
