// A block takes one row of logits in two passes. The second runs backwards, so that it starts on
// what the first left in L2.

// A bad target must be reported in release builds too.
#undef NDEBUG
#include <algorithm>
#include <cassert>
#include <cfloat>

#include "kernels/activation/functions.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/loss/per_row.cuh"

namespace tk {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kLoadsPerStep = 4;

// Of some logits. `exponentials` is the sum of exp(logit - largest).
template <class T>
struct Statistics {
  float largest = -FLT_MAX;  // finite, so that logits of -inf give zeros and not NaNs
  float exponentials = 0;
  float sum = 0;

  TK_DEVICE float exponential(float logit) const {
    return Transcendentals<T>::scaled_exp(1, logit - largest);
  }

  TK_DEVICE void raise_to(float candidate) {
    const float before = largest;
    largest = fmaxf(before, candidate);
    exponentials *= exponential(before);
  }

  TK_DEVICE void add_over_warp() {
    float all = largest;
    for (int lanes = 16; lanes > 0; lanes /= 2) all = fmaxf(all, __shfl_xor_sync(~0u, all, lanes));
    raise_to(all);
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      exponentials += __shfl_xor_sync(~0u, exponentials, lanes);
      sum += __shfl_xor_sync(~0u, sum, lanes);
    }
  }

  TK_DEVICE void add_over_block() {
    __shared__ float3 of_warp[kMaxThreads / 32];
    const unsigned lane = threadIdx.x % 32;
    add_over_warp();
    if (lane == 0) of_warp[threadIdx.x / 32] = {largest, exponentials, sum};
    __syncthreads();
    *this = {};
    if (lane < blockDim.x / 32) *this = {of_warp[lane].x, of_warp[lane].y, of_warp[lane].z};
    add_over_warp();
  }
};

// Without kTransforms, the softmax takes the logits as they are.
template <class T, bool kTransforms>
class Row {
 public:
  TK_DEVICE Row(T* logits, const LogitsChunk& chunk)
      : vectors_(reinterpret_cast<uint4*>(logits)),
        classes_(chunk.classes),
        count_(ceil_div(classes_, kWidth)),
        per_step_(blockDim.x * kLoadsPerStep),
        cap_(chunk.softcap),
        scale_(cap_ > 0 ? chunk.logit_scale / cap_ : chunk.logit_scale) {}

  TK_DEVICE float transformed(float logit) const {
    if (!kTransforms) return logit;
    const float scaled = __fmul_rn(logit, scale_);
    if (cap_ == 0) return scaled;
    return __fmul_rn(cap_, sizeof(T) == 2 ? approximate_tanh(scaled) : tanhf(scaled));
  }

  TK_DEVICE Statistics<T> gather_statistics() const {
    Statistics<T> statistics;
    for (int first = threadIdx.x; first < count_; first += per_step_) {
      for_each_vector(first, [&](int index, float (&logits)[kWidth]) {
        float sum = 0;
        if (const int present = classes_ - index * kWidth; present < kWidth) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            sum += i < present ? logits[i] : 0;
            if (i >= present) logits[i] = -INFINITY;
          }
        } else {
          for (const float logit : logits) sum += logit;
        }
        float largest = logits[0];
        for (const float logit : logits) largest = fmaxf(largest, logit);
        if (largest > statistics.largest) statistics.raise_to(largest);
        float exponentials = 0;
        for (const float logit : logits) exponentials += statistics.exponential(logit);
        statistics.exponentials += exponentials;
        statistics.sum += sum;
      });
    }
    statistics.add_over_block();
    return statistics;
  }

  // Writes scale * (gain * softmax - the smoothed one-hot target), times the cap's derivative.
  TK_DEVICE void write_gradient(const Statistics<T>& statistics, int target, float smoothing,
                                float scale, float gain) const {
    const float factor = scale * gain / statistics.exponentials;
    const float inverse_cap = kTransforms && cap_ > 0 ? 1 / cap_ : 0;
    const float everywhere = -scale * smoothing / classes_, at_target = -scale * (1 - smoothing);
    for (int first = (count_ - 1) / per_step_ * per_step_ + threadIdx.x; first >= 0;
         first -= per_step_) {
      for_each_vector(first, [&](int index, float (&values)[kWidth]) {
        float grads[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          grads[i] = fmaf(statistics.exponential(values[i]), factor, everywhere);
        }
        if (index == target / kWidth) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) grads[i] += i == target % kWidth ? at_target : 0;
        }
        if (inverse_cap > 0) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            const float share = values[i] * inverse_cap;
            grads[i] *= fmaf(share, -share, 1);
          }
        }
        reinterpret_cast<Vector<T, kWidth>*>(vectors_)[index] = round_to<T>(grads);
      });
    }
  }

  TK_DEVICE void write_zeros() const {
    for (int index = threadIdx.x; index < count_; index += blockDim.x) vectors_[index] = {};
  }

 private:
  static constexpr int kWidth = kVectorBytes / sizeof(T);

  // Calls function(index, values) for this thread's vectors of one step, after loading them all.
  template <class Function>
  TK_DEVICE void for_each_vector(int first, Function&& function) const {
    uint4 loaded[kLoadsPerStep];
#pragma unroll
    for (int i = 0; i < kLoadsPerStep; ++i) {
      const int index = first + i * blockDim.x;
      loaded[i] = index < count_ ? __ldcg(vectors_ + index) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kLoadsPerStep; ++i) {
      const int index = first + i * blockDim.x;
      if (index >= count_) break;
      const uint32_t words[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
      float values[kWidth];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (sizeof(T) == 2) {
          const float2 pair = unpack_pair<T>(words[j]);
          values[2 * j] = pair.x;
          values[2 * j + 1] = pair.y;
        } else {
          values[j] = __uint_as_float(words[j]);
        }
      }
      for (float& value : values) value = transformed(value);
      function(index, values);
    }
  }

  uint4* vectors_;
  int classes_, count_, per_step_;
  float cap_, scale_;
};

