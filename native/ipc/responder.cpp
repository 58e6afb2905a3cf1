#include "ipc/responder.h"

#include <sys/socket.h>

#include "ipc/channel.h"
#include "ipc/places.h"

namespace kvflash {
namespace {

// A Unix socket takes a reply of this size whole, or not at all.
constexpr size_t kMaxRequestBytes = 64 << 10, kMaxReplyBytes = 16 << 10;

uint64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool take_field(std::string_view& body, std::string_view& field) {
  uint32_t size;
  if (body.size() < sizeof size) return false;
  memcpy(&size, body.data(), sizeof size);
  field = body.substr(sizeof size, size);
  body.remove_prefix(sizeof size + field.size());
  return field.size() == size;
}

}  // namespace

bool Responder::answer(int fd) {
  char request[kMaxRequestBytes];
  Header header;
  if (!sockets.count(fd)) return false;
  ssize_t count = recv(fd, request, sizeof request, MSG_PEEK | MSG_DONTWAIT);
  if (count < ssize_t(sizeof header)) return false;
  memcpy(&header, request, sizeof header);
  size_t request_bytes = sizeof header + header.body_bytes;
  if (!is_lookup(header.code) || !header.id || request_bytes > size_t(count)) return false;

  std::string_view body(request + sizeof header, header.body_bytes), packed, only_prefix;
  if (!take_field(body, packed) || packed.size() % sizeof(Key)) return false;
  if ((header.code == kLocate && !take_field(body, only_prefix)) || !body.empty()) return false;
  auto* first = reinterpret_cast<const Key*>(packed.data());
  Keys keys(first, first + packed.size() / sizeof(Key));
  std::string field = look_up(header.code, keys, !only_prefix.empty()), reply;
  if (field.size() > kMaxReplyBytes) return false;

  append(reply, Header{uint32_t(sizeof(uint32_t) + field.size()), kOk, header.id});
  append(reply, uint32_t(field.size()));
  reply += field;
  ssize_t sent = send(fd, reply.data(), reply.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0) return false;
  if (size_t(sent) < reply.size()) shutdown(fd, SHUT_RDWR);
  recv(fd, request, request_bytes, MSG_DONTWAIT);
  if (header.code == kLocate) {
    index_.touch(keys, wall_clock_ns());
    for (const Key& key : keys) index_.take_age_s(key);
  }
  return true;
}

std::string Responder::look_up(uint32_t code, Keys& keys, bool only_prefix) {
  uint64_t now_ns = wall_clock_ns();
  if (ttl_ns_) {
    index_.advance(now_ns);
    for (const Key& key : keys) index_.expire(key, ttl_ns_, index_);
  }
  if (code == kMatch || only_prefix) {
    auto is_present = [&](const Key& key) { return index_.find(key); };
    keys.erase(std::find_if_not(keys.begin(), keys.end(), is_present), keys.end());
  }
  std::string field;
  if (code == kMatch) append(field, uint64_t(keys.size()));
  for (uint32_t i = 0; code != kMatch && i < keys.size(); ++i) {
    const Record* record = index_.find(keys[i]);
    if (code == kSizes)
      append(field, record ? index_.raw_size(*record) : 0);
    else if (record && !record->busy)
      append_place(field, index_, *record, i, index_.raw_size(*record),
                   unpack_age_s(record->idle_at(now_ns)));
  }
  return field;
}

}  // namespace kvflash
