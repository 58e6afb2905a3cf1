#include "io/batch.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "codec/crc32c.h"
#include "codec/payload.h"
#include "io/queue.h"
#include "io/request.h"

namespace kvflash {

// Neighbouring blocks merge up to this size and larger ones are cut to it.
constexpr size_t kOperationBytes = 1 << 20;

// A write also ends at each multiple of that size, so that a long run covers the drive's own units
// whole, wherever it starts.
static size_t room_in(const Operation& operation) {
  size_t lead = operation.action == Action::kWrite ? operation.offset % kOperationBytes : 0;
  return kOperationBytes - std::min(kOperationBytes, lead + operation.size);
}

static double monotonic_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Notifier::Notifier() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Notifier::~Notifier() { close(fd_); }

void Notifier::post(uint64_t token) {
  std::unique_lock lock(mutex_);
  tokens_.push_back(token);
  if (tokens_.size() > 1) return;
  lock.unlock();
  eventfd_write(fd_, 1);
}

std::vector<uint64_t> Notifier::drain() {
  eventfd_t count;
  eventfd_read(fd_, &count);
  std::lock_guard lock(mutex_);
  return std::exchange(tokens_, {});
}

bool Transfer::gave(uint32_t expected_crc) const {
  return !error && crc() == expected_crc && (!decoder || decoder->succeeded());
}

Transfer& Batch::add(const Key* key, const Piece* pieces, size_t size) {
  Transfer& transfer = transfers.emplace_back();
  transfer.size = size;
  transfer.checksummed = key;
  if (key) transfer.seed = crc_update(~0u, key->data(), key->size());
  piece_ = pieces;
  piece_at_ = transfer_at_ = 0;
  bytes += size;
  return transfer;
}

Transfer& Batch::add(const Key* key, MemoryRef memory, size_t at, size_t size) {
  own_piece_ = {memory->data + at, size};
  Transfer& transfer = add(key, &own_piece_, size);
  transfer.memory = std::move(memory);
  return transfer;
}

Transfer& Batch::add(EncodedRef encoded) {
  Transfer& transfer = add(nullptr, encoded->pieces.data(), encoded->size);
  transfer.sum = ~encoded->crc;
  transfer.encoded = std::move(encoded);
  return transfer;
}

void Batch::decode(size_t stored_size) {
  Transfer& transfer = transfers.back();
  transfer.decoder = std::make_shared<Decoder>(piece_, transfer.size, stored_size);
  bytes -= transfer.size - stored_size;
  own_piece_ = {nullptr, stored_size};  // So each request reads into a bounce buffer.
  piece_ = &own_piece_;
}

void Batch::check_decoding(size_t size) {
  Transfer& transfer = transfers.back();
  transfer.decoder = std::make_shared<Decoder>(nullptr, size, transfer.size);
  transfer.size = size;
}

void Batch::encode(const std::shared_ptr<Queue>& copier) {
  Transfer& transfer = transfers.back();
  transfer.encoder = std::make_shared<Encoder>(piece_, transfer.size);
  for (; transfer_at_ < transfer.size; transfer_at_ += kRunBytes)
    append(operation_at(copier, Action::kCopy, 0), nullptr,
           std::min(kRunBytes, transfer.size - transfer_at_));
}

void Batch::route(const std::shared_ptr<Queue>& queue, Action action, uint64_t offset,
                  size_t size) {
  while (size) {
    while (piece_at_ == piece_->size) ++piece_, piece_at_ = 0;
    Operation& operation = operation_at(queue, action, offset);
    size_t step = std::min({size, piece_->size - piece_at_, room_in(operation)});
    append(operation, piece_->data ? piece_->data + piece_at_ : nullptr, step);
    piece_at_ += step, transfer_at_ += step, offset += step, size -= step;
  }
  if (action != Action::kCopy && offset % kPage)
    append(operations.back(), nullptr, kPage - offset % kPage);
}

void Batch::add_sync(const std::shared_ptr<Queue>& queue) {
  operation_at(queue, Action::kSync, 0);
}

Operation& Batch::operation_at(const std::shared_ptr<Queue>& queue, Action action,
                               uint64_t offset) {
  if (!operations.empty()) {
    Operation& last = operations.back();
    bool follows = action == Action::kCopy || last.offset + last.size == offset;
    if (last.queue == queue.get() && last.action == action && follows && room_in(last))
      return last;
  }
  if (std::find(queues_.begin(), queues_.end(), queue) == queues_.end()) queues_.push_back(queue);
  uint32_t span = spans.size();
  return operations.emplace_back(Operation{queue.get(), action, offset, 0, span, span});
}

void Batch::append(Operation& operation, char* data, size_t size) {
  spans.push_back({data, &transfers.back(), transfer_at_, uint32_t(size)});
  operation.size += size;
  ++operation.end_span;
}

void Batch::submit() {
  if (std::exchange(begun_, true)) return;
  began_s = ended_s = monotonic_s();
  remaining_ = operations.size();
  for (auto& queue : queues_) queue->push(shared_from_this());
}

void Batch::run() {
  if (std::exchange(begun_, true)) return;
  for (const Operation& operation : operations) copy_spans(*this, operation);
}

void Batch::cancel() {
  if (!std::exchange(begun_, true))
    for (Transfer& transfer : transfers) transfer.error = ECANCELED;
  for (auto& queue : queues_) queue->withdraw(this);
}

bool Batch::running() const {
  return remaining_ && std::none_of(queues_.begin(), queues_.end(),
                                    [](auto& queue) { return queue->failure(); });
}

void Batch::resolve(int error) {
  if (!settled()) complete(Operation{}, error);
}

bool Batch::wait(double timeout_s) {
  std::unique_lock lock(mutex_);
  return settled_.wait_for(lock, std::chrono::duration<double>(timeout_s),
                           [this] { return settled(); });
}

bool Batch::notify(std::shared_ptr<Notifier> notifier, uint64_t token) {
  std::lock_guard lock(mutex_);
  if (settled()) return false;
  notifier_ = std::move(notifier);
  token_ = token;
  return true;
}

void Batch::complete(const Operation& operation, int error) {
  if (error) {
    error_ = error;
    for (uint32_t i = operation.first_span; i < operation.end_span; ++i)
      spans[i].transfer->error = error;
  }
  ended_s = monotonic_s();
  if (--remaining_) return;
  std::unique_lock lock(mutex_);
  auto notifier = std::move(notifier_);
  uint64_t token = token_;
  lock.unlock();
  settled_.notify_all();
  if (notifier) notifier->post(token);
}

}  // namespace kvflash
