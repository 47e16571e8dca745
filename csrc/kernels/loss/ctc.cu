// A block walks one sequence's frames, and a thread holds a label's state and the blank's before
// it. The backward variables are the forward ones of the reversed sequence, so a gradient runs both
// at once, and the loss keeps nothing for it.
#include <cfloat>

#include "kernels/activation/functions.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/common/scratch.h"
#include "kernels/loss/ctc.h"

namespace tk::ctc {
namespace {

constexpr int kLanes = 32, kRowThreads = 128, kMostThreads = 1024;
constexpr float kLog2E = 1.4426950408889634f, kLog2ERest = 1.9259629911266175e-8f;

// digits * 2^exponent. A logarithm would lose digits as it grows, and cost more for each sum.
struct alignas(8) Probability {
  float digits, exponent;

  static TK_DEVICE Probability zero() { return {0, -INFINITY}; }

  static TK_DEVICE Probability from_log(float log) {
    const float whole = rintf(log * kLog2E);
    const float rest = fmaf(log, kLog2ERest, fmaf(log, kLog2E, -whole));
    return {approximate_exp2(fminf(fmaxf(rest, -1), 1)), whole};
  }

  TK_DEVICE Probability operator+(Probability other) const {
    const float larger = fmaxf(exponent, other.exponent), finite = fmaxf(larger, -FLT_MAX);
    return {digits * approximate_exp2(exponent - finite) +
                other.digits * approximate_exp2(other.exponent - finite),
            larger};
  }

  // With digits from 1 to 2.
  TK_DEVICE Probability operator*(Probability other) const {
    const float product = digits * other.digits;
    const int biased = __float_as_uint(product) >> 23 & 255;
    return {product * __uint_as_float((254 - biased) << 23),
            exponent + other.exponent + static_cast<float>(biased - 127)};
  }

  TK_DEVICE float over(Probability total) const {
    return digits / total.digits * approximate_exp2(exponent - total.exponent);
  }
};

struct alignas(16) Pair {
  Probability blank, label;
};

struct Sequence {
  int frames, labels;
  int64_t first_label, first_pair;
  bool is_bad = false;  // a length or a label is out of range

  TK_DEVICE bool is_walked() const { return !is_bad && labels <= frames; }
};

struct Params : Problem {
  Params(const Problem& problem, ScratchLayout& layout)
      : Problem(problem),
        most_pairs(most_labels() + 1),
        all_pairs(is_concatenated ? int64_t{width} + sequences : int64_t{sequences} * most_pairs),
        norms(layout.take<float2>(normalizes ? size_t{1} * frames * sequences : 0)),
        found(layout.take<Sequence>(sequences)),
        totals(layout.take<Probability>(sequences)),
        emissions(layout.take<float>(frames * all_pairs)),
        slots(layout.take<int2>(grad_scores.data ? all_pairs : 0)),
        paths(layout.take<Pair>(grad_scores.data ? 2 * frames * all_pairs : 0)) {}

