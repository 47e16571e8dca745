#pragma once

#include <array>

#include "kernels/common/device.h"

namespace tk {

// out[b, h, (starts[b] + i) % length] = values[b, h, i]. Its other rows are the cache's.
struct CacheWrite {
  struct Rows {
    char* data;
    std::array<int64_t, 4> strides;  // in bytes: batch, head, row, feature
  };

  Rows out, cache, values;
  const void* starts;
  int64_t start_stride;
  bool starts_are_int64;
  int element_bytes;
  int64_t batch, heads, length, count, features;
};

// Touches only the new rows if `out` is the cache. Returns the kernel's name.
const char* launch_cache_write(const Queue& queue, const CacheWrite& problem);

}  // namespace tk
