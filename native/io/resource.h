// Something that a call holds in the store: segments, pins or a share of a memory budget.
#pragma once

namespace kvflash {

// Each kind also releases itself when it is destroyed. Every call needs the GIL.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  virtual ~Resource() = default;

  // Releasing again does nothing.
  virtual void release() = 0;
};

}  // namespace kvflash