template <class T, bool kTransforms>
__global__ void __launch_bounds__(kMaxThreads)
    cross_entropy(const __grid_constant__ LogitsChunk chunk) {
  T* logits = static_cast<T*>(chunk.logits) + blockIdx.x * chunk.row_stride;
  const Row<T, kTransforms> row(logits, chunk);
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (blockIdx.x >= *chunk.slots.used) return;
  const int index = chunk.slots.sources[blockIdx.x];
  if (index == kEmptySlot) {
    if (chunk.writes_gradient) row.write_zeros();
    return;
  }
  const int64_t target = read<int64_t>(chunk.target, index);
  const bool is_in_range = target >= 0 && target < chunk.classes;
  if (chunk.asserts && threadIdx.x == 0) {
    assert(is_in_range && "linear_cross_entropy: a target is out of range for the weight's rows");
  }

  // Read before the barrier in gather_statistics, after which it may be overwritten.
  const float chosen = is_in_range ? row.transformed(static_cast<float>(logits[target])) : NAN;
  const float weight = chunk.grad_losses.data ? read<float>(chunk.grad_losses, index) : 1;
  const Statistics<T> statistics = row.gather_statistics();
  const float smoothing = chunk.label_smoothing;
  const float log_sum = logf(statistics.exponentials);
  const float z = chunk.z_loss > 0 ? statistics.largest + log_sum : 0;
  if (threadIdx.x == 0) {
    float loss = statistics.largest - chosen + log_sum;
    if (smoothing > 0) {
      const float uniform = statistics.largest - statistics.sum / chunk.classes + log_sum;
      loss = (1 - smoothing) * loss + smoothing * uniform;
    }
    chunk.losses[index] = {loss + chunk.z_loss * z * z, true};
  }
  if (chunk.writes_gradient) {
    row.write_gradient(statistics, target, smoothing,
                       is_in_range ? chunk.gradient_scale * weight : NAN, 1 + 2 * chunk.z_loss * z);
  }
}

}  // namespace

void launch_cross_entropy(const Queue& queue, const LogitsChunk& chunk) {
  // Long rows get large blocks, so that few are in flight and those fit in L2.
  const int64_t row_bytes = int64_t{chunk.classes} * size_of(chunk.dtype);
  int threads = 64;
  while (threads < kMaxThreads && row_bytes > threads * 256) threads *= 2;
  const Grid grid{chunk.rows, threads};
  with_type(chunk.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (chunk.logit_scale != 1 || chunk.softcap > 0) {
      launch<cross_entropy<T, true>>(queue, grid, chunk);
    } else {
      launch<cross_entropy<T, false>>(queue, grid, chunk);
    }
  });
}

}  // namespace tk
