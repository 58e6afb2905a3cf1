// The module, with the bindings of memory, checksums and queues. `kvflash/_native.pyi` documents
// it.
#include <fcntl.h>
#include <sys/stat.h>

#include <cstring>
#include <system_error>

#include "arguments.h"
#include "codec/crc32c.h"
#include "io/queue.h"
#include "io/transfers.h"

namespace kvflash {
namespace {

using namespace nb::literals;
using QueueRef = std::shared_ptr<Queue>;
using WithoutGil = nb::call_guard<ReleasedGil>;

// Unchecked I/O for metadata, packed in memory of its own, so that it can be abandoned.
struct RawIo : Pending {
  RawIo(const QueueRef& queue, Action action, const std::vector<uint64_t>& offsets, size_t size)
      : memory(std::make_shared<Memory>(offsets.size() * size)) {
    for (size_t i = 0; i < offsets.size(); ++i) {
      batch->add(nullptr, memory, i * size, size);
      batch->route(queue, action, offsets[i], size);
    }
  }

  const MemoryRef memory;
};

// Work of another Python thread, to be waited for like I/O.
struct Completion : Pending {
  Completion() { batch->defer(); }
};

// Asks no server, so it returns even if a network or FUSE file system hangs.
struct statx cached_status(int fd, unsigned fields) {
  struct statx status {};
  if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, fields, &status)) status.stx_mask = 0;
  return status;
}

void bind_files(nb::module_& module) {
  module.def("linked_size", [](int fd) -> std::optional<uint64_t> {
    constexpr unsigned fields = STATX_NLINK | STATX_SIZE;
    struct statx status = cached_status(fd, fields);
    if ((status.stx_mask & fields) != fields) return std::nullopt;
    return status.stx_nlink ? status.stx_size : 0;
  });
  module.def("direct_io_alignment", [](int fd) -> std::optional<uint32_t> {
    // STATX_DIOALIGN and its two fields, by number: wheels are built on headers before Linux 6.1.
    constexpr unsigned field = 0x2000, offset = 0x98;
    struct statx status = cached_status(fd, field);
    if (!(status.stx_mask & field)) return std::nullopt;
    uint32_t alignments[2];
    memcpy(alignments, reinterpret_cast<char*>(&status) + offset, sizeof alignments);
    return std::max(alignments[0], alignments[1]);
  });
}

void bind_checksums(nb::module_& module) {
  module.def("crc_kernels", [] {
    std::vector<std::string> names;
    for (const CrcKernel& kernel : crc_kernels()) names.push_back(kernel.name);
    return names;
  });
  module.def(
      "crc32c",
      [](nb::handle data, size_t kernel) {
        View view(data);
        return ~crc_kernels().at(kernel).update(~0u, view.data(), view.size());
      },
      "data"_a, "kernel"_a = 0);
  module.def("page_checksums", [](nb::handle pages, size_t skip) {
    View view(pages);
    std::vector<uint32_t> sums;
    for (size_t at = 0; at + kPage <= view.size() && skip < kPage; at += kPage)
      sums.push_back(~crc_update(~0u, view.data() + at + skip, kPage - skip));
    return nb::bytes(sums.data(), sums.size() * sizeof(uint32_t));
  });
}

void bind_io(nb::module_& module) {
  nb::class_<Notifier>(module, "Notifier")
      .def(nb::new_([] { return std::make_shared<Notifier>(); }))
      .def("fileno", &Notifier::fd)
      .def("post", &Notifier::post)
      .def("drain", &Notifier::drain);

  nb::class_<Pending, Resource>(module, "Pending")
      .def("submit", [](Pending& self) { self.batch->submit(); })
      .def("cancel", &Pending::cancel)
      .def("wait", [](Pending& self, double timeout_s) { return self.batch->wait(timeout_s); },
           WithoutGil())
      .def("notify",
           [](Pending& self, Notifier& notifier, uint64_t token) {
             return self.batch->notify(notifier.shared_from_this(), token);
           })
      .def_prop_ro("settled", [](Pending& self) { return self.batch->settled(); })
      .def_prop_ro("error", [](Pending& self) { return self.batch->error(); })
      .def_prop_ro("began_s", [](Pending& self) { return self.batch->began_s.load(); })
      .def_prop_ro("ended_s", [](Pending& self) { return self.batch->ended_s.load(); })
      .def_prop_ro("nbytes", [](Pending& self) { return self.batch->bytes; });

  nb::class_<Completion, Pending>(module, "Completion")
      .def(nb::init<>())
      .def("resolve", [](Completion& self, bool ok) { self.batch->resolve(ok ? 0 : EIO); });

  nb::class_<RawIo, Pending>(module, "RawIo")
      .def_prop_ro("data", [](RawIo& self) { return to_memoryview(self.memory); })
      .def_prop_ro("errors", [](RawIo& self) {
        std::vector<int> errors;
        for (Transfer& transfer : self.batch->transfers) errors.push_back(transfer.error);
        return errors;
      });

  nb::class_<Queue>(module, "Queue")
      .def(nb::new_([](int fd, double deadline_s) {
        return std::make_shared<Queue>(fd, deadline_s);
      }))
      .def("start_rings", &Queue::start_rings)
      .def("start_threads", &Queue::start_threads)
      .def("close", &Queue::close, WithoutGil())
      .def("close_descriptors", &Queue::close_descriptors)
      .def("skip_step_syncs", &Queue::skip_step_syncs)
      .def("share_activity", &Queue::share_activity)
      .def("take_down", &Queue::take_down)
      .def_prop_ro("failure", &Queue::failure)
      .def_prop_ro("totals", &Queue::totals)
      .def_prop_ro("read_lately", &Queue::read_lately)
      .def_prop_ro("unsynced_bytes", &Queue::unsynced_bytes)
      .def("read",
           [](QueueRef self, const std::vector<uint64_t>& offsets, size_t size) {
             return new RawIo(self, Action::kRead, offsets, size);
           })
      .def("write",
           [](QueueRef self, const std::vector<uint64_t>& offsets, nb::handle data) {
             View view(data);
             size_t size = view.size() / std::max<size_t>(offsets.size(), 1);
             auto* io = new RawIo(self, Action::kWrite, offsets, size);
             memcpy(io->memory->data, view.data(), io->memory->size);
             return io;
           })
      .def("sync", [](QueueRef self) {
        auto* pending = new Pending;
        pending->batch->add_sync(self);
        return pending;
      });
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace
}  // namespace kvflash

NB_MODULE(_native, module) {
  using namespace kvflash;
  nb::set_leak_warnings(false);  // Callers may hold buffers until the interpreter ends.
  nb::register_exception_translator(translate);
  module.attr("HAS_URING") = Queue::kHasRings;
  module.attr("BODY_BYTES") = kBodyBytes;
  module.attr("STREAMS") = kStreams;
  module.def("allocate", [](size_t size) {
    auto memory = std::make_shared<Memory>(size);
    {
      std::optional<ReleasedGil> released;
      if (size > (8 << 20)) released.emplace();
      memset(memory->data, 0, size);
    }
    return to_memoryview(std::move(memory));
  });
  module.def("trim_heap", trim_heap, WithoutGil());
  bind_arguments(module);
  bind_meter(module);
  bind_calls(module);
  bind_checksums(module);
  bind_codec(module);
  bind_files(module);
  bind_finite(module);
  bind_io(module);
  bind_index(module);
  bind_adaptive(module);
  bind_history(module);
  bind_allocator(module);
  bind_sharing(module);
}
