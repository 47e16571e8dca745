// Asynchronous copies of 16-byte vectors into shared memory.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/common/mma.cuh"

namespace tk::gemv {

TK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Value>
TK_DEVICE Value read_shared(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

// What does not exist becomes zeros. L2 gets the whole cache line.
TK_DEVICE void copy_vector(uint32_t target, const void* source, bool exists = true) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(target),
      "l"(source), "r"(uint32_t{exists})
      : "memory");
}

}  // namespace tk::gemv
