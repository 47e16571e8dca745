// Finds the states of a mask's tiles. A block takes a strip, and its warps take tiles in turn.
#include <cfloat>

#include "kernels/attention/tile_states.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"

namespace tk::attention {
namespace {

constexpr int kWarps = 8, kLanes = 32;
// Until the strip is done: the tile holds a value near the lowest finite one. That counts only in a
// row that has nothing higher.
constexpr int kHasFaint = 128;

struct Params {
  Mask mask;
  Visibility visibility;
  MaskStates states;
  int heads, strips, blocks;
  bool is_aligned;
};

template <class T>
constexpr float kLowest = std::is_same_v<T, __half> ? -65504.0f : -FLT_MAX;

template <class T>
class StripScan {
 public:
  TK_DEVICE StripScan(const Params& params, int batch, int head, int strip)
      : params_(params),
        band_(params.visibility.band(batch)),
        first_row_(strip * kStripRows),
        queries_(min(params.visibility.queries - first_row_, kStripRows)),
        rows_(params.mask.row_stride == 0 ? 1 : queries_),
        start_(params.mask.row<T>(batch, head, first_row_)) {}

  // For a whole warp.
  TK_DEVICE int scan(int block) {
    const int column = block * kBlockKeys + threadIdx.x % kLanesPerRow * kWidth;
    const int count = min(params_.visibility.keys - column, kWidth);
    int state = 0;
    if (count > 0) {
      const uint4 top = load(0, column, count);
#pragma unroll 1
      for (int first = threadIdx.x % kLanes / kLanesPerRow; first < rows_; first += kRowsPerStep) {
        // Rows past the end repeat the last one.
        const auto row = [&](int i) { return min(first + i * kRowsPerLoad, rows_ - 1); };
        uint4 loaded[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) loaded[i] = load(row(i), column, count);
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const uint4& bits = loaded[i];
          if ((bits.x ^ top.x) | (bits.y ^ top.y) | (bits.z ^ top.z) | (bits.w ^ top.w)) {
            state |= kRowsDiffer;
          }
          state |= inspect(bits, row(i), column);
        }
      }
    }
    return __reduce_or_sync(~0u, state);
  }

  // For the whole block, after its tiles.
  TK_DEVICE bool every_row_is_live() const {
    __shared__ unsigned long long live;
    if (threadIdx.x == 0) live = 0;
    __syncthreads();
    const uint64_t high = __reduce_or_sync(~0u, static_cast<unsigned>(live_rows_ >> 32));
    const uint64_t of_warp = high << 32 | __reduce_or_sync(~0u, static_cast<unsigned>(live_rows_));
    if (threadIdx.x % kLanes == 0) atomicOr(&live, of_warp);
    __syncthreads();
    return __popcll(live) == rows_;
  }

 private:
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  static constexpr int kLanesPerRow = kBlockKeys / kWidth, kRowsPerLoad = kLanes / kLanesPerRow;
  static constexpr int kLoads = 8, kRowsPerStep = kLoads * kRowsPerLoad;

  TK_DEVICE uint4 load(int row, int column, int count) const {
    const Mask& mask = params_.mask;
    const T* source = start_ + row * mask.row_stride;
    if (mask.column_stride == 0) return gather(source, 1);
    source += column;
    if (params_.is_aligned && count == kWidth) return *reinterpret_cast<const uint4*>(source);
    return gather(source, count);
  }

  // Columns past the end repeat the last one.
  static __device__ __noinline__ uint4 gather(const T* source, int count) {
    Vector<T, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.values[i] = source[min(i, count - 1)];
    uint4 bits;
    memcpy(&bits, &values, sizeof(bits));
    return bits;
  }

  TK_DEVICE int inspect(const uint4& bits, int row, int column) {
    const uint32_t any = bits.x | bits.y | bits.z | bits.w;
    if constexpr (sizeof(T) == 1) {
      const bool all = (bits.x & bits.y & bits.z & bits.w) == 0x01010101;
      return (any != 0 ? kLive : 0) | (all ? 0 : kNeedsMask);
    } else {
      // One row of the mask that stands for all queries must be live where each of them sees it.
      const int first = band_.first_key(first_row_ + (rows_ == 1 ? queries_ - 1 : row)) - column;
      const int end = band_.end_key(first_row_ + row) - column;
      unsigned live = (1 << kWidth) - 1;
      int state = 0;
      // `(1 - mask) * -10000` gives negative zeros.
      constexpr uint32_t kSigns = sizeof(T) == 2 ? 0x80008000 : 0x80000000;
      if ((any & ~kSigns) != 0) {
        Vector<T, kWidth> values;
        memcpy(&values, &bits, sizeof(bits));
        state = kNeedsMask;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const auto value = static_cast<float>(values.values[i]);
          if (value <= kLowest<T> / 2) live ^= 1 << i;
          if (value != -INFINITY) state |= value <= kLowest<T> * 0.99f ? kHasFaint : kLive;
        }
      } else {
        state = kLive;
      }
      const auto below = [](int index) { return (1u << min(max(index, 0), kWidth)) - 1; };
      if (live & below(end) & ~below(first)) live_rows_ |= uint64_t{1} << row;
      return state;
    }
  }

