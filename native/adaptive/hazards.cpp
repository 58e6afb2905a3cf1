#include "hazards.h"

#include <cmath>
#include <cstring>

namespace kvflash::adaptive {
namespace {

constexpr uint64_t kFitEvery = 50;
constexpr double kCohortsPerDoubling = 8;
// How many reuses of its own it takes for a class to count as much as its parent.
constexpr double kParentReuses = 5;
constexpr double kMinHalfLife = 20'000;
// Sums stay within these, so that no arithmetic on them is slow or overflows.
constexpr double kMinSum = 1e-20, kLargestSum = 1e20;

constexpr auto kEdges = [] {
  std::array<double, kBuckets + 1> edges{0, 1};
  for (size_t i = 2; i < edges.size(); ++i) edges[i] = 1.5 * edges[i - 1];
  return edges;
}();

// It falls with age, so that the policy acts as LRU until it has data.
constexpr auto kPriorHazards = [] {
  Curve hazards{};
  for (size_t i = 0; i < kBuckets; ++i) hazards[i] = 0.2 / (kEdges[i + 1] + 30);
  return hazards;
}();

size_t bucket_of(double age) {
  return std::upper_bound(kEdges.begin() + 1, kEdges.end() - 1, age) - (kEdges.begin() + 1);
}

// For each age, the best ratio of hits to time held over all ages at which to evict.
Curve best_rates(const Curve& hazards) {
  struct Span {
    double hits, time, unused;
  };
  // The best span from a bucket takes in the later spans for as long as they raise its ratio.
  std::array<Span, kBuckets> later;
  size_t count = 0;
  Curve rates;
  for (size_t i = kBuckets; i--;) {
    double used = -std::expm1(-hazards[i] * (kEdges[i + 1] - kEdges[i]));
    Span span{used, used / hazards[i], 1 - used};
    while (count && later[count - 1].hits * span.time > span.hits * later[count - 1].time) {
      const Span& next = later[--count];
      span = {span.hits + span.unused * next.hits, span.time + span.unused * next.time,
              span.unused * next.unused};
    }
    later[count++] = span;
    rates[i] = span.hits / span.time;
  }
  return rates;
}

}  // namespace

Hazards::Hazards() : cohorts_(1) { fit(); }

void Hazards::tick(double step) {
  now_ += step;
  cohorts_.push_back({now_, now_, {}});
  if (++ticks_ % kFitEvery) return;
  count_open_waits();
  merge_cohorts();
  decay();
  fit();
  fitted_at_ = now_;
  ++fit_count_;
}

template <typename Visit>
void Hazards::visit_spent(double since, Visit visit) const {
  double from = std::max(0.0, fitted_at_ - since), to = now_ - since;
  for (size_t i = bucket_of(from); i < kBuckets && kEdges[i] < to; ++i)
    visit(i, std::max(0.0, std::min(to, kEdges[i + 1]) - std::max(from, kEdges[i])));
}

void Hazards::end(Class group, double since, double weight, bool reused) {
  if (!weight) return;
  Sums& sums = sums_[group];
  if (reused) sums.reuses[bucket_of(now_ - since)] += weight;
  visit_spent(since, [&](size_t bucket, double steps) { sums.waited[bucket] += weight * steps; });
  auto is_later = [](double time, const Cohort& cohort) { return time < cohort.start; };
  auto cohort = std::upper_bound(cohorts_.begin() + 1, cohorts_.end(), since, is_later) - 1;
  // Rounding leaves a little over or under, which would count as a wait for ever.
  if ((cohort->weights[group] -= weight) < 1e-6) cohort->weights[group] = 0;
}

void Hazards::count_open_waits() {
  for (const Cohort& cohort : cohorts_) {
    std::array<Class, kClasses> waiting;
    size_t count = 0;
    for (size_t group = 0; group < kClasses; ++group) {
      waiting[count] = group;
      count += cohort.weights[group] > 0;
    }
    visit_spent((cohort.start + cohort.end) / 2, [&](size_t bucket, double steps) {
      for (size_t i = 0; i < count; ++i)
        sums_[waiting[i]].waited[bucket] += cohort.weights[waiting[i]] * steps;
    });
  }
}

void Hazards::merge_cohorts() {
  size_t last = 0;
  double previous_start = 0;
  for (size_t i = 1; i < cohorts_.size(); ++i) {
    const Cohort& cohort = cohorts_[i];
    double age = now_ - cohort.start;
    double width = std::ldexp(1, std::ilogb(std::max(1.0, age / kCohortsPerDoubling)));
    bool is_apart = std::floor(cohort.start / width) > std::floor(previous_start / width);
    previous_start = cohort.start;
    if (is_apart) {
      if (++last != i) cohorts_[last] = cohort;
      continue;
    }
    cohorts_[last].end = cohort.end;
    for (size_t group = 0; group < kClasses; ++group)
      cohorts_[last].weights[group] += cohort.weights[group];
  }
  cohorts_.resize(last + 1);
}

void Hazards::decay() {
  Curve factors;
  for (size_t i = 0; i < kBuckets; ++i)
    factors[i] = std::exp2((fitted_at_ - now_) / std::max(kMinHalfLife, 10 * kEdges[i + 1]));
  for (Sums& sums : sums_)
    for (Curve* curve : {&sums.reuses, &sums.waited})
      for (size_t i = 0; i < kBuckets; ++i) {
        double sum = (*curve)[i] * factors[i];
        (*curve)[i] = sum < kMinSum ? 0 : sum;
      }
}

// Fits all blocks, then kinds, rows and classes. Each level is the prior of the next.
void Hazards::fit() {
  constexpr size_t kOfKind = kRows * kColumns;
  // Most waits after a read end with that request's own put, which says nothing of others.
  Curve root = shrink(total(0, kRead * kOfKind), kPriorHazards, 1);
  Curve kind{}, row{};
  for (size_t group = 0; group < kClasses; ++group) {
    if (group % kOfKind == 0) kind = shrink(total(group, kOfKind), root, kParentReuses);
    if (group % kColumns == 0) row = shrink(total(group, kColumns), kind, kParentReuses);
    curves_[group] = shrink(sums_[group], row, kParentReuses);
  }
  scored_.reset();
}

Hazards::Sums Hazards::total(size_t first, size_t count) const {
  Sums all;
  for (size_t group = first; group < first + count; ++group)
    for (size_t i = 0; i < kBuckets; ++i) {
      all.reuses[i] += sums_[group].reuses[i];
      all.waited[i] += sums_[group].waited[i];
    }
  return all;
}

// Hazards by age, drawn towards the parent's curve scaled to this class's own level.
Curve Hazards::shrink(const Sums& sums, const Curve& parent, double strength) {
  double seen = 2, expected = 2;
  for (size_t i = 0; i < kBuckets; ++i) {
    seen += sums.reuses[i];
    expected += sums.waited[i] * parent[i];
  }
  Curve hazards;
  double scale = seen / expected;
  for (size_t i = 0; i < kBuckets; ++i) {
    double prior = parent[i] * scale;
    hazards[i] = prior * (sums.reuses[i] + strength) / (prior * sums.waited[i] + strength);
  }
  return hazards;
}

const Curve& Hazards::scores_of(Class group) {
  if (!scored_[group]) curves_[group] = best_rates(curves_[group]);
  scored_[group] = true;
  return curves_[group];
}

double Hazards::score(Class group, double since) {
  return scores_of(group)[bucket_of(now_ - since)];
}

double Hazards::lifetime(Class group, double since, double threshold) {
  const Curve& scores = scores_of(group);
  size_t bucket = bucket_of(now_ - since);
  while (bucket < kBuckets && scores[bucket] > threshold) ++bucket;
  return std::max(0.0, kEdges[bucket] - (now_ - since));
}

std::string Hazards::save() const {
  std::vector<float> numbers;
  for (const Sums& sums : sums_)
    for (const Curve* curve : {&sums.reuses, &sums.waited})
      numbers.insert(numbers.end(), curve->begin(), curve->end());
  return {reinterpret_cast<const char*>(numbers.data()), kSavedBytes};
}

bool Hazards::load(std::string_view saved) {
  if (saved.size() != kSavedBytes) return false;
  std::vector<float> numbers(kSavedBytes / sizeof(float));
  memcpy(numbers.data(), saved.data(), kSavedBytes);
  auto is_possible = [](float sum) { return sum >= 0 && sum < kLargestSum; };
  if (!std::all_of(numbers.begin(), numbers.end(), is_possible)) return false;
  auto next = numbers.begin();
  for (Sums& sums : sums_)
    for (Curve* curve : {&sums.reuses, &sums.waited})
      for (double& sum : *curve) sum = *next++;
  fit();
  return true;
}

}  // namespace kvflash::adaptive
