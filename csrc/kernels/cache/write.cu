#include "kernels/cache/write.h"
#include "kernels/common/launch.cuh"

namespace tk {
namespace {

constexpr int kThreads = 256;

// Here a feature is one unit of the copy.
struct Params : CacheWrite {
  int64_t rows;  // of a head, counted from its start
};

template <class Unit>
__global__ void __launch_bounds__(kThreads) write_cache_kernel(const Params p) {
  let_next_kernel_start();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t feature = index % p.features, row = index / p.features % p.rows;
  const int64_t sheet = index / p.features / p.rows;
  const int64_t head = sheet % p.heads, batch = sheet / p.heads;
  wait_for_previous_kernel();
  if (batch >= p.batch) return;

  const int64_t start = p.starts_are_int64
                            ? static_cast<const int64_t*>(p.starts)[batch * p.start_stride]
                            : static_cast<const int32_t*>(p.starts)[batch * p.start_stride];
  const int64_t position = (start % p.length + p.length + row) % p.length;
  const auto at = [&](const CacheWrite::Rows& tensor, int64_t row) {
    const auto& strides = tensor.strides;
    return reinterpret_cast<Unit*>(tensor.data + batch * strides[0] + head * strides[1] +
                                   row * strides[2] + feature * strides[3]);
  };
  *at(p.out, position) = *(row < p.count ? at(p.values, row) : at(p.cache, position));
}

bool has_whole_vectors(const CacheWrite& problem) {
  int64_t offsets = problem.features * problem.element_bytes;
  for (const auto& [data, strides] : {problem.out, problem.cache, problem.values}) {
    if (strides[3] != problem.element_bytes) return false;
    offsets |= reinterpret_cast<intptr_t>(data) | strides[0] | strides[1] | strides[2];
  }
  return offsets % kVectorBytes == 0;
}

template <class Unit>
void launch_with(const Queue& queue, const Params& p) {
  const int64_t units = p.batch * p.heads * p.rows * p.features;
  if (units > 0) launch<write_cache_kernel<Unit>>(queue, {ceil_div(units, kThreads), kThreads}, p);
}

}  // namespace

const char* launch_cache_write(const Queue& queue, const CacheWrite& problem) {
  const bool is_in_place = problem.out.data == problem.cache.data;
  Params p{problem, is_in_place ? problem.count : problem.length};
  if (has_whole_vectors(problem)) {
    p.features /= kVectorBytes / p.element_bytes;
    p.out.strides[3] = p.cache.strides[3] = p.values.strides[3] = kVectorBytes;
    launch_with<uint4>(queue, p);
  } else if (p.element_bytes == 2) {
    launch_with<uint16_t>(queue, p);
  } else if (p.element_bytes == 4) {
    launch_with<uint32_t>(queue, p);
  } else {
    launch_with<uint64_t>(queue, p);
  }
  return is_in_place ? "write_cache in place" : "write_cache copy";
}

}  // namespace tk
