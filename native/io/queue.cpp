#include "io/queue.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace kvflash {
namespace {

// Bytes in flight. They also bound the bounce buffers.
constexpr size_t kUrgentBytes = 32 << 20;

constexpr std::chrono::milliseconds kJustNow{20}, kLately{1000};

constexpr int kTicksPerDeadline = 20;

double to_s(std::chrono::duration<double> time) { return time.count(); }

bool is_urgent(const Job& job) { return job.batch->priority == Batch::Priority::kUrgent; }

bool is_sync(const Job& job) { return job.operation->action == Action::kSync; }

// A read of blocks that a caller waits for.
bool is_hit(const Job& job) {
  return is_urgent(job) && job.operation->action == Action::kRead &&
         job.batch->transfers[0].checksummed;
}

int64_t call_kernel(int fd, const IoRequest& request) {
  Action action = request.job.operation->action;
  int64_t result = action == Action::kSync ? fdatasync(fd)
                   : action == Action::kRead
                       ? preadv(fd, request.vectors(), request.vector_count(), request.offset())
                       : pwritev(fd, request.vectors(), request.vector_count(), request.offset());
  return result < 0 ? -errno : result;
}

}  // namespace

std::thread start_without_signals(std::function<void()> work) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::shared_ptr<void> restore(nullptr, [&](void*) { pthread_sigmask(SIG_SETMASK, &before, 0); });
  return std::thread([work = std::move(work)] {
    pthread_setname_np(pthread_self(), "kvflash-io");
    work();
  });
}

Queue::Queue(int fd, double deadline_s) : fd_(fd), deadline_s_(deadline_s) {}

Queue::~Queue() {
  for (std::thread& thread : threads_) thread.detach();
  close_descriptors();
}

void Queue::start_threads(int most) {
  std::lock_guard lock(mutex_);
  spare_threads_ = most - 1;
  spawn([this] { work_on_thread(); });
  start_watchdog();
}

void Queue::start_watchdog() {
  if (fd_ >= 0) spawn([this] { watch(); });
}

void Queue::spawn(std::function<void()> work) {
  auto self = shared_from_this();
  threads_.push_back(start_without_signals([self, work = std::move(work)]() mutable {
    work();
    work = nullptr;
    std::lock_guard lock(self->mutex_);
    if (--self->running_ == 0) self->close_descriptors();
    self->change_.notify_all();
  }));
  ++running_;
}

void Queue::close() {
  std::unique_lock lock(mutex_);
  bool hung = failure_ == ETIMEDOUT;
  closing_ = true;
  fail_waiting(ESHUTDOWN);
  for (RingState& ring_state : ring_states_) eventfd_write(ring_state.wake_fd, 1);
  work_.notify_all();
  change_.notify_all();
  bool ended = change_.wait_for(lock, std::chrono::duration<double>(hung ? 0.1 : deadline_s_),
                                [this] { return running_ == 0; });
  if (ended) close_descriptors();
  auto threads = std::move(threads_);
  lock.unlock();
  for (std::thread& thread : threads) ended ? thread.join() : thread.detach();
}

void Queue::close_descriptors() {
  if (fd_ >= 0) ::close(fd_);
  fd_ = -1;
  for (RingState& ring_state : ring_states_)
    if (ring_state.wake_fd >= 0) ::close(std::exchange(ring_state.wake_fd, -1));
}

void Queue::push(const std::shared_ptr<Batch>& batch) {
  std::lock_guard lock(mutex_);
  auto& jobs = batch->priority == Batch::Priority::kUrgent ? urgent_ : bulk_;
  size_t waiting = jobs.size();
  for (const Operation& operation : batch->operations) {
    if (operation.queue != this) continue;
    if (int error = operation.action == Action::kSync ? activity_->sync_error.load() : 0)
      fail_waiting(error);
    if (failure_)
      batch->complete(operation, failure_);
    else if (operation.action == Action::kSync && own_sync_)
      held_syncs_.push_back({batch, &operation});
    else
      jobs.push_back({batch, &operation});
  }
  if (batch->priority == Batch::Priority::kFirstOfBulk)
    std::rotate(jobs.begin(), jobs.begin() + waiting, jobs.end());
  wake();
}

