// Prints the shares of a model drive that reads and writes end up with, and the window in MiB. The
// drive serves its queue in order. The arguments are its GB/s each way, and the reads' MiB in flight.
#include <cstdio>
#include <cstdlib>

#include "io/bulk_share.h"

int main(int, char** argv) {
  double read_rate = atof(argv[1]) * 1e9, write_rate = atof(argv[2]) * 1e9, reads = atof(argv[3]);
  kvflash::BulkShare share;
  kvflash::BulkShare::Reads total{};
  double now_s = 10, reading_s = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    double read_s = reads * (1 << 20) / read_rate;
    double turn_s = read_s + share.window_bytes() / write_rate;
    now_s += turn_s, reading_s += read_s;
    total.bytes += reads * (1 << 20), total.count += reads, total.ns += reads * turn_s * 1e9;
    std::chrono::nanoseconds now(int64_t(now_s * 1e9));
    share.note_write(kvflash::BulkShare::Clock::time_point(now), total, true);
  }
  double read_share = reading_s / (now_s - 10);
  printf("%f %f %zu\n", read_share, 1 - read_share, share.window_bytes() >> 20);
}
