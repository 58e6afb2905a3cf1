// The classes of blocks. A class is a flat index into an array of kind, row and column.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kvflash::adaptive {

using Class = uint8_t;

enum Kind : uint32_t { kOrdinary, kShared, kTip, kAbandoned, kRead, kKinds };
constexpr uint32_t kRows = 5, kColumns = 8, kClasses = kKinds * kRows * kColumns;

constexpr uint32_t bit_length(uint32_t number) { return number ? 32 - __builtin_clz(number) : 0; }

constexpr Class class_at(Kind kind, uint32_t row, uint32_t column) {
  return (kind * kRows + std::min(row, kRows - 1)) * kColumns + std::min(column, kColumns - 1);
}

// Blocks of one conversation.
constexpr Class ordinary_class(uint32_t turn, uint32_t new_blocks) {
  return class_at(kOrdinary, bit_length(turn), bit_length(new_blocks));
}

// Blocks that were used more often than their conversation's turns explain.
constexpr Class shared_class(uint32_t turn, uint32_t uses) {
  return class_at(kShared, bit_length(turn), bit_length(uses - turn - 1));
}

// A chain's last block, which the next turn replaces if the prompt ended inside it.
constexpr Class tip_class(uint32_t turn, uint32_t new_blocks) {
  return class_at(kTip, bit_length(turn), bit_length(new_blocks));
}

// The rest of a chain of this length, after a later request kept only its head.
constexpr Class abandoned_class(uint32_t kept_blocks, uint32_t length) {
  return class_at(kAbandoned, kept_blocks == length - 1 ? 0 : 1 + (2 * kept_blocks >= length), 0);
}

// Blocks of a request that has not put its chain yet, and perhaps never will.
constexpr Class read_class(uint32_t uses) { return class_at(kRead, 0, bit_length(uses)); }

// Blocks that came without a chain. No others land here, as a first turn has new blocks.
constexpr Class kUnchained = ordinary_class(0, 0);

}  // namespace kvflash::adaptive
