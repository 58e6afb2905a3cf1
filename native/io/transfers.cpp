#include "io/transfers.h"

#include <unistd.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "codec/payload.h"
#include "ipc/extents.h"
#include "io/queue.h"

namespace kvflash {

Transfer& add_block(Batch& batch, const Key& key, const Blocks& blocks, size_t number) {
  return batch.add(&key, blocks.pieces.data() + blocks.first_piece.at(number),
                   blocks.sizes[number]);
}

Transfer& add_payload(Batch& batch, const Key& key, const Blocks& blocks, size_t number) {
  EncodedRef encoded = blocks.encoded_at(number);
  return encoded ? batch.add(std::move(encoded)) : add_block(batch, key, blocks, number);
}

// Throws unless a buffer has the size of its block.
static void check_room(size_t position, size_t room, size_t size) {
  if (room != size)
    throw std::invalid_argument("buffers[" + std::to_string(position) + "] has " +
                                std::to_string(room) + " bytes but its block has " +
                                std::to_string(size) + "; store.sizes(keys) gives the sizes");
}

Pending::Pending() : pid_(getpid()) {}

void Pending::cancel() {
  if (!batch->settled() && getpid() == pid_) batch->cancel();  // A forked child has no workers.
}

bool Pending::must_be_awaited() const { return borrowed && !batch->settled() && getpid() == pid_; }

void Pending::stop() {
  cancel();
  while (must_be_awaited()) batch->wait(60);
}

Read::Read(Index& index, const std::shared_ptr<Queue>& copier, const Keys& keys,
           std::shared_ptr<const Blocks> buffers, const Options& options)
    : index_(index), background_(options.background), meter_(options.meter), parts_(keys.size()) {
  borrowed = std::move(buffers);
  if (background_) batch->priority = Batch::Priority::kFirstOfBulk;
  if (options.only) {
    for (Part& part : parts_) part.skipped = true;
    for (uint32_t position : *options.only) parts_.at(position).skipped = false;
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    Part& part = parts_[i];
    if (part.skipped) continue;
    Index* from = options.upper && options.upper->find(keys[i]) ? options.upper : &index;
    const BlockExtents* listed = options.extents ? options.extents->find(i) : nullptr;
    const Record* record = from->find(keys[i]);
    if ((record || listed) && borrowed && !borrowed->sizes.at(i)) {
      part.skipped = true;
    } else if (record) {
      part = {from, *record, from->raw_size(*record)};
    } else if (listed) {
      part.record.key = keys[i];
      part.record.size = listed->size;
      part.record.crc = listed->crc;
      part.record.compressed = listed->size < listed->raw_size;
      part.raw_size = listed->raw_size;
    }
    if (listed) part.age_s = listed->age_s;
    if (borrowed && part.raw_size) check_room(i, borrowed->sizes[i], part.raw_size);
  }
  for (uint32_t position : options.keep) parts_.at(position).kept = true;
  for (size_t i = 0; i < keys.size(); ++i)
    if (parts_[i].raw_size) plan(i, copier, options.extents);
  for (auto [allocator, segment] : held_) ++segment->readers;  // Last, when nothing can throw.
}

void Read::plan(size_t position, const std::shared_ptr<Queue>& copier, const Extents* extents) {
  Part& part = parts_[position];
  const Record& record = part.record;
  bool as_stored = background_ && !borrowed && !part.kept && !record.copied && part.from;
  size_t size = as_stored ? record.size : part.raw_size;
  part.transfer = borrowed ? &add_block(*batch, record.key, *borrowed, position)
                           : &batch->add(&record.key, std::make_shared<Memory>(size), 0, size);
  if (part.kept && !background_) part.transfer->mirror = std::make_shared<Memory>(size);
  if (record.copied) {
    part.transfer->source = part.from->copy_of(record.key).memory;
    batch->route(copier, Action::kCopy, 0, size);
    return;
  }
  if (record.compressed)
    as_stored ? batch->check_decoding(part.raw_size) : batch->decode(record.size);
  if (!part.from) return extents->route(*batch, Action::kRead, *extents->find(position));
  SegmentAllocator& allocator = part.from->allocator(record.drive);
  allocator.walk(record, [&](Segment& segment, uint64_t offset, size_t size) {
    if (held_.empty() || held_.back().second != &segment) held_.emplace_back(&allocator, &segment);
    batch->route(allocator.queue, Action::kRead, offset, size);
  });
}

Id Read::still_there(const Part& part) {
  Id id = part.from->records_.find(part.record.key);
  if (id == kNone) return kNone;
  const Record &now = part.from->records_[id], &then = part.record;
  bool same = now.drive == then.drive && now.segment == then.segment && now.page == then.page;
  return same && now.crc == then.crc ? id : kNone;
}

void Read::finish() {
  if (!batch->settled()) throw std::logic_error("a read is finished after it has settled");
  if (std::exchange(finished_, true)) return;
  for (size_t i = 0; i < parts_.size(); ++i) {
    Part& part = parts_[i];
    int error = part.transfer ? part.transfer->error.load() : 0;
    if (part.transfer && part.transfer->gave(part.record.crc)) {
      if (meter_) count_hit(part);
      continue;
    }
    bool failed = std::exchange(part.transfer, nullptr) && error != ECANCELED && error != ENOMEM;
    if (failed && (borrowed || !part.from)) {
      suspects.push_back(i);
      continue;
    }
    if (failed) {
      Counters& counters = part.from->counters;
      Id id = still_there(part);  // If it is not, a purge may have erased it under the read.
      if (error || id != kNone) ++(error ? counters.read_errors : counters.corrupt_blocks);
      if (id != kNone) part.from->leave(id), dropped.push_back(part.record.key);
    }
    if (meter_ && !part.skipped && error != ECANCELED) ++meter_->misses;
  }
  for (auto [allocator, segment] : std::exchange(held_, {})) allocator->end_read(*segment);
}

void Read::count_hit(const Part& part) {
  bool is_from_ram = part.from && part.from != &index_;
  // A prefetch has made the copy in RAM younger than the block.
  uint32_t age_s = std::max(part.age_s, index_.take_age_s(part.record.key));
  if (is_from_ram) age_s = std::max(age_s, part.from->take_age_s(part.record.key));
  meter_->hit_ages.add(age_s);
  ++(is_from_ram ? meter_->ram_hits : meter_->flash_hits);
  if (!part.record.copied) meter_->read_bytes += part.record.size;
}

// The segments of a read that is given up may be reused at once, since nobody sees its result.
void Read::release() {
  stop();
  if (batch->settled()) return finish();
  finished_ = true;
  for (Part& part : parts_) part.transfer = nullptr;
  for (auto [allocator, segment] : std::exchange(held_, {})) allocator->end_read(*segment);
}

const Transfer* Read::result(size_t position) const {
  return finished_ ? parts_[position].transfer : nullptr;
}

std::vector<Copy> Read::copies() const {
  std::vector<Copy> made;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Record& record = parts_[i].record;
    if (const Transfer* transfer = parts_[i].kept ? result(i) : nullptr)
      made.push_back({record.key, background_ ? transfer->memory : transfer->mirror, record.crc});
  }
  return made;
}

