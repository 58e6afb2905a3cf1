#include "request.h"

#include <algorithm>
#include <cerrno>

#include "crc32c.h"

namespace kvflash {
namespace {

// Copying and checksumming alternate at this size, so the bytes are still in the CPU's cache.
constexpr size_t kChunkBytes = 64 << 10;

// Calls `visit(span, direct, bounce_at)` for each span. Its first `direct` bytes stay in place;
// the rest lie at `bounce_at` in the bounce buffer. Returns the size of that buffer.
template <typename Visit>
size_t split_spans(const Batch& batch, const Operation& operation, Visit visit) {
  size_t bounce_at = 0;
  for (uint32_t i = operation.first_span; i < operation.end_span; ++i) {
    const Span& span = batch.spans[i];
    bool aligned = span.data && (reinterpret_cast<uintptr_t>(span.data) | bounce_at) % kPage == 0;
    size_t direct = aligned ? span.size / kPage * kPage : 0;
    visit(span, direct, bounce_at);
    bounce_at += span.size - direct;
  }
  return bounce_at;
}

// Adds bytes to their transfer's checksum, in whichever order operations end.
class Checksummer {
 public:
  ~Checksummer() { fold(); }

  // The bytes at `at` in the transfer are `from`. They also go to `to`, if given, and the mirror.
  void pass(Transfer* transfer, size_t at, const char* from, char* to, size_t size) {
    if (transfer != transfer_ || at != end_) {
      fold();
      transfer_ = transfer;
      crc_ = at ? 0 : transfer->seed;
    }
    end_ = at + size;
    char* mirror = transfer->mirror ? transfer->mirror->data + at : nullptr;
    size_t chunk = to || mirror ? kChunkBytes : size;
    for (size_t done = 0; done < size; done += chunk) {
      size_t step = std::min(chunk, size - done);
      const char* bytes = from + done;
      // What is checksummed is a copy, where there is one: it cannot change under the checksum.
      if (to) bytes = static_cast<char*>(memcpy(to + done, bytes, step));
      if (mirror) bytes = static_cast<char*>(memcpy(mirror + done, bytes, step));
      if (transfer->checksummed) crc_ = crc_update(crc_, bytes, step);
    }
  }

 private:
  void fold() {
    if (transfer_ && transfer_->checksummed)
      transfer_->sum ^= crc_shift(crc_, transfer_->size - end_);
  }

  Transfer* transfer_ = nullptr;
  size_t end_ = 0;
  uint32_t crc_ = 0;
};

}  // namespace

void copy_spans(const Batch& batch, const Operation& operation) {
  Checksummer checksummer;
  for (uint32_t i = operation.first_span; i < operation.end_span; ++i) {
    const Span& span = batch.spans[i];
    const MemoryRef& source = span.transfer->source;
    checksummer.pass(span.transfer, span.at, source ? source->data + span.at : span.data,
                source ? span.data : nullptr, span.size);
  }
}

bool IoRequest::prepare() {
  error_ = 0;
  if (job.operation->action == Action::kCopy) {
    copy_spans(*job.batch, *job.operation);
    return false;
  }
  try {
    lay_out();
  } catch (const std::bad_alloc&) {
    error_ = ENOMEM;
    return false;
  }
  stage_ = Stage::kKernel;
  return true;
}

void IoRequest::lay_out() {
  const Operation& operation = *job.operation;
  vectors_.clear();
  first_vector_ = done_ = 0;
  uses_caller_memory_ = false;
  if (size_t size = split_spans(*job.batch, operation, [](auto&&...) {}))
    bounce_ = std::make_unique<Memory>(size);
  auto extend = [this](char* data, size_t size) {
    iovec* last = vectors_.empty() ? nullptr : &vectors_.back();
    if (last && static_cast<char*>(last->iov_base) + last->iov_len == data)
      last->iov_len += size;
    else if (size)
      vectors_.push_back({data, size});
  };
  Checksummer checksummer;
  split_spans(*job.batch, operation, [&](const Span& span, size_t direct, size_t bounce_at) {
    char* bounced = bounce_ ? bounce_->data + bounce_at : nullptr;
    size_t rest = span.size - direct;
    extend(span.data, direct);
    extend(bounced, rest);
    if (operation.action == Action::kRead) {
      uses_caller_memory_ |= direct && !span.transfer->memory;
    } else if (!span.data) {
      memset(bounced, 0, rest);
    } else {
      checksummer.pass(span.transfer, span.at, span.data, nullptr, direct);
      checksummer.pass(span.transfer, span.at + direct, span.data + direct, bounced, rest);
    }
  });
}

bool IoRequest::advance(int64_t result) {
  if (result == -EINTR || result == -EAGAIN) return stage_ == Stage::kAbandoned;
  size_t size = job.operation->size;
  if (result < 0 || (result == 0 && size)) {
    error_ = result ? -result : EIO;  // Nothing at all: the file has become shorter.
    return true;
  }
  done_ += result;
  if (done_ == size) return true;
  for (; size_t(result) >= vectors_[first_vector_].iov_len; ++first_vector_)
    result -= vectors_[first_vector_].iov_len;
  iovec& partial = vectors_[first_vector_];
  partial = {static_cast<char*>(partial.iov_base) + result, partial.iov_len - result};
  return stage_ == Stage::kAbandoned;
}

void IoRequest::complete() {
  bool abandoned = stage_.exchange(Stage::kWorker) == Stage::kAbandoned;
  const Operation& operation = *job.operation;
  if (!abandoned && !error_ && operation.action == Action::kRead) {
    Checksummer checksummer;
    split_spans(*job.batch, operation, [&](const Span& span, size_t direct, size_t bounce_at) {
      if (!span.data) return;
      checksummer.pass(span.transfer, span.at, span.data, nullptr, direct);
      if (size_t rest = span.size - direct)
        checksummer.pass(span.transfer, span.at + direct, bounce_->data + bounce_at,
                         span.data + direct, rest);
    });
  }
  bounce_.reset();
  if (!abandoned) job.batch->complete(operation, error_);
}

void IoRequest::abandon() {
  Stage expected = Stage::kKernel;
  if (with_kernel() && !uses_caller_memory_ &&
      stage_.compare_exchange_strong(expected, Stage::kAbandoned))
    job.batch->complete(*job.operation, ETIMEDOUT);
}

}  // namespace kvflash
