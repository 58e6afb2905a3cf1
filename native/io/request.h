// One operation on an I/O thread: what happens to its bytes before and after the kernel.
//
// O_DIRECT moves aligned pages straight to and from their place. All else goes through a bounce
// buffer, so any address and any size works. So does memory that the kernel cannot pin, such as an
// accelerator's host memory: after EFAULT, the whole operation is repeated through a bounce buffer.
#pragma once

#include <sys/uio.h>

#include <chrono>

#include "io/batch.h"

namespace kvflash {

struct Job {
  std::shared_ptr<Batch> batch;
  const Operation* operation = nullptr;
};

class IoRequest {
 public:
  // Checksums and lays out the operation. False if that ended it: a copy, or no memory.
  bool prepare();
  // Takes the result of one system call. False if the rest has to be asked for again.
  bool advance(int64_t result);
  // Delivers, decodes and checksums what was read, and completes the operation unless it was
  // abandoned.
  void complete();
  // From another thread: fails the operation now, unless it is not with the kernel or the kernel
  // could still write to the caller's memory.
  void abandon();

  bool with_kernel() const { return stage_ == Stage::kKernel; }
  int error() const { return error_; }
  uint64_t offset() const { return job.operation->offset + done_; }
  const iovec* vectors() const { return vectors_.data() + first_vector_; }
  int vector_count() const { return vectors_.size() - first_vector_; }

  Job job;
  std::chrono::steady_clock::time_point began;
  size_t synced_bytes = 0;  // Of a sync: what had been written since the last one.
  int ticks = 0;  // Watchdog ticks spent with the kernel.

 private:
  enum class Stage { kWorker, kKernel, kAbandoned };

  bool try_lay_out();
  void lay_out();
  bool repeat_through_copy();

  std::atomic<Stage> stage_{Stage::kWorker};
  std::vector<iovec> vectors_;
  size_t first_vector_ = 0, done_ = 0;
  MemoryRef bounce_;
  bool bounces_all_ = false;
  std::atomic<bool> uses_caller_memory_{false};
  int error_ = 0;
};

// All the work of a copy operation.
void copy_spans(const Batch& batch, const Operation& operation);

}  // namespace kvflash
