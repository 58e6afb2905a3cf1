// Answers a server's lookups without waking its event loop, which would take several times as long.
//
// It only peeks at a request until it has sent the whole reply. Whatever it does not answer stays
// in the socket for Python, which can answer all of them too. Every call needs the GIL.
#pragma once

#include <unordered_set>

#include "index/index.h"

namespace kvflash {

class Responder {
 public:
  // `ttl_ns` is 0 if blocks do not expire.
  Responder(Index& index, uint64_t ttl_ns) : index_(index), ttl_ns_(ttl_ns) {}

  // False if the next message on this socket is left for Python.
  bool answer(int fd);

  // Those that are between two messages, in both directions.
  std::unordered_set<int> sockets;

 private:
  std::string look_up(uint32_t code, Keys& keys, bool only_prefix);

  Index& index_;
  const uint64_t ttl_ns_;
};

}  // namespace kvflash
