// A call's scratch memory, which arrives holding anything.
#pragma once

#include <cstddef>

#include "kernels/common/integer.h"

namespace tk {

constexpr size_t kScratchAlignment = 256;

// Divides the memory. Without any, it only measures.
class ScratchLayout {
 public:
  explicit ScratchLayout(void* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(size_t count) {
    T* taken = reinterpret_cast<T*>(start_ + bytes_);
    bytes_ += round_up(count * sizeof(T), kScratchAlignment);
    return taken;
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

// A mark that a launch writes to tell its own values from stale memory, which matches n of its bits
// with a chance of 2^-n. Tokens are odd, so never a cleared mark.
uint64_t next_token();

}  // namespace tk