void Queue::withdraw(const Batch* batch) {
  std::lock_guard lock(mutex_);
  for (auto* jobs : {&urgent_, &bulk_, &held_syncs_}) {
    auto withdrawn = std::stable_partition(jobs->begin(), jobs->end(),
                                           [&](Job& job) { return job.batch.get() != batch; });
    std::for_each(withdrawn, jobs->end(),
                  [](Job& job) { job.batch->complete(*job.operation, ECANCELED); });
    jobs->erase(withdrawn, jobs->end());
  }
}

void Queue::take_down(int error) {
  std::lock_guard lock(mutex_);
  fail_waiting(error);
}

void Queue::share_activity(int page_fd, size_t slot) {
  if (slot >= kPage / sizeof(Activity)) throw std::invalid_argument("too many drives");
  void* page = mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_SHARED, page_fd, 0);
  if (page == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  std::lock_guard lock(mutex_);
  float floor_s = activity_->sync_floor_s;
  activity_.reset(static_cast<Activity*>(page) + slot, [page](void*) { munmap(page, kPage); });
  if (floor_s) activity_->sync_floor_s = floor_s;
}

bool Queue::read_lately() {
  std::lock_guard lock(mutex_);
  return Clock::now() - activity_->last_read.load() < kLately;
}

size_t Queue::unsynced_bytes() {
  std::lock_guard lock(mutex_);
  return activity_->unsynced_pages * kPage;
}

std::tuple<uint64_t, uint64_t, uint64_t, uint64_t, uint32_t> Queue::totals() const {
  const Activity& all = *activity_;
  return {all.read_bytes, all.written_bytes, all.reads, all.read_ns, all.errors};
}

void Queue::fail_waiting(int error) {
  if (!failure_) failure_ = error;
  for (auto* jobs : {&urgent_, &bulk_, &held_syncs_}) {
    for (Job& job : *jobs) job.batch->complete(*job.operation, failure_);
    jobs->clear();
  }
}

std::deque<Job>* Queue::ready() {
  // A drive's cache takes writes faster than a sync empties it, so each sync would be the longer.
  bool bulk_waits = bulk_.empty() || (own_sync_ && has_full_step(false));
  // Otherwise bulk work always has its window, so reads cannot starve it.
  if (!bulk_waits && bulk_bytes_ < bulk_share_.window_bytes()) return &bulk_;
  if (!urgent_.empty()) return urgent_bytes_ < kUrgentBytes ? &urgent_ : nullptr;
  if (bulk_waits) return nullptr;
  // A reader tends to come back, and it should not find the drive's queue full of writes.
  Clock::duration since_read = Clock::now() - activity_->last_read.load();
  size_t window = write_window_.bytes() / (since_read < kLately ? 2 : 1);
  return since_read >= kJustNow && bulk_bytes_ < window ? &bulk_ : nullptr;
}

void Queue::dequeue(IoRequest& request, std::deque<Job>& from) {
  request.job = std::move(from.front());
  from.pop_front();
  request.ticks = 0;
  request.began = Clock::now();
  requests_.push_back(&request);
  const Operation& operation = *request.job.operation;
  (is_urgent(request.job) ? urgent_bytes_ : bulk_bytes_) += operation.size;
  if (operation.action == Action::kSync) {
    request.synced_bytes = activity_->unsynced_pages.exchange(0) * kPage;
    activity_->last_sync = request.began;
  }
  if (is_hit(request.job)) activity_->last_read = request.began;
}

void Queue::count(const IoRequest& request, Clock::time_point now) {
  const Operation& operation = *request.job.operation;
  if (request.error()) {
    ++activity_->errors;
  } else if (operation.action == Action::kWrite) {
    activity_->written_bytes += operation.size;
  } else if (operation.action == Action::kRead) {
    activity_->read_bytes += operation.size;
    ++activity_->reads;
    activity_->read_ns += std::chrono::nanoseconds(now - request.began).count();
  }
}