  int most_pairs;
  int64_t all_pairs;
  float2* norms;  // of each row: its largest score, and the log of its sum beside that
  Sequence* found;
  Probability* totals;  // of each sequence's paths
  float* emissions;  // by frame: the log-probabilities of a sequence's labels, and then the blank's
  int2* slots;       // of each label: its class, and the first label that has the same
  Pair* paths;       // by direction, frame and pair. Backwards they lack the frame's own factor.
};

TK_DEVICE int64_t integer(const Strided& tensor, int64_t first, int64_t second = 0) {
  const int64_t at = first * tensor.strides[0] + second * tensor.strides[1];
  return tensor.dtype == DType::kInt64 ? reinterpret_cast<const int64_t*>(tensor.data)[at]
                                       : reinterpret_cast<const int32_t*>(tensor.data)[at];
}

template <class T>
TK_DEVICE T* row_of(const Strided& tensor, int frame, int sequence) {
  return reinterpret_cast<T*>(tensor.data) + frame * tensor.strides[0] +
         sequence * tensor.strides[1];
}

// The class of label `i`, or past the last one, the blank's.
TK_DEVICE int class_at(const Params& params, int index, const Sequence& sequence, int i) {
  return i < sequence.labels ? integer(params.targets, index, sequence.first_label + i)
                             : params.blank;
}

// A block for each sequence.
__global__ void __launch_bounds__(kRowThreads)
    ctc_sequences(const __grid_constant__ Params params) {
  __shared__ unsigned long long before;
  const int index = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t frames = integer(params.input_lengths, index);
  const int64_t labels = integer(params.target_lengths, index);
  bool is_bad = frames < 0 || frames > params.frames || labels < 0 || labels > params.width;
  if (threadIdx.x == 0) before = 0;
  __syncthreads();
  for (int i = threadIdx.x; params.is_concatenated && i < index; i += blockDim.x) {
    const int64_t length = integer(params.target_lengths, i);
    is_bad |= length < 0 || length > params.width;
    atomicAdd(&before, length);
  }
  is_bad = __syncthreads_or(is_bad);
  const int64_t first = before;
  is_bad = is_bad || first + labels > params.width;
  for (int i = threadIdx.x; !is_bad && i < labels; i += blockDim.x) {
    const int64_t label = integer(params.targets, index, first + i);
    is_bad = label < 0 || label >= params.classes;
  }
  is_bad = __syncthreads_or(is_bad);
  if (threadIdx.x > 0) return;
  Sequence sequence{params.frames, 0, first,
                    params.is_concatenated ? first + index : int64_t{index} * params.most_pairs,
                    is_bad};
  if (!is_bad) {
    sequence.frames = frames;
    sequence.labels = labels;
  }
  params.found[index] = sequence;
}

// A warp for each row. It gathers what the walk reads, while the row is in L1.
template <class T>
__global__ void __launch_bounds__(kRowThreads)
    ctc_emissions(const __grid_constant__ Params params) {
  const int row = (blockIdx.x * int64_t{kRowThreads} + threadIdx.x) / kLanes;
  const int frame = row / params.sequences, index = row % params.sequences;
  const int lane = threadIdx.x % kLanes;
  // If the next kernel started early, its few blocks would crowd onto the first SMs with room.
  wait_for_previous_kernel();
  if (frame >= params.frames) return;
  const Sequence sequence = params.found[index];
  const T* scores = row_of<T>(params.scores, frame, index);
  const auto score = [&](int i) -> float { return scores[i * params.scores.strides[2]]; };
  const auto reduced = [&](float value, auto term, auto combine) {
#pragma unroll 8
    for (int i = lane; i < params.classes; i += kLanes) value = combine(value, term(score(i)));
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
    }
    return value;
  };
  float peak = 0, log_sum = 0;
  if (params.normalizes) {
    peak =
        reduced(-INFINITY, [](float x) { return x; }, [](float x, float y) { return fmaxf(x, y); });
    log_sum = logf(reduced(
        0, [&](float x) { return expf(x - peak); }, [](float x, float y) { return x + y; }));
    if (lane == 0) params.norms[row] = {peak, log_sum};
  }
  if (!sequence.is_walked() || frame >= sequence.frames) return;
  float* emissions = params.emissions + frame * params.all_pairs + sequence.first_pair;
#pragma unroll 4
  for (int i = lane; i <= sequence.labels; i += kLanes) {
    emissions[i] = score(class_at(params, index, sequence, i)) - peak - log_sum;
  }
}

template <int kPairs>
TK_DEVICE Probability walk_frames(const Params& params, int index, const Sequence& sequence,
                                  bool is_reversed) {
  // Emissions are read a batch of frames ahead: a wait for one load is a wait for all.
  constexpr int kBatch = 8 / kPairs;
  __shared__ Probability passed[2][kMostThreads + 1], last[2];
  const int labels = sequence.labels, first = threadIdx.x * kPairs;
  const auto position_of = [&](int i) {
    return i < 0 || i >= labels ? labels : is_reversed ? labels - 1 - i : i;
  };
  const auto frame_at = [&](int step) {
    step = min(step, sequence.frames - 1);
    return is_reversed ? sequence.frames - 1 - step : step;
  };
  int positions[kPairs];
  bool may_skip[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    positions[i] = position_of(first + i);
    may_skip[i] = class_at(params, index, sequence, positions[i]) !=
                  class_at(params, index, sequence, position_of(first + i - 1));
  }

  // A frame's blank is read by one lane of each warp.
  float next_logs[kBatch][kPairs], next_blank;
  const auto fetch = [&](int start) {
    const auto row = [&](int slot) {
      return params.emissions + frame_at(start + slot) * params.all_pairs + sequence.first_pair;
    };
    if (start >= sequence.frames) return;
#pragma unroll
    for (int k = 0; k < kBatch * kPairs; ++k) {
      next_logs[k / kPairs][k % kPairs] = row(k / kPairs)[positions[k % kPairs]];
    }
    next_blank = row(threadIdx.x % kBatch)[labels];
  };
  fetch(0);

  // Before the first frame, every path stands on the first blank.
  Pair states[kPairs];
#pragma unroll
  for (Pair& each : states) each = {Probability::zero(), Probability::zero()};
  if (threadIdx.x == 0) {
    states[0].blank = {1, 0};
    passed[0][0] = passed[1][0] = last[1] = Probability::zero();
  }
  Pair* paths = params.paths + (is_reversed * params.frames + frame_at(0)) * params.all_pairs +
                sequence.first_pair + first;
  const int64_t pitch = is_reversed ? -params.all_pairs : params.all_pairs;
  const int stored = params.grad_scores.data ? labels + 1 - first : 0;
#pragma unroll 1
  for (int start = 0; start < sequence.frames; start += kBatch) {
    const auto of_frame = [](float value, int slot) { return __shfl_sync(~0u, value, slot); };
    const Probability blanks = Probability::from_log(next_blank);
    float logs[kBatch][kPairs];
#pragma unroll
    for (int k = 0; k < kBatch * kPairs; ++k)
      logs[k / kPairs][k % kPairs] = next_logs[k / kPairs][k % kPairs];
    fetch(start + kBatch);
#pragma unroll
    for (int slot = 0; slot < kBatch; ++slot, paths += pitch) {
      if (start + slot >= sequence.frames) break;
      passed[slot % 2][threadIdx.x + 1] = states[kPairs - 1].label;
      const Probability of_blank{of_frame(blanks.digits, slot), of_frame(blanks.exponent, slot)};
      __syncthreads();
      Probability previous = passed[slot % 2][threadIdx.x];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const Probability staying = states[i].label + states[i].blank;
        const Pair arriving{states[i].blank + previous,
                            staying + (may_skip[i] ? previous : Probability::zero())};
        previous = states[i].label;
        states[i] = {arriving.blank * of_blank,
                     arriving.label * Probability::from_log(logs[slot][i])};
        if (i < stored) paths[i] = is_reversed ? arriving : states[i];
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (first + i == labels) last[0] = states[i].blank;
    if (first + i == labels - 1) last[1] = states[i].label;
  }
  __syncthreads();
  return last[0] + last[1];
}

TK_DEVICE void find_slots(const Params& params, int index, const Sequence& sequence) {
  for (int i = threadIdx.x; i < sequence.labels; i += blockDim.x) {
    const int own = class_at(params, index, sequence, i);
    int slot = 0;
    while (class_at(params, index, sequence, slot) != own) ++slot;
    params.slots[sequence.first_pair + i] = {own, own == params.blank ? sequence.labels : slot};
  }
}

template <int kPairs>
__global__ void __launch_bounds__(kMostThreads) ctc_paths(const __grid_constant__ Params params) {
  const int index = blockIdx.x % params.sequences, role = blockIdx.x / params.sequences;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Sequence sequence = params.found[index];
  Probability total = sequence.is_bad ? Probability{NAN, 0} : Probability::zero();
  if (sequence.is_walked()) {
    if (role == 2) return find_slots(params, index, sequence);
    // Whole warps without a state leave, and a barrier then waits for the others alone.
    if (threadIdx.x / kLanes * kLanes * kPairs > sequence.labels) return;
    total = walk_frames<kPairs>(params, index, sequence, role == 1);
  }
  if (threadIdx.x > 0 || role > 0) return;
  params.totals[index] = total;
  if (params.grad_scores.data) return;
  const auto loss =
      static_cast<float>(0 - (log(double{total.digits}) + total.exponent * 0.6931471805599453));
  *row_of<float>(params.losses, index, 0) = params.zeroes_infinity && loss == INFINITY ? 0 : loss;
}

// A block for each row. A class's share of the paths is added up in fixed point, where the order of
// the terms does not matter.
template <class T>
__global__ void __launch_bounds__(kRowThreads) ctc_gradient(const __grid_constant__ Params params) {
  constexpr float kOne = 1u << 31;
  extern __shared__ unsigned shares[];
  const int frame = blockIdx.x / params.sequences, index = blockIdx.x % params.sequences;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Sequence sequence = params.found[index];
  const Probability total = params.totals[index];
  const int labels = sequence.labels;
  const bool is_infinite = total.digits == 0;
  const bool is_zero = frame >= sequence.frames || (is_infinite && params.zeroes_infinity);
  const bool is_finite = !is_infinite && isfinite(total.digits + total.exponent);
  const float grad = is_finite ? *row_of<float>(params.losses, index, 0) : NAN;
  const float2 norm = params.normalizes ? params.norms[blockIdx.x] : float2{};
  const T* scores = row_of<T>(params.scores, frame, index);
  T* out = row_of<T>(params.grad_scores, frame, index);
  // As in PyTorch, this is the gradient before a log-softmax, whether or not that is fused.
  const auto write = [&](int column, float share) {
    const auto score = static_cast<float>(scores[column * params.scores.strides[2]]);
    const float value = (expf(score - norm.x - norm.y) - share) * grad;
    out[column * params.grad_scores.strides[2]] = static_cast<T>(is_zero ? 0 : value);
  };
#pragma unroll 4
  for (int column = threadIdx.x; column < params.classes; column += kRowThreads) write(column, 0);
  if (is_zero || !is_finite) return;

  for (int i = threadIdx.x; i <= labels; i += kRowThreads) shares[i] = 0;
  __syncthreads();
  const Pair* forwards = params.paths + frame * params.all_pairs + sequence.first_pair;
  const Pair* backwards = forwards + params.frames * params.all_pairs;
  const int2* slots = params.slots + sequence.first_pair;
  const auto share = [&](Probability x, Probability y) {
    return __float2uint_rn((x * y).over(total) * kOne);
  };
  unsigned of_blanks = 0;
  for (int i = threadIdx.x; i <= labels; i += kRowThreads) {
    const Pair own = forwards[i];
    of_blanks += share(own.blank, backwards[labels - i].blank);
    if (i < labels)
      atomicAdd(shares + slots[i].y, share(own.label, backwards[labels - 1 - i].label));
  }
  of_blanks = __reduce_add_sync(~0u, of_blanks);
  if (threadIdx.x % kLanes == 0) atomicAdd(shares + labels, of_blanks);
  __syncthreads();
  for (int i = threadIdx.x; i <= labels; i += kRowThreads) {
    const int2 slot = i < labels ? slots[i] : int2{params.blank, labels};
    if (slot.y == i) write(slot.x, shares[i] / kOne);
  }
}

}  // namespace

size_t scratch_bytes(const Problem& problem) {
  ScratchLayout layout(nullptr);
  [[maybe_unused]] const Params measured(problem, layout);
  return layout.bytes();
}

void run(const Queue& queue, const Problem& problem, void* scratch) {
  ScratchLayout layout(scratch);
  const Params params(problem, layout);
  const int64_t rows = int64_t{problem.frames} * problem.sequences;
  const bool differentiates = problem.grad_scores.data != nullptr;
  launch<ctc_sequences>(queue, {problem.sequences, kRowThreads}, params);
  with_type(problem.scores.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (rows > 0) {
      launch<ctc_emissions<T>>(queue, {ceil_div(rows * kLanes, kRowThreads), kRowThreads}, params);
    }
    // A gradient's blocks go forwards, go backwards, and match the labels.
    const int64_t blocks = int64_t{problem.sequences} * (differentiates ? 3 : 1);
    with_index<2>(params.most_pairs > kMostThreads, [&](auto is_long) {
      constexpr int kPairs = is_long ? (kMostLabels + 1) / kMostThreads : 1;
      const int threads = round_up(ceil_div(params.most_pairs, kPairs), kLanes);
      launch<ctc_paths<kPairs>>(queue, {blocks, threads}, params);
    });
    if (differentiates) {
      const int shared_bytes = params.most_pairs * sizeof(unsigned);
      launch<ctc_gradient<T>>(queue, {rows, kRowThreads, shared_bytes}, params);
    }
  });
}

}  // namespace tk::ctc
