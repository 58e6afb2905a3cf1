// Bindings of what a server and its clients need. `kvflash/_native.pyi` documents them.
#include <sys/epoll.h>

#include "arguments.h"
#include "ipc/channel.h"
#include "ipc/places.h"
#include "ipc/responder.h"

namespace kvflash {
namespace {

using namespace nb::literals;
using Queues = std::vector<std::shared_ptr<Queue>>;

struct Reply : Pending {
  const std::shared_ptr<Message> message = std::make_shared<Message>();
};

// A channel with the queues of the drives that came with it.
struct Connection : Channel {
  using Channel::Channel;
  Queues queues;
};

// The name follows.
struct PackedEvent {
  Key key;
  uint32_t size;  // 0 if the block has left.
  uint32_t name_bytes;
};

nb::bytes take_packed(Watcher& watcher, size_t most) {
  std::string packed;
  for (const BlockEvent& each : watcher.take(most)) {
    PackedEvent event{each.key, each.stored ? each.size : 0, uint32_t(each.name.size())};
    packed.append(reinterpret_cast<char*>(&event), sizeof event).append(each.name);
  }
  return bytes_of(packed);
}

void apply_events(Index& index, nb::bytes events, uint64_t now_ns) {
  for (std::string_view rest = view_of(events); rest.size() >= sizeof(PackedEvent);) {
    PackedEvent event;
    memcpy(&event, rest.data(), sizeof event);
    std::string name(rest.substr(sizeof event, event.name_bytes));
    rest.remove_prefix(sizeof event + name.size());
    if (event.size)
      index.mirror(event.key, event.size, name, now_ns);
    else
      index.remove(event.key);
  }
}

nb::bytes locate(Index& index, const Chain& chain, const std::optional<Positions>& positions) {
  std::string places;
  for (size_t i = 0; i < (positions ? positions->size() : chain.keys.size()); ++i) {
    uint32_t position = positions ? (*positions)[i] : i;
    const Record* record = index.find(chain.keys.at(position));
    if (record && !record->busy)
      append_place(places, index, *record, position, index.raw_size(*record),
                   index.take_age_s(record->key));
  }
  return bytes_of(places);
}

std::pair<Positions, size_t> collect(const PlacedIo& read, nb::list results, Meter& meter) {
  if (!read.batch->settled()) throw std::logic_error("a read is collected after it has settled");
  Positions failed;
  size_t hit_bytes = 0;
  for (auto [place, transfer] : read.parts) {
    if (!transfer->gave(place.crc)) {
      failed.push_back(place.position);
      continue;
    }
    results[place.position] = transfer->memory ? to_memoryview(transfer->memory) : nb::cast(true);
    hit_bytes += place.size;
    meter.hit_ages.add(place.age_s);
  }
  return {failed, hit_bytes};
}

nb::bytes write_results(const PlacedIo& write) {
  if (!write.batch->settled()) throw std::logic_error("a write has results once it has settled");
  std::vector<WriteResult> results;
  for (auto& part : write.parts) {
    results.push_back({part.transfer->crc(), part.transfer->error});
    part.transfer->encoded.reset();
  }
  return nb::bytes(results.data(), results.size() * sizeof(WriteResult));
}

// Returns when the time is up, or a descriptor of the level-triggered `epoll_fd` needs Python.
void answer_lookups(Responder& responder, int epoll_fd, double timeout_s) {
  using namespace std::chrono;
  auto until = steady_clock::now() + duration<double>(timeout_s);
  epoll_event ready[64];
  for (bool all_answered = true; all_answered;) {
    int count, timeout_ms = ceil<milliseconds>(until - steady_clock::now()).count();
    if (timeout_ms <= 0) return;
    {
      ReleasedGil released;
      count = epoll_wait(epoll_fd, ready, std::size(ready), timeout_ms);
    }
    all_answered = count > 0;
    for (int i = 0; i < count; ++i) all_answered &= responder.answer(ready[i].data.fd);
  }
}

void bind_channel(nb::module_& module) {
  nb::class_<Reply, Pending>(module, "Reply")
      .def_prop_ro("code", [](Reply& self) { return self.message->code; })
      .def_prop_ro("body", [](Reply& self) { return bytes_of(self.message->body); });

  nb::class_<PlacedIo, Pending>(module, "PlacedIo")
      .def("collect", &collect)
      .def("results", &write_results);

  nb::class_<Connection>(module, "Channel")
      .def(nb::init<int, double, double>())
      .def("add_drive",
           [](Connection& self, std::shared_ptr<Queue> queue) { self.queues.push_back(queue); },
           "queue"_a.none())
      .def("post",
           [](Connection& self, uint32_t code, nb::bytes body) { self.post(code, view_of(body)); })
      .def("post_after_io",
           [](Connection& self, uint32_t code, nb::bytes body) {
             self.check(self.queues);
             self.post(code, view_of(body));
           })
      .def("request",
           [](Connection& self, uint32_t code, nb::bytes body, bool quick) {
             auto reply = std::make_unique<Reply>();
             self.request(code, view_of(body), reply->batch, reply->message, quick);
             return reply.release();
           })
      .def(
          "read",
          [](Connection& self, const Chain& chain, std::shared_ptr<BorrowedBlocks> buffers,
             nb::bytes places, const Positions& skip) {
            return new PlacedIo(Action::kRead, self.queues, chain.keys, 0, std::move(buffers),
                                view_of(places), skip);
          },
          "chain"_a, "buffers"_a.none(), "places"_a, "skip"_a)
      .def("write",
           [](Connection& self, const Chain& chain, size_t start,
              std::shared_ptr<BorrowedBlocks> blocks, nb::bytes places) {
             return new PlacedIo(Action::kWrite, self.queues, chain.keys, start, std::move(blocks),
                                 view_of(places), {});
           })
      .def("check_drives", [](Connection& self) { self.check(self.queues); })
      .def("wait", [](Connection& self, double timeout_s) { return self.ended->wait(timeout_s); },
           nb::call_guard<ReleasedGil>())
      .def("close", [](Connection& self) { self.close(); }, nb::call_guard<ReleasedGil>())
      .def("close_descriptors", [](Connection& self) { self.close_descriptors(); })
      .def_prop_ro("failure", [](Connection& self) { return self.failure(); })
      .def_prop_ro("farewell", [](Connection& self) { return bytes_of(self.farewell()); });
}

}  // namespace

void bind_sharing(nb::module_& module) {
  module.def("locate", &locate, "index"_a, "chain"_a, "positions"_a = nb::none());
  module.def("take_packed_events", &take_packed);
  module.def("apply_packed_events", &apply_events);
  nb::class_<Responder>(module, "Responder")
      .def(nb::init<Index&, uint64_t>(), nb::keep_alive<1, 2>())
      .def("add", [](Responder& self, int fd) { self.sockets.insert(fd); })
      .def("discard", [](Responder& self, int fd) { self.sockets.erase(fd); })
      .def("answer_lookups", &answer_lookups);
  bind_channel(module);
}

}  // namespace kvflash
