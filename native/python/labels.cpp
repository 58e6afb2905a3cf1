// Bindings of labels, purges, quotas and kept blocks. `kvflash/_native.pyi` documents them.
#include "arguments.h"
#include "index/index.h"

namespace kvflash {
namespace {

constexpr size_t kStepSets = 2048;

std::optional<Id> next_step(Id from) { return from == kNone ? std::nullopt : std::optional(from); }

Chain chain_of(Keys keys) {
  Chain chain;
  chain.keys = std::move(keys);
  return chain;
}

// Calls `visit(id)` for the next sets, and gives the first of the step after.
template <typename Visit>
std::optional<Id> step_over_sets(Index& index, TextId from, Visit visit) {
  size_t count = index.labels->sets.size();
  for (TextId end = std::min(count, from + kStepSets); from < end; ++from) visit(from);
  return next_step(from < count ? from : kNone);
}

// While it lives, the selected blocks do not change tiers.
struct Purge : Resource {
  Purge(Index& index, const nb::bytes& text) : labels(index.labels), selector(view_of(text)) {
    labels->purging.push_back(selector);
  }
  ~Purge() { release(); }

  void release() override {
    if (!labels) return;
    auto& purging = labels->purging;
    purging.erase(std::find(purging.begin(), purging.end(), selector));
    labels.reset();
  }

  std::shared_ptr<Labels> labels;
  const std::string selector;
};

// While it lives, other puts find that much less room under the quotas of these labels.
struct QuotaClaim : Resource {
  QuotaClaim(Index& index, const PutTags& tags, size_t bytes)
      : labels(index.labels), set(tags.set()), pages(bytes / kPage) {
    labels->sets.retain(set);
    labels->account(set, {0, 0, 0, 0, pages});
  }
  ~QuotaClaim() { release(); }

  void release() override {
    if (!labels) return;
    labels->account(set, {0, 0, 0, 0, -pages});
    labels->sets.release(set);
    labels.reset();
  }

  std::shared_ptr<Labels> labels;
  const TextId set;
  const int64_t pages;
};

void bind_quotas(nb::class_<Index>& type) {
  type.def("set_quota",
           [](Index& index, nb::bytes selector, int64_t limit_pages) {
             index.labels->set_quota(std::string(view_of(selector)), limit_pages);
           })
      .def("refresh_quotas",
           [](Index& index, TextId from) {
             return step_over_sets(index, from,
                                   [&](TextId id) { index.labels->refresh_quotas(id); });
           })
      .def("fill_quotas", [](Index& index, Id from) { return next_step(index.fill_quotas(from)); })
      .def("start_quotas",
           [](Index& index) {
             for (auto& [selector, quota] : index.labels->quotas) quota->filling = false;
           })
      .def("quota_usage",
           [](Index& index, nb::bytes selector) {
             auto& quotas = index.labels->quotas;
             auto found = quotas.find(std::string(view_of(selector)));
             return found == quotas.end() ? 0 : found->second->usage.pages * kPage;
           })
      .def("enforce_quotas",
           [](Index& index, const PutTags& tags, size_t new_bytes, size_t most) {
             Keys evicted;
             bool more = false;
             for (auto& quota : index.labels->sets[tags.set()].quotas)
               more |= index.enforce(*quota, new_bytes / kPage, most, evicted);
             return std::pair(chain_of(std::move(evicted)), more);
           })
      .def("enforce_quota", [](Index& index, nb::bytes selector, size_t most) {
        Keys evicted;
        auto found = index.labels->quotas.find(std::string(view_of(selector)));
        bool more =
            found != index.labels->quotas.end() && index.enforce(*found->second, 0, most, evicted);
        return std::pair(chain_of(std::move(evicted)), more);
      });
}

}  // namespace

void bind_labels(nb::module_& module, nb::class_<Index>& type) {
  nb::class_<PutTags>(module, "Tags")
      .def("__init__",
           [](PutTags* self, Index& index, nb::bytes set, const std::vector<nb::bytes>& names,
              bool internal) {
             std::vector<std::string_view> views;
             for (const nb::bytes& name : names) views.push_back(view_of(name));
             (new (self) PutTags(index.labels, view_of(set), views))->internal = internal;
           });
  nb::class_<Purge, Resource>(module, "Purge").def(nb::init<Index&, nb::bytes>());
  nb::class_<QuotaClaim, Resource>(module, "QuotaClaim")
      .def(nb::init<Index&, const PutTags&, size_t>());

  type.def_prop_ro("label_set_count", [](Index& index) { return index.labels->sets.count(); })
      .def("usage",
           [](Index& index, TextId from) {
             nb::list rows;
             auto next = step_over_sets(index, from, [&](TextId id) {
               if (Texts::Item& set = index.labels->sets[id]; set.usage.blocks)
                 rows.append(nb::make_tuple(bytes_of(set.text), set.usage.blocks, set.usage.bytes));
             });
             return std::pair(rows, next);
           })
      .def("internal_records",
           [](Index& index) {
             nb::list rows;
             for (auto& [record, name] : index.internal_records())
               rows.append(nb::make_tuple(record.drive, to_bytes(record.key), bytes_of(name)));
             return rows;
           })
      .def("purge",
           [](Index& index, const Purge& purge, int drive, Id from, size_t most) {
             Keys removed;
             Id next = index.purge(purge.selector, drive, from, most, removed);
             return std::pair(chain_of(std::move(removed)), next_step(next));
           })
      .def("keep",
           [](Index& index, const Chain& chain, uint64_t until_ns) {
             for (const Key& key : chain.keys) index.keep(key, until_ns);
           })
      .def("count_unkept",
           [](Index& index, const Chain& chain) {
             auto unkept = [&](const Key& key) { return !index.is_kept(key); };
             return std::count_if(chain.keys.begin(), chain.keys.end(), unkept);
           })
      .def("end_keeps", &Index::end_keeps)
      .def_prop_ro("keep_count", &Index::keep_count);
  bind_quotas(type);
}

}  // namespace kvflash
