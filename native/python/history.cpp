// Bindings of the history of keys. `kvflash/_native.pyi` documents them.
#include "history/history.h"

#include <nanobind/stl/array.h>

#include "arguments.h"
#include "index/index.h"

namespace kvflash {

void bind_history(nb::module_& module) {
  nb::class_<Admission>(module, "Admission")
      .def(nb::init<>())
      .def("choose", [](Admission& self, const Chain& chain, const Positions& offered, double share,
                        size_t stored_blocks) {
        return self.choose(chain.keys, offered, share, stored_blocks);
      });

  nb::class_<History>(module, "History")
      .def(nb::init<>())
      .def_ro("admission", &History::admission)
      .def_ro("miss_causes", &History::miss_causes)
      .def_ro("matched_blocks", &History::matched_blocks)
      .def_ro("chain_blocks", &History::chain_blocks)
      .def_ro("expired_after_s", &History::expired_after_s)
      .def_prop_ro("looked_up_blocks", [](History& self) { return self.total.blocks; })
      .def("attach", &History::attach, nb::keep_alive<2, 1>())
      .def("set_limits", &History::set_limits)
      .def("found_blocks_at", &History::found_blocks_at)
      .def("note_lookup",
           [](History& self, const Index& index, const Chain& chain, bool is_prefix) {
             self.note_lookup(index, chain.keys, is_prefix, chain.labels);
           })
      .def("note_refused", [](History& self, const Index& index,
                              const Chain& chain) { self.note_refused(index, chain.keys); })
      .def("forget_labels",
           [](History& self, nb::bytes selector) { self.forget_labels(view_of(selector)); })
      .def("by_labels", [](History& self) {
        std::vector<std::tuple<nb::bytes, uint64_t, uint64_t>> rows;
        for (const auto& [set, each] : self.by_labels)
          rows.emplace_back(bytes_of(set), each.blocks, each.found_blocks);
        return rows;
      });
}

}  // namespace kvflash
