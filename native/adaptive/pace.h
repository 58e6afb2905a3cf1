// The policy's unit of time: the usual gap between two requests.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace kvflash::adaptive {

// Normalizes a clock of any speed, even one that stops or goes back, to steps of about 1.
class Pace {
 public:
  // How far time has moved since the last request. Always finite, and more than 0.
  double step(double now_s) {
    if (!(std::abs(now_s) < kLargestReading)) return 1;
    std::optional<double> last_s = std::exchange(last_s_, now_s);
    if (!last_s) return 1;
    if (now_s < *last_s - kSetBackS) {  // An earlier jump ahead may have inflated the mean.
      gaps_ = mean_gap_s_ = 0;
      return 1;
    }
    double gap_s = std::max(0.0, now_s - *last_s);
    if (mean_gap_s_) gap_s = std::min(gap_s, kLongestStep * mean_gap_s_);
    gaps_ = std::min(gaps_ + 1, kMeanOverRequests);
    mean_gap_s_ += (gap_s - mean_gap_s_) / gaps_;
    if (!mean_gap_s_) return 1;
    return kCountedShare + (1 - kCountedShare) * std::min(gap_s / mean_gap_s_, kLongestStep);
  }

 private:
  // The share of a step that each request adds, whatever the clock says. The clock predicts reuse
  // better than the count of requests does, but it may stand still.
  static constexpr double kCountedShare = 0.3;
  static constexpr double kMeanOverRequests = 20'000;
  // A night without traffic, or a clock that is set anew, must not make all blocks equally old.
  static constexpr double kLongestStep = 100;
  static constexpr double kSetBackS = 1;
  static constexpr double kLargestReading = 1e100;

  std::optional<double> last_s_;
  double gaps_ = 0, mean_gap_s_ = 0;
};

}  // namespace kvflash::adaptive
