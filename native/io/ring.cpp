// The io_uring worker: one ring, owned by one thread.
#include "io/queue.h"

#ifndef KVFLASH_URING

const bool kvflash::Queue::kHasRings = false;
int kvflash::Queue::start_rings(int) { return ENOSYS; }

#else

#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <system_error>

namespace kvflash {

const bool Queue::kHasRings = true;

class Ring {
 public:
  explicit Ring(Queue& queue) : queue_(queue) {
    for (IoRequest& request : requests_) idle_.push_back(&request);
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

  void run(Queue::RingState& ring_state) {
    listen(ring_state);
    for (;;) {
      bool more = false;
      if (!exchange(ring_state, more)) return;
      for (IoRequest* request : dequeued_) request->prepare() ? submit(request) : complete(request);
      dequeued_.clear();
      int result = io_uring_submit_and_wait(&ring_, more || !completed_.empty() ? 0 : 1);
      if (result < 0 && result != -EINTR) usleep(1000);  // The kernel is short of memory.
      reap(ring_state);
    }
  }

 private:
  static constexpr size_t kDepth = Queue::kRingDepth, kEntries = kDepth + 1;
  // Checksumming writes takes time, and the drive should not idle until all are done.
  static constexpr size_t kWriteBytesPerSubmit = 8 << 20;

  // Hands the queue what has completed and takes this ring's share of what waits. False at the end.
  bool exchange(Queue::RingState& ring_state, bool& more) {
    std::vector<Job> finished;
    std::lock_guard lock(queue_.mutex_);
    for (IoRequest* request : completed_) {
      finished.push_back(queue_.retire(*request));
      idle_.push_back(request);
    }
    completed_.clear();
    size_t write_bytes = 0;
    ring_state.load = kDepth - idle_.size();
    ring_state.woken = false;
    while (auto* jobs = idle_.empty() ? nullptr : queue_.ready()) {
      size_t work = queue_.requests_.size() + queue_.urgent_.size() + queue_.bulk_.size();
      more = write_bytes >= kWriteBytesPerSubmit;
      if (more || ring_state.load * queue_.ring_states_.size() >= work) break;
      IoRequest* request = dequeued_.emplace_back(idle_.back());
      idle_.pop_back();
      queue_.dequeue(*request, *jobs);
      ++ring_state.load;
      if (request->job.operation->action == Action::kWrite)
        write_bytes += request->job.operation->size;
    }
    queue_.wake();
    return ring_state.load || !queue_.closing_;
  }

  void submit(IoRequest* request) {
    io_uring_sqe* sqe = io_uring_get_sqe(&ring_);
    Action action = request->job.operation->action;
    if (action == Action::kSync)
      io_uring_prep_fsync(sqe, queue_.fd_, IORING_FSYNC_DATASYNC);
    else
      (action == Action::kRead ? io_uring_prep_readv : io_uring_prep_writev)(
          sqe, queue_.fd_, request->vectors(), request->vector_count(), request->offset());
    io_uring_sqe_set_data(sqe, request);
  }

  void listen(Queue::RingState& ring_state) {
    io_uring_sqe* sqe = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(sqe, ring_state.wake_fd, POLLIN);
    io_uring_sqe_set_data(sqe, nullptr);
  }

  void complete(IoRequest* request) {
    request->complete();
    completed_.push_back(request);
  }

  // Stops after a few, to give the drive new requests before checksumming the rest.
  void reap(Queue::RingState& ring_state) {
    size_t summed_bytes = 0;
    io_uring_cqe* cqe;
    while (summed_bytes < (4 << 20) && io_uring_peek_cqe(&ring_, &cqe) == 0) {
      auto* request = static_cast<IoRequest*>(io_uring_cqe_get_data(cqe));
      int result = cqe->res;
      io_uring_cqe_seen(&ring_, cqe);
      if (!request) {
        eventfd_t count;
        eventfd_read(ring_state.wake_fd, &count);
        listen(ring_state);
      } else if (request->advance(result)) {
        if (request->job.operation->action == Action::kRead)
          summed_bytes += request->job.operation->size;
        complete(request);
      } else {
        submit(request);
      }
    }
  }

  Queue& queue_;
  io_uring ring_;
  bool open_ = false;
  std::array<IoRequest, kDepth> requests_;
  std::vector<IoRequest*> idle_, dequeued_, completed_;
};

int Queue::start_rings(int count) {
  std::vector<std::shared_ptr<Ring>> rings;
  for (int i = 0; i < count; ++i)
    if (int error = rings.emplace_back(std::make_shared<Ring>(*this))->open()) return error;
  std::lock_guard lock(mutex_);
  for (auto& ring : rings) {
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_fd < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
    RingState& ring_state = ring_states_.emplace_back(RingState{wake_fd});
    spawn([ring, &ring_state] { ring->run(ring_state); });
  }
  start_watchdog();
  return 0;
}

}  // namespace kvflash

#endif