Write::Write(Index& index, uint8_t drive, uint32_t reserve)
    : index_(index), allocator_(index.allocator(drive)), drive_(drive), reserve_(reserve) {
  batch->priority = Batch::Priority::kBulk;
}

bool Write::place(Id id) {
  Record& record = index_.records_[id];
  if (record.live) index_.account(id, -1);
  Tag tag;
  bool placed = allocator_.place(record, id, reserve_, index_.cost_of(id, tag));
  if (record.live) index_.account(id, +1);
  if (placed)
    ids_.push_back(id);
  else
    blocked_bytes = record.size;
  return placed;
}

bool Write::place_new(const Key& key, size_t size, uint8_t stream, const Tag& tag, bool internal) {
  Id id = index_.records_.allocate(key, size);
  Record& record = index_.records_[id];
  record.drive = drive_;
  record.stream = stream % kStreams;
  record.busy = true;
  record.internal = internal;
  index_.set_tag(id, tag);
  if (place(id)) return true;
  index_.discard(id);
  return false;
}

void Write::route() {
  ++allocator_.writing;
  const Record& record = index_.records_[ids_.back()];
  bool is_moved = batch->priority == Batch::Priority::kFirstOfBulk;
  if (!is_moved && !record.internal) allocator_.new_bytes += record.size;
  allocator_.walk(record, [&](Segment& segment, uint64_t offset, size_t size) {
    ++segment.writers;
    if (!remote_) return batch->route(allocator_.queue, Action::kWrite, offset, size);
    if (ranges.empty() || ranges.back().second != offset) ranges.emplace_back(offset, offset);
    ranges.back().second += pages_of(size) * kPage;
  });
}

