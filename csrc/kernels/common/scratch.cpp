#include "kernels/common/scratch.h"

#include <atomic>
#include <random>

namespace tk {

uint64_t next_token() {
  constexpr uint64_t kStep = 2 * 0x9e3779b97f4a7c15;
  static std::atomic<uint64_t> token = [] {
    std::random_device random;
    return uint64_t{random()} << 32 | random() | 1;
  }();
  return token.fetch_add(kStep, std::memory_order_relaxed);
}

}  // namespace tk
