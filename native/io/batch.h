// A batch: all the I/O of one call, cut into operations, with one wake-up at its end.
//
// One thread builds and submits it. Once it is settled, no thread and no kernel request will write
// to memory that the batch borrowed. Memory that it owns lives as long as any request on it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "index/block.h"

namespace kvflash {

class Decoder;
class Encoder;
class Queue;

enum class Action : uint8_t {
  kRead,
  kWrite,
  kSync,
  kCopy,  // No I/O: from a transfer's source, to its mirror, or through its encoder.
};

// One block on its way.
struct Transfer {
  size_t size = 0;  // Of the bytes that are checksummed.
  MemoryRef memory;  // Where its bytes lie or go, unless that is the caller's memory.
  MemoryRef source;  // Read from here instead of from a drive.
  MemoryRef mirror;  // Also receives the bytes.
  std::shared_ptr<Encoder> encoder;
  std::shared_ptr<Decoder> decoder;  // What is read goes to this.
  EncodedRef encoded;                // What is written comes from this.
  bool checksummed = false;
  uint32_t seed = 0;  // The checksum register after the key.
  std::atomic<uint32_t> sum{0};
  std::atomic<int> error{0};

  uint32_t crc() const { return ~sum.load(); }
  // Of a read that has settled: whether it gave the block with this checksum.
  bool gave(uint32_t expected_crc) const;
};

// A stretch of one transfer within one operation. Without `data` it is padding, or a coder's.
struct Span {
  char* data;
  Transfer* transfer;
  size_t at;
  uint32_t size;
};

// One request to a drive: whole pages that are contiguous there.
struct Operation {
  Queue* queue;
  Action action;
  uint64_t offset;
  uint32_t size;
  uint32_t first_span, end_span;
};

// Tells an event loop, through an eventfd, which batches have settled.
class Notifier : public std::enable_shared_from_this<Notifier> {
 public:
  Notifier();
  ~Notifier();
  int fd() const { return fd_; }
  void post(uint64_t token);
  std::vector<uint64_t> drain();

 private:
  const int fd_;
  std::mutex mutex_;
  std::vector<uint64_t> tokens_;
};

class Batch : public std::enable_shared_from_this<Batch> {
 public:
  // Starts the next transfer; with a key, it is checksummed. Its bytes are then routed in order.
  Transfer& add(const Key* key, const Piece* pieces, size_t size);
  Transfer& add(const Key* key, MemoryRef memory, size_t at, size_t size);
  // A transfer that writes a compressed payload.
  Transfer& add(EncodedRef encoded);
  // Has the current transfer read a compressed payload, and decode it into its pieces.
  void decode(size_t stored_size);
  // The same, but the payload is what its memory gets, and the block of `size` is only checked.
  void check_decoding(size_t size);
  // Routes all of the current transfer through an encoder.
  void encode(const std::shared_ptr<Queue>& copier);
  // Routes the current transfer's next `size` bytes. On a drive they are padded to whole pages.
  void route(const std::shared_ptr<Queue>& queue, Action action, uint64_t offset, size_t size);
  void add_sync(const std::shared_ptr<Queue>& queue);

  void submit();
  // Does the work on this thread instead. Only for a batch of copies.
  void run();
  // Drops the operations that have not begun. The batch still has to be waited for.
  void cancel();

  bool settled() const { return begun_ && remaining_.load() == 0; }
  // Submitted and not settled, and none of its drives has failed.
  bool running() const;
  bool wait(double timeout_s);
  // False, and nothing is posted, if the batch has settled already.
  bool notify(std::shared_ptr<Notifier> notifier, uint64_t token);
  // The errno of one of the operations that failed, or 0.
  int error() const { return error_.load(); }

  // For a batch without I/O, which stands for another thread's work and settles at `resolve`.
  void defer() { begun_ = true, remaining_ = 1; }
  void resolve(int error);

  // Called once for each operation, from any thread.
  void complete(const Operation& operation, int error);

  // New blocks wait for the room that compaction makes, so its I/O goes before theirs.
  enum class Priority { kUrgent, kFirstOfBulk, kBulk } priority = Priority::kUrgent;
  std::deque<Transfer> transfers;
  std::vector<Span> spans;
  std::vector<Operation> operations;
  size_t bytes = 0;
  // When it was submitted and when its last operation ended, in seconds of `time.monotonic`.
  std::atomic<double> began_s{0}, ended_s{0};

 private:
  Operation& operation_at(const std::shared_ptr<Queue>& queue, Action action, uint64_t offset);
  void append(Operation& operation, char* data, size_t size);

  std::vector<std::shared_ptr<Queue>> queues_;
  const Piece* piece_ = nullptr;  // The cursor in the current transfer.
  Piece own_piece_{};
  size_t piece_at_ = 0, transfer_at_ = 0;
  bool begun_ = false;

  std::atomic<size_t> remaining_{0};
  std::atomic<int> error_{0};
  std::mutex mutex_;
  std::condition_variable settled_;
  std::shared_ptr<Notifier> notifier_;
  uint64_t token_ = 0;
};

}  // namespace kvflash