void Write::add_borrowed(const Keys& keys, std::shared_ptr<const Blocks> blocks, size_t start,
                         const Positions& positions, const Streams& streams, const PutTags& tags) {
  remote_ = blocks->remote;
  if (remote_)
    batch->defer();
  else
    borrowed = blocks;
  for (uint32_t position : positions) {
    const Key& key = keys.at(start + position);
    size_t raw_size = blocks->sizes.at(position), size = raw_size;
    Tag tag = tags.at(position);
    if (EncodedRef encoded = blocks->encoded_at(position))
      size = encoded->size, tag.raw_size = raw_size;
    if (!place_new(key, size, streams.at(ids_.size()), tag, tags.internal)) return;
    if (remote_) {
      batch->add(nullptr, nullptr, size);
      append_extents(extents, index_, index_.records_[ids_.back()], position, raw_size);
    } else {
      add_payload(*batch, key, *blocks, position);
    }
    route();
  }
}

void Write::resolve(std::string_view results) {
  if (!remote_ || batch->settled() || results.size() != size() * sizeof(WriteResult))
    throw std::invalid_argument("these are not the results of this write");
  for (size_t i = 0; i < size(); ++i) {
    WriteResult result;
    memcpy(&result, results.data() + i * sizeof result, sizeof result);
    batch->transfers[i].sum = ~result.crc;
    batch->transfers[i].error = result.error;
  }
  batch->resolve(0);
}

void Write::add_staged(size_t max_bytes, bool give_up) {
  for (; !allocator_.staged.empty() && staged_pages * kPage < max_bytes;
       allocator_.staged.pop_front()) {
    Id id = allocator_.staged.front();
    Record& record = index_.records_[id];
    size_t pages = pages_of(index_.raw_size(id));
    if (record.live && give_up) {
      ++(allocator_.queue->failure() ? index_.counters.write_errors
                                     : index_.counters.evicted_blocks);
      index_.leave(id, allocator_.queue->failure() ? Fate::kLost : Fate::kEvicted);
    }
    if (record.live) {
      const Copy& copy = index_.copies_.at(id);
      if (copy.encoded && !record.compressed) index_.shrink(id, copy.encoded->size);
      if (!place(id)) return;
      copy.encoded ? batch->add(copy.encoded) : batch->add(nullptr, copy.memory, 0, record.size);
      route();
    } else {
      index_.discard(id);
    }
    staged_pages += pages;
    allocator_.waiting_pages -= pages;
  }
}

void Write::add_moved(const Read& read, const Streams& streams) {
  batch->priority = Batch::Priority::kFirstOfBulk;
  for (size_t i = 0; i < read.size(); ++i) {
    const Read::Part& part = read.parts_[i];
    if (read.result(i) && part.record.compressed && (!read.background_ || part.kept))
      throw std::logic_error("blocks are moved as they are stored");
    Id id = read.result(i) && !part.record.busy ? Read::still_there(part) : kNone;
    if (id == kNone || !place_new(part.record.key, part.record.size, streams.at(i),
                                  index_.tag_of(id), part.record.internal))
      continue;
    index_.records_[ids_.back()].crc = part.record.crc;
    batch->add(nullptr, part.transfer->memory, 0, part.record.size);
    route();
    origins_.push_back(part);
  }
}

const std::vector<Outcome>& Write::finish() {
  if (!batch->settled()) throw std::logic_error("a write is finished after it has settled");
  for (size_t i = outcomes_.size(); i < ids_.size(); ++i) {
    outcomes_.push_back(Outcome::kStored);
    Id id = ids_[i];
    Record& record = index_.records_[id];
    Transfer& transfer = batch->transfers[i];
    allocator_.walk(record, [](Segment& segment, auto...) { --segment.writers; });
    --allocator_.writing;
    record.busy = false;
    transfer.encoded.reset();
    // On a drive that went down meanwhile, the block could never be read or listed.
    if (int error = transfer.error ? transfer.error.load() : allocator_.queue->failure()) {
      outcomes_[i] = Outcome::kDropped;
      index_.counters.write_errors += error != ECANCELED;
      record.live ? index_.leave(id) : index_.discard(id);
      continue;
    }
    Counters& counters = index_.counters;
    if (!record.internal)
      (origins_.empty() ? counters.bytes_written : counters.bytes_moved) += record.size;
    if (!origins_.empty()) {
      take_over(id, origins_[i]);
      continue;
    }
    if ((borrowed || remote_) && !index_.find(record.key)) {
      record.crc = transfer.crc();
      index_.enter(id, ++index_.last_ns_);
    }
    if (record.live) {
      // Not for a duplicate, whose put gets its full size back from the write budget.
      counters.saved_pages += pages_of(index_.raw_size(id)) - pages_of(record.size);
      index_.drop_copy(id);
      transfer.memory.reset();
      allocator_.mark_entry_changed(record);
      allocator_.walk(record, [&](Segment& each, auto...) { each.note_use(record); });
    } else {
      outcomes_[i] = Outcome::kDuplicate;
      index_.discard(id);
    }
  }
  return outcomes_;
}

