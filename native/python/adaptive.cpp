// Bindings of the adaptive policy. `kvflash/_native.pyi` documents them.
#include "adaptive/policy.h"
#include "arguments.h"
#include "index/index.h"

namespace kvflash {
namespace {

using namespace nb::literals;

class Adaptive {
 public:
  explicit Adaptive(size_t fewest_ghosts)
      : policy_(std::make_unique<adaptive::Policy>(fewest_ghosts)) {}
  ~Adaptive() {
    std::optional<ReleasedGil> released;
    if (policy_->known_count() > (1 << 16)) released.emplace();
    policy_.reset();
  }
  adaptive::Policy* operator->() const { return policy_.get(); }

  // The blocks of one chain were used a nanosecond apart. Counting chains gives ages that do not
  // depend on the clock's speed, or on how long the store was closed.
  void restore(Index& index) {
    uint64_t last_ns = 0;
    auto starts_chain = [&](const Record& record) {
      return record.used_ns != std::exchange(last_ns, record.used_ns) + 1;
    };
    size_t chains = 0;
    index.visit_unmarked([&](const Record& each) { return chains += starts_chain(each), true; });
    last_ns = 0;
    index.visit_unmarked([&](const Record& record) {
      policy_->restore(record.key, chains -= starts_chain(record));
      return true;
    });
  }

  void follow(Index& index) {
    if (!index.journal || index.journal->empty()) return;
    auto journal = std::exchange(*index.journal, {});
    Keys keys;
    for (auto each = journal.begin(); each != journal.end(); keys.clear()) {
      Change change = each->first;
      for (; each != journal.end() && each->first == change; ++each) keys.push_back(each->second);
      if (change == Change::kAdded || change == Change::kRevived) policy_->created(keys);
      if (change == Change::kTouched) policy_->touched(keys, now_s_);
      if (change == Change::kEvictable || change == Change::kRemoved) policy_->removed(keys);
    }
  }

  void touch_in(Index& index, const Chain& chain, uint64_t now_ns) {
    now_s_ = now_ns * 1e-9;
    index.touch(chain.keys, now_ns, true);
    follow(index);
    policy_->touched(chain.keys, now_s_);
  }

  size_t admit_to(Index& index, const Chain& chain, uint64_t capacity_bytes, uint64_t now_ns) {
    now_s_ = now_ns * 1e-9;
    follow(index);
    double blocks_per_page = (index.unmarked_count + 1.0) / (index.kept_pages + 1.0);
    return policy_->admit(chain.keys, capacity_bytes / kPage * blocks_per_page, now_s_);
  }

 private:
  std::unique_ptr<adaptive::Policy> policy_;
  double now_s_ = 0;
};

}  // namespace

void bind_adaptive(nb::module_& module) {
  nb::class_<Adaptive> type(module, "Adaptive");
  type.attr("SAVED_BYTES") = adaptive::Hazards::kSavedBytes;
  type.def(nb::init<size_t>(), "fewest_ghosts"_a = adaptive::Policy::kFewestGhosts)
      .def_prop_ro("held_count", [](Adaptive& self) { return self->held_count(); })
      .def_prop_ro("known_count", [](Adaptive& self) { return self->known_count(); })
      .def_prop_ro("fit_count", [](Adaptive& self) { return self->hazards.fit_count(); })
      .def("admit",
           [](Adaptive& self, const Chain& chain, size_t capacity_blocks, double now_s) {
             return self->admit(chain.keys, capacity_blocks, now_s);
           })
      .def("created", [](Adaptive& self, const Chain& chain) { self->created(chain.keys); })
      .def("touched",
           [](Adaptive& self, const Chain& chain, double now_s) {
             self->touched(chain.keys, now_s);
           })
      .def("removed", [](Adaptive& self, const Chain& chain) { self->removed(chain.keys); })
      .def("victims",
           [](Adaptive& self, size_t count) {
             nb::list keys;
             for (const Key& key : self->victims(count)) keys.append(to_bytes(key));
             return keys;
           })
      .def("lifetime_classes",
           [](Adaptive& self, const Chain& chain, size_t start) {
             return self->lifetime_classes(chain.keys, start);
           })
      .def("save", [](Adaptive& self) { return bytes_of(self->hazards.save()); })
      .def("load",
           [](Adaptive& self, nb::bytes saved) { return self->hazards.load(view_of(saved)); })
      .def("restore", &Adaptive::restore, nb::call_guard<ReleasedGil>())
      .def("follow", &Adaptive::follow)
      .def("touch_in", &Adaptive::touch_in)
      .def("admit_to", &Adaptive::admit_to);
}

}  // namespace kvflash