// The caller lets go of the job outside the mutex: it may be the last to hold much memory.
Job Queue::retire(IoRequest& request) {
  const Operation& operation = *request.job.operation;
  (is_urgent(request.job) ? urgent_bytes_ : bulk_bytes_) -= operation.size;
  Clock::time_point now = Clock::now();
  count(request, now);
  if (is_hit(request.job)) activity_->last_read = now;
  double took_s = to_s(now - request.began);
  if (operation.action == Action::kSync) {
    activity_->last_sync = now;
    activity_->sync_floor_s =
        sync_steps_.note_sync(request.synced_bytes, took_s, activity_->sync_floor_s);
  }
  if (request.job.batch.get() == own_sync_) {
    // The others learn the kernel's answer, however late. The deadline may be this process's fault.
    if (request.error()) activity_->sync_error = request.error();
    if (int error = std::exchange(own_sync_, nullptr)->error()) fail_waiting(error);
    for (Job& job : std::exchange(held_syncs_, {})) urgent_.push_back(std::move(job));
  } else if (operation.action == Action::kWrite) {
    activity_->unsynced_pages += operation.size / kPage;
    // A write that met a sync may have waited for it.
    if (!own_sync_ && activity_->last_sync.load() < request.began)
      write_window_.note_write(operation.size, took_s);
    if (const Activity& all = *activity_; now - all.last_read.load() < kJustNow)
      bulk_share_.note_write(now, {all.read_bytes, all.reads, all.read_ns}, !bulk_.empty());
    sync_if_due();
  }
  *std::find(requests_.begin(), requests_.end(), &request) = requests_.back();
  requests_.pop_back();
  return std::move(request.job);
}

bool Queue::has_full_step(bool beside_reads) const {
  return activity_->unsynced_pages * kPage >=
         sync_steps_.step_bytes(beside_reads, activity_->sync_floor_s);
}

// The kernel reports a lost write to only one sync. So this one runs beside no other, which might
// succeed and be believed before the failure of this one is known.
void Queue::sync_if_due() {
  if (!syncs_in_steps_ || own_sync_ || failure_) return;
  Clock::time_point now = Clock::now();
  if (!has_full_step(now - activity_->last_read.load() < kLately) ||
      to_s(now - activity_->last_sync.load()) < SyncSteps::pause_s(activity_->sync_floor_s))
    return;
  if (std::any_of(urgent_.begin(), urgent_.end(), is_sync) ||
      std::any_of(requests_.begin(), requests_.end(), [](auto* each) { return is_sync(each->job); }))
    return;
  auto batch = std::make_shared<Batch>();
  batch->add_sync(shared_from_this());
  batch->defer();
  urgent_.push_back({batch, &batch->operations.front()});
  own_sync_ = batch.get();
}

// Wakes one worker, which wakes the next if it leaves work behind.
void Queue::wake() {
  if (!ready()) return;
  if (!ring_states_.empty()) {
    RingState& ring_state = *std::min_element(ring_states_.begin(), ring_states_.end(),
                                   [](RingState& a, RingState& b) { return a.load < b.load; });
    if (ring_state.woken || ring_state.load == kRingDepth) return;
    eventfd_write(ring_state.wake_fd, 1);
    ring_state.woken = true;
  } else if (idle_threads_) {
    work_.notify_one();
  } else if (spare_threads_) {
    --spare_threads_;
    try {
      spawn([this] { work_on_thread(); });
    } catch (const std::system_error&) {
      spare_threads_ = 0;  // The process may have no more; those that run will do.
    }
  }
}

void Queue::work_on_thread() {
  IoRequest request;
  Job finished;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    if (auto* jobs = ready()) {
      dequeue(request, *jobs);
      wake();
      lock.unlock();
      finished = {};
      if (request.prepare())
        while (!request.advance(call_kernel(fd_, request))) continue;
      request.complete();
      lock.lock();
      finished = retire(request);
    } else if (finished.batch) {
      lock.unlock();
      finished = {};
      lock.lock();
    } else {
      ++idle_threads_;
      work_.wait(lock);
      --idle_threads_;
    }
  }
}

// Counts ticks rather than time, so that a process that was stopped does not blame its drive.
void Queue::watch() {
  std::chrono::duration<double> tick(deadline_s_ / kTicksPerDeadline);
  std::unique_lock lock(mutex_);
  while (!change_.wait_for(lock, tick, [this] { return closing_; })) {
    for (IoRequest* request : requests_)
      if (request->with_kernel() && ++request->ticks > kTicksPerDeadline) fail_waiting(ETIMEDOUT);
    if (failure_)
      for (IoRequest* request : requests_) request->abandon();
  }
}

}  // namespace kvflash