  const Params& params_;
  Band band_;
  int first_row_, queries_, rows_;
  const T* start_;
  uint64_t live_rows_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kLanes) scan_mask(const __grid_constant__ Params params) {
  const int strip = blockIdx.x % params.strips, matrix = blockIdx.x / params.strips;
  const int head = matrix % params.heads, batch = matrix / params.heads;
  uint8_t* states = params.states.strip(batch, head, strip);
  let_next_kernel_start();
  wait_for_previous_kernel();
  StripScan<T> scan(params, batch, head, strip);
  for (int block = threadIdx.x / kLanes; block < params.blocks; block += kWarps) {
    const int state = scan.scan(block);
    if (threadIdx.x % kLanes == 0) states[block] = state;
  }
  if constexpr (sizeof(T) > 1) {
    const int faint_becomes = scan.every_row_is_live() ? 0 : kLive;
    for (int block = threadIdx.x; block < params.blocks; block += kWarps * kLanes) {
      if (states[block] & kHasFaint) states[block] = (states[block] & ~kHasFaint) | faint_becomes;
    }
  }
}

// Reading a window's bias once more would take longer than any tile that it could spare.
bool is_one_tile(const Problem& problem) {
  return problem.mask.is_additive() && problem.mask.row_stride != 0 &&
         problem.visibility.queries <= kStripRows && problem.visibility.keys <= kBlockKeys;
}

__global__ void mark_mixed(const __grid_constant__ MaskStates states) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  *states.strip(0, 0, 0) = kLive | kNeedsMask | kRowsDiffer;
}

}  // namespace

MaskScan::MaskScan(const Problem& problem) : problem_(problem) {
  const Mask& mask = problem.mask;
  const Visibility& visibility = problem.visibility;
  if (!mask || problem.packing) return;
  // Whether an additive mask's tile can be skipped depends on the band.
  const bool by_batch = mask.batch_stride != 0 || (mask.is_additive() && visibility.key_lengths);
  const bool by_strip = mask.row_stride != 0 || (mask.is_additive() && visibility.is_banded());
  batches_ = by_batch ? problem.batches : 1;
  heads_ = mask.head_stride != 0 ? problem.heads : 1;
  strips_ = by_strip ? ceil_div(visibility.queries, kStripRows) : 1;
  blocks_ = ceil_div(visibility.keys, kBlockKeys);
  if (is_one_tile(problem)) batches_ = heads_ = 1;
}

MaskStates MaskScan::launch(const Queue& queue, void* memory) const {
  const Mask& mask = problem_.mask;
  if (!mask) return {};
  const int64_t per_head = int64_t{strips_} * blocks_;
  const MaskStates states{static_cast<uint8_t*>(memory), batches_ > 1 ? heads_ * per_head : 0,
                          heads_ > 1 ? per_head : 0, strips_ > 1 ? blocks_ : 0};
  if (is_one_tile(problem_)) {
    tk::launch<mark_mixed>(queue, {1, 1}, states);
    return states;
  }
  const int64_t strides = mask.batch_stride | mask.head_stride | mask.row_stride;
  const bool is_aligned =
      is_vector_aligned(mask.data) && strides * size_of(mask.dtype) % kVectorBytes == 0;
  const Params params{mask, problem_.visibility, states, heads_, strips_, blocks_, is_aligned};
  const Grid grid{int64_t{batches_} * heads_ * strips_, kWarps * kLanes};
  if (mask.dtype == DType::kBool) {
    tk::launch<scan_mask<uint8_t>>(queue, grid, params);
  } else if (mask.dtype == DType::kFloat16) {
    tk::launch<scan_mask<__half>>(queue, grid, params);
  } else if (mask.dtype == DType::kBFloat16) {
    tk::launch<scan_mask<__nv_bfloat16>>(queue, grid, params);
  } else {
    tk::launch<scan_mask<float>>(queue, grid, params);
  }
  return states;
}

}  // namespace tk::attention
