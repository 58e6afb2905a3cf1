// Prints what a model drive ends up with: the steps in MiB without and beside reads, the pause in
// ms and the window in MiB. The arguments are its GB/s, the ms that any sync takes, and the MiB
// that its cache holds when a sync comes. With a fourth, no sync is of more MiB than that.
#include <cstdio>
#include <cstdlib>

#include "io/drive_times.h"

int main(int count, char** argv) {
  constexpr double kMib = 1 << 20;
  double rate = atof(argv[1]) * 1e9, fixed_s = atof(argv[2]) / 1e3, cache = atof(argv[3]) * kMib;
  double commit_bytes = count > 4 ? atof(argv[4]) * kMib : rate / 2;
  kvflash::SyncSteps steps;
  double floor_s = steps.note_sync(4096, fixed_s, 0);
  for (bool beside_reads : {false, true}) {
    for (int turn = 0; turn < 100; ++turn) {
      double bytes = std::min<double>(steps.step_bytes(beside_reads, floor_s), commit_bytes);
      floor_s = steps.note_sync(bytes, fixed_s + std::min(bytes, cache) / rate, floor_s);
    }
    printf("%f ", steps.step_bytes(beside_reads, floor_s) / kMib);
  }
  kvflash::WriteWindow window;
  for (int turn = 0; turn < 100; ++turn) window.note_write(kMib, window.bytes() / rate);
  printf("%f %f\n", steps.pause_s(floor_s) * 1e3, window.bytes() / kMib);
}
