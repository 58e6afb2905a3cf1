#include "io/request.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "codec/checksummer.h"
#include "codec/payload.h"

namespace kvflash {
namespace {

// Calls `visit(span, direct, bounce_at)` for each span. Its first `direct` bytes stay in place;
// the rest lie at `bounce_at` in the bounce buffer. Returns the size of that buffer.
template <typename Visit>
size_t split_spans(const Batch& batch, const Operation& operation, bool bounce_all, Visit visit) {
  size_t bounce_at = 0;
  for (uint32_t i = operation.first_span; i < operation.end_span; ++i) {
    const Span& span = batch.spans[i];
    bool aligned = span.data && (reinterpret_cast<uintptr_t>(span.data) | bounce_at) % kPage == 0;
    size_t direct = aligned && !bounce_all ? span.size / kPage * kPage : 0;
    visit(span, direct, bounce_at);
    bounce_at += span.size - direct;
  }
  return bounce_at;
}

// Hands a span that was read to its transfer's decoder.
void decode_span(const Span& span, size_t direct, const MemoryRef& bounce, size_t bounce_at) {
  Decoder& decoder = *span.transfer->decoder;
  if (span.at >= decoder.stored_size) return;  // Padding.
  char* bounced = bounce ? bounce->data + bounce_at : nullptr;
  if (span.data && direct < span.size) memcpy(span.data + direct, bounced, span.size - direct);
  try {
    decoder.take(*span.transfer, span.at, {span.data ? span.data : bounced, span.size},
                 span.data ? nullptr : bounce);
  } catch (const std::bad_alloc&) {
    span.transfer->error = ENOMEM;
  }
}

// Whether a read may copy into the spans. The kernel tries a byte at each end of each, since it
// gives an error for memory that is gone, where a copy of our own would end the process.
bool is_writable(const Batch& batch, const Operation& operation) {
  auto is_gone = [](char* at) { return syscall(SYS_getrandom, at, 1, 0) < 0 && errno == EFAULT; };
  for (uint32_t i = operation.first_span; i < operation.end_span; ++i) {
    const Span& span = batch.spans[i];
    if (span.data && (is_gone(span.data) || is_gone(span.data + span.size - 1))) return false;
  }
  return true;
}

}  // namespace

void copy_spans(const Batch& batch, const Operation& operation) {
  Checksummer checksummer;
  for (uint32_t i = operation.first_span; i < operation.end_span; ++i) {
    const Span& span = batch.spans[i];
    if (span.transfer->encoder) {
      span.transfer->encoder->encode(*span.transfer, span.at);
      continue;
    }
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
  bounces_all_ = false;
  return try_lay_out();
}

bool IoRequest::try_lay_out() {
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
  if (size_t size = split_spans(*job.batch, operation, bounces_all_, [](auto&&...) {}))
    bounce_ = std::make_shared<Memory>(size);
  auto extend = [this](char* data, size_t size) {
    iovec* last = vectors_.empty() ? nullptr : &vectors_.back();
    if (last && static_cast<char*>(last->iov_base) + last->iov_len == data)
      last->iov_len += size;
    else if (size)
      vectors_.push_back({data, size});
  };
  Checksummer checksummer;
  auto place = [&](const Span& span, size_t direct, size_t bounce_at) {
    char* bounced = bounce_ ? bounce_->data + bounce_at : nullptr;
    size_t rest = span.size - direct;
    extend(span.data, direct);
    extend(bounced, rest);
    if (operation.action == Action::kRead) {
      if (direct && !span.transfer->memory) uses_caller_memory_ = true;
    } else if (!span.data) {
      memset(bounced, 0, rest);
    } else if (bounces_all_) {
      memcpy(bounced, span.data, rest);  // The first attempt has checksummed these bytes.
    } else {
      checksummer.pass(span.transfer, span.at, span.data, nullptr, direct);
      checksummer.pass(span.transfer, span.at + direct, span.data + direct, bounced, rest);
    }
  };
  split_spans(*job.batch, operation, bounces_all_, place);
}

// False if the operation has ended instead.
bool IoRequest::repeat_through_copy() {
  // Once it is abandoned, the caller's memory may be gone. Leaving the kernel's stage prevents that.
  Stage expected = Stage::kKernel;
  if (!stage_.compare_exchange_strong(expected, Stage::kWorker)) return false;
  if (job.operation->action == Action::kRead && !is_writable(*job.batch, *job.operation)) {
    error_ = EFAULT;
    return false;
  }
  bounces_all_ = true;
  return try_lay_out();
}

bool IoRequest::advance(int64_t result) {
  if (result == -EINTR || result == -EAGAIN) return stage_ == Stage::kAbandoned;
  if (result == -EFAULT && !bounces_all_) return !repeat_through_copy();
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
    auto deliver = [&](const Span& span, size_t direct, size_t bounce_at) {
      if (span.transfer->decoder) return decode_span(span, direct, bounce_, bounce_at);
      if (!span.data) return;
      checksummer.pass(span.transfer, span.at, span.data, nullptr, direct);
      if (size_t rest = span.size - direct)
        checksummer.pass(span.transfer, span.at + direct, bounce_->data + bounce_at,
                         span.data + direct, rest);
    };
    split_spans(*job.batch, operation, bounces_all_, deliver);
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
