// Bindings of the meter. `kvflash/_native.pyi` documents them.
#include "index/meter.h"

#include <nanobind/stl/array.h>

#include <map>

#include "arguments.h"
#include "io/transfers.h"

namespace kvflash {
namespace {

using Words = std::array<uint64_t, sizeof(Meter) / sizeof(uint64_t)>;

template <const auto& kBounds>
nb::dict describe(const Histogram<kBounds>& histogram, double units_per_s) {
  nb::list bounds, counts;
  for (uint64_t bound : kBounds) bounds.append(bound / units_per_s);
  for (uint64_t count : histogram.counts) counts.append(count);
  nb::dict fields;
  fields["bounds_s"] = bounds;
  fields["counts"] = counts;
  fields["sum_s"] = histogram.sum / units_per_s;
  return fields;
}

nb::dict histograms(const Meter& meter) {
  nb::dict all;
  all["lookup"] = describe(meter.lookups, 1e9);
  all["read"] = describe(meter.reads, 1e9);
  all["write"] = describe(meter.writes, 1e9);
  all["flush"] = describe(meter.flushes, 1e9);
  all["hit_age"] = describe(meter.hit_ages, 1);
  return all;
}

nb::dict counts(const Meter& meter) {
  nb::dict all;
  all["ram_hits"] = meter.ram_hits;
  all["flash_hits"] = meter.flash_hits;
  all["misses"] = meter.misses;
  all["read_bytes"] = meter.read_bytes;
  all["looked_up_blocks"] = meter.looked_up_blocks;
  all["found_blocks"] = meter.found_blocks;
  all["stored_blocks"] = meter.stored_blocks;
  all["duplicate_blocks"] = meter.duplicate_blocks;
  all["dropped_blocks"] = meter.dropped_blocks;
  all["put_bytes"] = meter.put_bytes;
  all["loaded_tokens"] = meter.loaded_tokens;
  return all;
}

void count_drops(Meter& meter, uint8_t cause, size_t count) {
  meter.drop_causes.at(cause) += count;
  meter.dropped_blocks += count;
}

void count_put(Meter& meter, const BorrowedBlocks& blocks, nb::bytes outcomes, uint8_t cause) {
  for (size_t i = 0; i < blocks.sizes.size(); ++i) {
    if (!blocks.sizes[i]) continue;  // A gap counts as nothing.
    auto outcome = Outcome(view_of(outcomes).at(i));
    meter.stored_blocks += outcome == Outcome::kStored;
    meter.duplicate_blocks += outcome == Outcome::kDuplicate;
    if (outcome == Outcome::kDropped) count_drops(meter, cause, 1);
    if (outcome == Outcome::kStored) meter.put_bytes += blocks.sizes[i];
  }
}

void add(Meter& meter, nb::bytes packed, int sign) {
  if (packed.size() != sizeof(Meter)) throw std::invalid_argument("not a packed meter");
  Words own, other;
  memcpy(&own, &meter, sizeof own);
  memcpy(&other, packed.data(), sizeof other);
  for (size_t i = 0; i < own.size(); ++i) own[i] += sign * other[i];
  memcpy(static_cast<void*>(&meter), &own, sizeof own);
}

void count_lookup(Meter& meter, size_t asked, size_t found) {
  meter.looked_up_blocks += asked;
  meter.found_blocks += found;
}

// Gives a chain with one key for each block that was counted.
Chain count_sizes(Meter& meter, uint64_t began_ns, Chain chain, nb::list sizes) {
  meter.lookups.add(monotonic_ns() - began_ns);
  if (!chain.blocks) {
    for (nb::handle size : sizes) count_lookup(meter, 1, !size.is_none());
    return chain;
  }
  std::map<uint32_t, size_t> chosen;  // Of each block: a key that was found, or else its first.
  for (size_t i = 0; i < std::min(chain.blocks->size(), sizes.size()); ++i) {
    size_t& at = chosen.emplace((*chain.blocks)[i], i).first->second;
    if (!sizes[i].is_none()) at = i;
  }
  Keys candidates = std::exchange(chain.keys, {});
  for (auto [block, at] : chosen) {
    count_lookup(meter, 1, !sizes[at].is_none());
    chain.keys.push_back(candidates.at(at));
  }
  return chain;
}

}  // namespace

void bind_meter(nb::module_& module) {
  nb::class_<Latencies>(module, "Latencies");
  nb::class_<Meter>(module, "Meter")
      .def(nb::init<>())
      .def_ro("looked_up_blocks", &Meter::looked_up_blocks)
      .def_ro("found_blocks", &Meter::found_blocks)
      .def_ro("reads", &Meter::reads)
      .def_ro("writes", &Meter::writes)
      .def_ro("flushes", &Meter::flushes)
      .def("counts", &counts)
      .def("count_lookup", &count_lookup)
      .def("count_misses", [](Meter& self, size_t count) { self.misses += count; })
      .def("count_drops", &count_drops)
      .def_rw("loaded_tokens", &Meter::loaded_tokens)
      .def_ro("drop_causes", &Meter::drop_causes)
      .def("count_put", &count_put)
      .def("note_match",
           [](Meter& self, uint64_t began_ns, const Chain& chain, size_t found) {
             self.lookups.add(monotonic_ns() - began_ns);
             count_lookup(self, chain.keys.size(), found);
             return found;
           })
      .def("note_sizes", &count_sizes)
      .def("histograms", &histograms)
      .def("pack", [](const Meter& self) { return nb::bytes(&self, sizeof self); })
      .def("add", &add);
}

}  // namespace kvflash
