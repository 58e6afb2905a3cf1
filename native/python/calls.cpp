// The calls that are running on a store, and what each of them holds.
//
// Ctrl-C can raise between any two lines of Python, also inside a `finally` block or an `__exit__`
// method. So the clean-up of a call is native, where nothing can interrupt it. If an
// exception bypasses `__exit__`, the `with` statement drops the only reference, which does the
// same.
#include <unordered_set>
#include <utility>

#include "arguments.h"
#include "io/transfers.h"

namespace kvflash {
namespace {

class Call;

struct Calls {
  std::unordered_set<Call*> running;
  bool closed = false;
};

class Call {
 public:
  explicit Call(std::shared_ptr<Calls> calls) : calls_(std::move(calls)) {
    calls_->running.insert(this);
  }
  Call(const Call&) = delete;
  ~Call() { end(); }

  Resource& hold(Resource& resource) {
    held_.push_back({nb::find(resource), &resource, dynamic_cast<Pending*>(&resource)});
    return resource;
  }

  void end() {
    for (Held& each : held_)
      if (each.io) each.io->cancel();
    for (Held& each : held_) {
      if (!each.io || !each.io->must_be_awaited()) continue;
      ReleasedGil released;
      while (!each.io->batch->wait(60)) continue;
    }
    calls_->running.erase(this);
    auto held = std::exchange(held_, {});
    for (auto each = held.rbegin(); each != held.rend(); ++each) each->resource->release();
  }

  // Finishes the I/O that has settled. True if other I/O is running on drives that still answer.
  bool poll() {
    bool running = false;
    for (Held& each : held_) {
      if (!each.io) continue;
      if (each.io->batch->settled())
        each.io->release();
      else
        running |= each.io->batch->running();
    }
    return running;
  }

 private:
  struct Held {
    nb::object owner;
    Resource* resource;
    Pending* io;
  };

  const std::shared_ptr<Calls> calls_;
  std::vector<Held> held_;
};

// Ends a call. A traceback's frames may keep the call itself alive, but never this.
struct Scope {
  explicit Scope(std::shared_ptr<Calls> calls) : call(std::make_shared<Call>(std::move(calls))) {}
  Scope(const Scope&) = delete;
  ~Scope() { call->end(); }

  void exit() {
    call->end();
    if (latencies) std::exchange(latencies, nullptr)->add(monotonic_ns() - began_ns);
  }

  const std::shared_ptr<Call> call;
  Latencies* latencies = nullptr;  // The store's, which outlives its calls.
  uint64_t began_ns = 0;
};

// Calls a function of Python's when it is released.
class Deferred : public Resource {
 public:
  explicit Deferred(nb::object function) : function_(std::move(function)) {}
  ~Deferred() { release(); }

  void release() override {
    if (!function_.is_valid()) return;
    nb::error_scope keep_pending_exception;
    nb::object function = std::move(function_);
    if (!nb::steal(PyObject_CallNoArgs(function.ptr())).is_valid())
      PyErr_WriteUnraisable(function.ptr());
  }
  void dismiss() { function_.reset(); }

 private:
  nb::object function_;
};

// Holds a lock of Python's.
struct Locked : Deferred {
  explicit Locked(nb::object lock) : Deferred((lock.attr("acquire")(), lock.attr("release"))) {}
};

}  // namespace

void bind_calls(nb::module_& module) {
  nb::class_<Resource>(module, "Resource")
      .def("release", &Resource::release)
      .def("__enter__", [](Resource&) {})
      .def("__exit__", [](Resource& self, nb::args) { self.release(); });

  nb::class_<Deferred, Resource>(module, "Deferred")
      .def(nb::init<nb::object>())
      .def("dismiss", &Deferred::dismiss);
  nb::class_<Locked, Resource>(module, "Locked").def(nb::init<nb::object>());

  nb::class_<Call>(module, "Call").def("hold", &Call::hold, nb::rv_policy::reference);

  nb::class_<Scope>(module, "Scope")
      .def(nb::init<std::shared_ptr<Calls>>())
      .def("__enter__", [](Scope& self) { return self.call; })
      .def("__exit__", [](Scope& self, nb::args) { self.exit(); });

  nb::class_<Calls>(module, "Calls")
      .def(nb::init<>())
      .def(
          "begin",
          [](std::shared_ptr<Calls> self, Latencies* latencies) {
            Scope* scope = self->closed ? nullptr : new Scope(self);
            if (scope && latencies) scope->latencies = latencies, scope->began_ns = monotonic_ns();
            return scope;
          },
          nb::arg("latencies").none())
      .def_rw("closed", &Calls::closed)
      .def("__len__", [](const Calls& self) { return self.running.size(); })
      .def("poll", [](Calls& self) {
        bool running = false;
        for (Call* call : self.running) running |= call->poll();
        return running;
      });
}

}  // namespace kvflash
