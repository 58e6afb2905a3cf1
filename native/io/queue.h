// The I/O queue of one drive, with its own workers, so that a hung drive holds up no other.
//
// Urgent operations go first, and beside them, bulk ones get the window that `BulkShare` allows. The
// queue also syncs by itself, in `SyncSteps`, so that no sync is long. An operation that stays with
// the kernel past the deadline takes the queue down for good, as does a failure of one of those
// syncs: from then on everything fails at once. Any thread may call.
#pragma once

#include <chrono>
#include <functional>
#include <thread>
#include <tuple>

#include "io/bulk_share.h"
#include "io/drive_times.h"
#include "io/request.h"

namespace kvflash {

// Signals are for Python's threads.
std::thread start_without_signals(std::function<void()> work);

class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // Takes over `fd`. Without one (-1), the queue only copies memory.
  Queue(int fd, double deadline_s);
  ~Queue();

  // One of these starts the queue. `start_rings` returns an errno and leaves it unstarted if
  // io_uring is refused, ENOSYS in a build without liburing.
  int start_rings(int count);
  void start_threads(int most);
  // Before the start, for a drive that has no write cache to empty.
  void skip_step_syncs() { syncs_in_steps_ = false; }
  // Fails what is waiting and ends the workers. The file closes when the last of them has ended.
  void close();
  // Closes the descriptors, which ends the file's lock. No worker may run, as in a forked child.
  void close_descriptors();

  void push(const std::shared_ptr<Batch>& batch);
  void withdraw(const Batch* batch);
  void take_down(int error);
  // The errno that took the queue down, or 0.
  int failure() const { return failure_; }

  // From now on it keeps its Activity in this slot of a page that other processes map too, so that
  // the writes of each give way to the reads of all, and a sync that failed in one fails for all.
  void share_activity(int page_fd, size_t slot);
  // Whether a caller's read was in flight within the last second.
  bool read_lately();
  // Of the writes that have ended since the last sync began.
  size_t unsynced_bytes();
  // Of all processes that share its activity: the bytes read and written, the read requests and the
  // nanoseconds that they took, and the requests that failed. It takes no lock, which a forked
  // child could find held, so it must not run beside `share_activity`.
  std::tuple<uint64_t, uint64_t, uint64_t, uint64_t, uint32_t> totals() const;

  static const bool kHasRings;

 private:
  friend class Ring;
  using Clock = std::chrono::steady_clock;

  static constexpr size_t kRingDepth = 63;

  struct alignas(64) Activity {
    std::atomic<Clock::time_point> last_read{};
    std::atomic<uint32_t> unsynced_pages{0};
    std::atomic<float> sync_floor_s{0};          // Clients learn it from their server's commits.
    std::atomic<Clock::time_point> last_sync{};  // When it began, and then when it ended.
    std::atomic<int> sync_error{0};              // Of a queue's own sync, in any process.
    std::atomic<uint32_t> errors{0};
    std::atomic<uint64_t> read_bytes{0}, written_bytes{0}, reads{0}, read_ns{0};
  };
  static_assert(sizeof(Activity) == 64);  // So a page has room for 64 drives.

  // A ring as the queue sees it.
  struct RingState {
    int wake_fd = -1;
    size_t load = 0;
    bool woken = false;
  };

  // These need the mutex.
  std::deque<Job>* ready();
  void dequeue(IoRequest& request, std::deque<Job>& from);
  Job retire(IoRequest& request);
  void count(const IoRequest& request, Clock::time_point now);
  bool has_full_step(bool beside_reads) const;
  void sync_if_due();
  void wake();
  void fail_waiting(int error);
  void spawn(std::function<void()> work);
  void start_watchdog();

  void work_on_thread();
  void watch();

  int fd_;
  const double deadline_s_;
  std::atomic<int> failure_{0};

  std::mutex mutex_;
  std::condition_variable work_, change_;
  std::deque<Job> urgent_, bulk_;
  std::vector<IoRequest*> requests_;
  size_t urgent_bytes_ = 0, bulk_bytes_ = 0;  // In flight.
  BulkShare bulk_share_;
  WriteWindow write_window_;
  SyncSteps sync_steps_;
  bool syncs_in_steps_ = true;
  std::shared_ptr<Activity> activity_ = std::make_shared<Activity>();
  const Batch* own_sync_ = nullptr;  // Waiting or in flight.
  std::deque<Job> held_syncs_;       // Those of callers, until it has ended.
  std::deque<RingState> ring_states_;
  std::vector<std::thread> threads_;
  int running_ = 0, idle_threads_ = 0, spare_threads_ = 0;
  bool closing_ = false;
};

}  // namespace kvflash