void Write::release() {
  if (remote_ && !batch->settled()) {
    for (Transfer& transfer : batch->transfers) transfer.error = ECANCELED;
    batch->resolve(ECANCELED);
  }
  stop();
  if (batch->settled()) finish();
}

// The live record and the new one swap places, and the new one stays behind as the stale copy.
void Write::take_over(Id id, const Read::Part& origin) {
  Id live_id = Read::still_there(origin);
  if (live_id == kNone) return index_.discard(id);
  Record &live = index_.records_[live_id], &stale = index_.records_[id];
  index_.account(live_id, -1);
  index_.allocator(live.drive).vacate(live, id);
  allocator_.vacate(stale, live_id);
  std::swap(live.drive, stale.drive);
  std::swap(live.segment, stale.segment);
  std::swap(live.page, stale.page);
  std::swap(live.slot, stale.slot);
  stale.used_ns = live.used_ns - 1;  // After a crash, the new place wins.
  index_.account(live_id, +1);
  allocator_.mark_touched(live);
  index_.stale_copies_.push_back(id);
}

Encoding::Encoding(const std::shared_ptr<Queue>& copier, const Keys& keys,
                   std::shared_ptr<Blocks> blocks, size_t start, const Positions& positions)
    : blocks_(blocks) {
  borrowed = blocks;
  batch->priority = Batch::Priority::kBulk;
  for (uint32_t position : positions) {
    const Piece* pieces = blocks->pieces.data() + blocks->first_piece.at(position);
    if (!may_compress(pieces, blocks->sizes[position])) continue;
    numbers_.push_back(position);
    batch->add(&keys.at(start + position), pieces, blocks->sizes[position]);
    batch->encode(copier);
  }
}

Encoding::Encoding(const std::shared_ptr<Queue>& copier, Index& index, uint8_t drive,
                   size_t max_bytes)
    : index_(&index) {
  batch->priority = Batch::Priority::kBulk;
  for (Id id : index.allocator(drive).staged) {
    if (staged_pages * kPage >= max_bytes) break;
    const Copy& copy = index.copies_.at(id);
    Piece piece{copy.memory->data, copy.memory->size};
    staged_pages += pages_of(piece.size);
    if (!index.records_[id].live || copy.encoded || !may_compress(&piece, piece.size)) continue;
    numbers_.push_back(id);
    batch->add(nullptr, copy.memory, 0, piece.size);
    batch->encode(copier);
  }
}

void Encoding::finish() {
  if (!batch->settled()) throw std::logic_error("an encoding is finished after it has settled");
  if (std::exchange(finished_, true)) return;
  if (blocks_) blocks_->encoded.clear();
  for (size_t i = 0; i < numbers_.size(); ++i) {
    Transfer& transfer = batch->transfers[i];
    transfer.memory.reset();
    EncodedRef encoded = transfer.encoder->finish(transfer.crc());
    if (encoded && blocks_) blocks_->encoded[numbers_[i]] = encoded;
    if (encoded && index_) index_->copies_.at(numbers_[i]).encoded = encoded;
  }
}

Copying::Copying(const std::shared_ptr<Queue>& copier, const Keys& keys,
                 std::shared_ptr<const Blocks> blocks, size_t start, const Positions& positions)
    : positions_(positions) {
  borrowed = std::move(blocks);
  for (uint32_t position : positions) {
    Transfer& transfer =
        add_block(*batch, keys_.emplace_back(keys.at(start + position)), *borrowed, position);
    transfer.mirror = std::make_shared<Memory>(transfer.size);
    batch->route(copier, Action::kCopy, 0, transfer.size);
  }
}

std::vector<Copy> Copying::finish() {
  if (!batch->settled()) throw std::logic_error("copies are taken after they have settled");
  std::vector<Copy> made;
  for (size_t i = 0; i < keys_.size(); ++i)
    if (Transfer& transfer = batch->transfers[i]; transfer.mirror && !transfer.error)
      made.push_back({keys_[i], std::move(transfer.mirror), transfer.crc(), positions_[i]});
  return made;
}

}  // namespace kvflash
