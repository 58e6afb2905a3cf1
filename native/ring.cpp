// The io_uring worker: one ring, owned by one thread.
#include "queue.h"

#ifndef KVFLASH_URING

const bool kvflash::Queue::kHasRings = false;
int kvflash::Queue::start_rings(int) { return ENOSYS; }

#else

#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

namespace kvflash {

const bool Queue::kHasRings = true;

class Ring {
 public:
  explicit Ring(Queue& queue) : queue_(queue) {
    for (Flight& flight : flights_) idle_.push_back(&flight);
  }

  ~Ring() {
    if (open_) io_uring_queue_exit(&ring_);
  }

  // Returns an errno. Trying one request finds a filter that allows only the set-up call.
  int open() {
    int result = -EINVAL;
#ifdef IORING_SETUP_COOP_TASKRUN
    result = io_uring_queue_init(kEntries, &ring_, IORING_SETUP_COOP_TASKRUN);
#endif
    if (result == -EINVAL) result = io_uring_queue_init(kEntries, &ring_, 0);
    if (result < 0) return -result;
    open_ = true;
    io_uring_prep_nop(io_uring_get_sqe(&ring_));
    if (result = io_uring_submit(&ring_); result < 0) return -result;
    io_uring_cq_advance(&ring_, 1);
    return 0;
  }

  void run(Queue::Lane& lane) {
    listen(lane);
    for (;;) {
      bool more = false;
      if (!exchange(lane, more)) return;
      for (Flight* flight : boarded_) flight->take_off() ? request(flight) : land(flight);
      boarded_.clear();
      int result = io_uring_submit_and_wait(&ring_, more || !landed_.empty() ? 0 : 1);
      if (result < 0 && result != -EINTR) usleep(1000);  // The kernel is short of memory.
      reap(lane);
    }
  }

 private:
  static constexpr size_t kDepth = Queue::kLaneDepth, kEntries = kDepth + 1;
  // Summing a write takes time, and the drive should not wait until all are summed.
  static constexpr size_t kWriteBytesPerSubmit = 8 << 20;

  // Hands the queue what has landed and takes this ring's share of what waits. False at the end.
  bool exchange(Queue::Lane& lane, bool& more) {
    std::vector<Job> finished;
    std::lock_guard lock(queue_.mutex_);
    for (Flight* flight : landed_) {
      finished.push_back(queue_.disembark(*flight));
      idle_.push_back(flight);
    }
    landed_.clear();
    size_t write_bytes = 0;
    lane.load = kDepth - idle_.size();
    lane.woken = false;
    while (auto* jobs = idle_.empty() ? nullptr : queue_.ready()) {
      size_t work = queue_.flights_.size() + queue_.urgent_.size() + queue_.bulk_.size();
      more = write_bytes >= kWriteBytesPerSubmit;
      if (more || lane.load * queue_.lanes_.size() >= work) break;
      Flight* flight = boarded_.emplace_back(idle_.back());
      idle_.pop_back();
      queue_.board(*flight, *jobs);
      ++lane.load;
      if (flight->job.operation->action == Action::kWrite)
        write_bytes += flight->job.operation->size;
    }
    queue_.wake();
    return lane.load || !queue_.closing_;
  }

  void request(Flight* flight) {
    io_uring_sqe* sqe = io_uring_get_sqe(&ring_);
    Action action = flight->job.operation->action;
    if (action == Action::kSync)
      io_uring_prep_fsync(sqe, queue_.fd_, IORING_FSYNC_DATASYNC);
    else
      (action == Action::kRead ? io_uring_prep_readv : io_uring_prep_writev)(
          sqe, queue_.fd_, flight->vectors(), flight->vector_count(), flight->offset());
    io_uring_sqe_set_data(sqe, flight);
  }

  void listen(Queue::Lane& lane) {
    io_uring_sqe* sqe = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(sqe, lane.wake_fd, POLLIN);
    io_uring_sqe_set_data(sqe, nullptr);
  }

  void land(Flight* flight) {
    flight->land();
    landed_.push_back(flight);
  }

  // Stops after a few, to give the drive new requests before summing the rest.
  void reap(Queue::Lane& lane) {
    size_t summed_bytes = 0;
    io_uring_cqe* cqe;
    while (summed_bytes < (4 << 20) && io_uring_peek_cqe(&ring_, &cqe) == 0) {
      auto* flight = static_cast<Flight*>(io_uring_cqe_get_data(cqe));
      int result = cqe->res;
      io_uring_cqe_seen(&ring_, cqe);
      if (!flight) {
        eventfd_t count;
        eventfd_read(lane.wake_fd, &count);
        listen(lane);
      } else if (flight->advance(result)) {
        if (flight->job.operation->action == Action::kRead)
          summed_bytes += flight->job.operation->size;
        land(flight);
      } else {
        request(flight);
      }
    }
  }

  Queue& queue_;
  io_uring ring_;
  bool open_ = false;
  std::array<Flight, kDepth> flights_;
  std::vector<Flight*> idle_, boarded_, landed_;
};

int Queue::start_rings(int count) {
  std::vector<std::shared_ptr<Ring>> rings;
  for (int i = 0; i < count; ++i)
    if (int error = rings.emplace_back(std::make_shared<Ring>(*this))->open()) return error;
  std::lock_guard lock(mutex_);
  for (auto& ring : rings) {
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_fd < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
    Lane& lane = lanes_.emplace_back(Lane{wake_fd});
    spawn([ring, &lane] { ring->run(lane); });
  }
  start_watchdog();
  return 0;
}

}  // namespace kvflash

#endif
