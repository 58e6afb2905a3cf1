// The ways in which blocks move: read, written to a drive, copied into memory, and compressed.
//
// Each is planned against the index, submitted, waited for and then finished; finishing again
// does nothing. Planning and finishing need the GIL, as the index does.
#pragma once

#include "io/batch.h"
#include "index/index.h"

namespace kvflash {

class Extents;
struct BlockExtents;

using Streams = std::vector<uint8_t>;
enum class Outcome : uint8_t { kStored, kDuplicate, kDropped };

Transfer& add_block(Batch& batch, const Key& key, const Blocks& blocks, size_t number);
// In its encoded form, if it has one.
Transfer& add_payload(Batch& batch, const Key& key, const Blocks& blocks, size_t number);

// Owns a batch. If that still runs when this goes, it is cancelled.
class Pending : public Resource {
 public:
  Pending();
  ~Pending() { stop(); }

  void cancel();
  // Whether the kernel or a worker may still use the caller's memory.
  bool must_be_awaited() const;
  void release() override { stop(); }

  const std::shared_ptr<Batch> batch = std::make_shared<Batch>();
  std::shared_ptr<const Blocks> borrowed;

 protected:
  // Cancels, and waits until the caller's memory is free.
  void stop();

 private:
  const int pid_;
};

class Read : public Pending {
 public:
  struct Options {
    Index* upper = nullptr;  // A tier in memory, asked first.
    Positions keep;          // These also get a copy, for that tier.
    // Gives way to other reads. The blocks that are not in `keep` are checked, and those that
    // the index lists stay as they are stored.
    bool background = false;
    const Extents* extents = nullptr;  // From a server, for the blocks that neither index has.
    std::optional<Positions> only;     // The other keys are skipped.
    Meter* meter = nullptr;            // Counts the hits and the misses, but not the `suspects`.
  };

  // Without `buffers`, each block gets memory of its own. A buffer of size 0 skips its key.
  Read(Index& index, const std::shared_ptr<Queue>& copier, const Keys& keys,
       std::shared_ptr<const Blocks> buffers, const Options& options);

  ~Read() { release(); }

  // Checks the blocks. Those that failed leave their index, or become `suspects`.
  void finish();
  void release() override;
  // After `finish`: the transfer for each key, or null if it missed.
  const Transfer* result(size_t position) const;
  size_t size() const { return parts_.size(); }
  // Of the blocks in `keep`.
  std::vector<Copy> copies() const;

  // Blocks that failed, but may be intact. The caller's memory may be at fault: unmapped, say, or
  // written by another thread. And a server may have moved a block, or not have written it yet.
  Positions suspects;
  Keys dropped;  // Those that failed, and have left their index.

 private:
  friend class Write;

  struct Part {
    Index* from = nullptr;  // Null if it is absent, or read from a server's extents.
    Record record{};
    uint32_t raw_size = 0;
    Transfer* transfer = nullptr;
    bool kept = false;
    bool skipped = false;  // Not among `only`, or present but without a buffer.
    uint32_t age_s = 0;    // How long it had lain unused, as far as a server knows.
  };

  void plan(size_t position, const std::shared_ptr<Queue>& copier, const Extents* extents);
  void count_hit(const Part& part);
  // The part's record, if its index still has it where it was read.
  static Id still_there(const Part& part);

  Index& index_;
  const bool background_;
  Meter* const meter_;
  bool finished_ = false;
  std::vector<Part> parts_;
  std::vector<std::pair<SegmentAllocator*, Segment*>> held_;
};

class Write : public Pending {
 public:
  // It takes blocks for as long as `reserve` segments stay free.
  Write(Index& index, uint8_t drive, uint32_t reserve);
  ~Write() { release(); }

  // One of these fills it. First, straight from the caller's memory. Remote blocks are only
  // given their `extents`; the write then settles at `resolve`, and fails if it is released first.
  void add_borrowed(const Keys& keys, std::shared_ptr<const Blocks> blocks, size_t start,
                    const Positions& positions, const Streams& streams, const PutTags& tags);
  // From the drive's staged blocks. With `give_up`, they are dropped instead.
  void add_staged(size_t max_bytes, bool give_up);
  // A finished background read's blocks, which move here if they are still where they were read.
  void add_moved(const Read& read, const Streams& streams);

  // Takes a WriteResult for each block.
  void resolve(std::string_view results);

  // Enters the blocks that were written in the index and the directory.
  const std::vector<Outcome>& finish();
  void release() override;
  size_t size() const { return ids_.size(); }
  uint8_t drive() const { return drive_; }

  size_t staged_pages = 0;  // Taken from staging, whether or not they were still wanted.
  size_t blocked_bytes = 0;  // The size of the block that found no room, if one did not.
  std::string extents;
  std::vector<std::pair<uint64_t, uint64_t>> ranges;  // Of those extents: each start and end.

 private:
  bool place(Id id);
  bool place_new(const Key& key, size_t size, uint8_t stream, const Tag& tag, bool internal);
  void route();
  void take_over(Id id, const Read::Part& origin);

  Index& index_;
  SegmentAllocator& allocator_;
  const uint8_t drive_;
  const uint32_t reserve_;
  bool remote_ = false;
  std::vector<Id> ids_;
  std::vector<Outcome> outcomes_;
  std::vector<Read::Part> origins_;
};

// Compresses blocks that are about to be written. It skips those whose sample promises no gain.
class Encoding : public Pending {
 public:
  // At `finish`, these become the only blocks of the put that have an encoded form.
  Encoding(const std::shared_ptr<Queue>& copier, const Keys& keys, std::shared_ptr<Blocks> blocks,
           size_t start, const Positions& positions);
  // The staged blocks that the drive's next `Write::add_staged` takes, which must wait for `finish`.
  Encoding(const std::shared_ptr<Queue>& copier, Index& index, uint8_t drive, size_t max_bytes);

  void finish();

  size_t staged_pages = 0;

 private:
  std::shared_ptr<Blocks> blocks_;
  Index* index_ = nullptr;
  std::vector<uint32_t> numbers_;  // For each transfer: its position, or its staged record.
  bool finished_ = false;
};

class Copying : public Pending {
 public:
  Copying(const std::shared_ptr<Queue>& copier, const Keys& keys,
          std::shared_ptr<const Blocks> blocks, size_t start, const Positions& positions);

  // Those that were made, once the batch has settled. Gives them only once.
  std::vector<Copy> finish();

 private:
  Keys keys_;
  const Positions positions_;
};

}  // namespace kvflash
