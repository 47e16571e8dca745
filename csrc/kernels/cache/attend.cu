// A block takes up to 8 query heads of one key head, and its warps split the keys. Keys and values
// go from global memory straight into the tensor cores' operands. While SMs are idle, blocks split
// the keys too. On Hopper a cluster merges their results, and otherwise a second kernel.
#include <algorithm>

#include "kernels/activation/functions.cuh"
#include "kernels/cache/head.cuh"

namespace tk {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kBlockHeads = 8;
constexpr int kTileKeys = 16;
constexpr int kLongestInCluster = 2048;
constexpr int kKeysPerClusterBlock = 64, kKeysPerBlock = 256;
constexpr int kMostSplits = 32;
constexpr int kPrefetchedKeys = 512;
constexpr float kLog2E = 1.4426950408889634f;

struct Params : DecodeAttention {
  int group, head_blocks, splits;
  bool is_cluster;
  // For each head and split: the weighted sum of values, then the largest score and the total
  // weight.
  float* partials;

  TK_HOST_DEVICE int partial_size() const { return head_size + 2; }
};

// Volatile, since they are read again after the previous kernel has ended.
struct Bounds {
  int64_t start, end;

  TK_DEVICE Bounds(const Params& p, int batch)
      : start(p.starts.data ? at(p.starts, batch) : 0), end(at(p.ends, batch)) {}

  static TK_DEVICE int64_t at(const DecodeAttention::Positions& positions, int batch) {
    const int64_t index = batch * positions.stride;
    return positions.are_int64 ? static_cast<const volatile int64_t*>(positions.data)[index]
                               : static_cast<const volatile int32_t*>(positions.data)[index];
  }
};

// The keys of a block, from the newest back. So key 0 of the first split is the one to write.
struct Span {
  int first_slot, count, capacity;

  TK_DEVICE Span(const Params& p, Bounds bounds, int split) : capacity(p.capacity) {
    const int64_t all = bounds.end - max(bounds.start, int64_t{0});
    const int visible = max(min(all, int64_t{p.window}), int64_t{0});
    const int share = round_up(ceil_div(visible, p.splits), kTileKeys);
    const int later = min(split * share, visible);
    count = min(share, visible - later);
    first_slot = (bounds.end - 1 - later) % capacity;
    if (first_slot < 0) first_slot += capacity;
  }

  TK_DEVICE int slot(int key) const { return first_slot - key + (key > first_slot ? capacity : 0); }
};

TK_DEVICE float weight_of(float score, float largest) {
  return approximate_exp2(score - (largest == -INFINITY ? 0 : largest));
}

// A warp's running softmax over tiles of keys. Lane l has the scores of head l / 4, and the sums of
// the heads 2 * (l % 4) and the next, for 8 features of every 64.
template <class T, int kFeatures>
class Softmax {
 public:
  static constexpr int kTiles = kFeatures == 64 ? 2 : 1;
  static constexpr int kKeys = kTiles * kTileKeys;
  static constexpr int kPartialSize = kFeatures + 4;

  TK_DEVICE Softmax(const Params& p, const T* keys, const T* values)
      : p_(p), keys_(keys + 8 * column()), values_(values + 8 * row()) {}

  TK_DEVICE void load_keys(const Span& span, int first) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      load_row<32>(k_[i], keys_, p_.keys.row_stride, span, first + 8 * i + row(), 8 * column());
    }
  }

  TK_DEVICE void load_values(const Span& span, int first) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      load_row<64>(v_[i], values_, p_.values.row_stride, span, first + key_of(i), 8 * row());
    }
  }

  // For the one that was not in the cache when its tile was loaded.
  TK_DEVICE void set_first_key(const T* key, const T* value) {
#pragma unroll
    for (int j = 0; j < kFeatures / 32; ++j) {
      if (row() == 0) k_[0][j] = *reinterpret_cast<const uint4*>(key + 32 * j + 8 * column());
    }
#pragma unroll
    for (int j = 0; j < kFeatures / 64; ++j) {
      if (column() == 0) v_[0][j] = *reinterpret_cast<const uint4*>(value + 64 * j + 8 * row());
    }
  }

  // Takes in the tile that is loaded, and loads the next as its registers become free.
  TK_DEVICE void add(const Span& span, int first, int next, const T* query, const T* bias) {
    float products[2 * kTiles][4] = {};
#pragma unroll
    for (int j = 0; j < kFeatures / 32; ++j) {
      const uint4 q = *reinterpret_cast<const uint4*>(query + 32 * j + 8 * column());
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) mma_vectors<T>(products[i], q, {}, k_[i][j]);
    }
    if (next < span.count) load_keys(span, next);
    float scores[4 * kTiles];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) scores[i] = products[i / 2][i % 2] * p_.scale;
    if (p_.softcap != 0 || bias) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int key = first + key_of(i);
        if (p_.softcap != 0) scores[i] = p_.softcap * tanhf(__fdividef(scores[i], p_.softcap));
        if (bias && key < span.count) scores[i] += float(bias[span.slot(key)]);
      }
    }

    const float previous = largest_;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      scores[i] = first + key_of(i) < span.count ? scores[i] * kLog2E : -INFINITY;
      largest_ = fmaxf(largest_, scores[i]);
    }
    largest_ = fmaxf(largest_, __shfl_xor_sync(kAllLanes, largest_, 1));
    largest_ = fmaxf(largest_, __shfl_xor_sync(kAllLanes, largest_, 2));
    const float decay = weight_of(previous, largest_);
    total_ *= decay;
#pragma unroll
    for (float& score : scores) total_ += score = weight_of(score, largest_);
    add_values(scores, {__shfl_sync(kAllLanes, decay, 8 * column()),
                        __shfl_sync(kAllLanes, decay, 8 * column() + 4)});
    if (next < span.count) load_values(span, next);
  }

  // A partial result for each of the first `heads` heads.
  TK_DEVICE void store(float* partials, int heads) {
    total_ += __shfl_xor_sync(kAllLanes, total_, 1);
    total_ += __shfl_xor_sync(kAllLanes, total_, 2);
    if (row() < heads && column() == 0) {
      *reinterpret_cast<float2*>(partials + row() * kPartialSize + kFeatures) = {largest_, total_};
    }
    partials += 2 * column() * kPartialSize + 8 * row();
#pragma unroll
    for (int i = 0; i < kFeatures / 16; ++i) {
      const int odd = i % 2, pair = i & 2, j = i / 4;
      const auto &low = sums_[j][pair], &high = sums_[j][pair + 1];
      if (2 * column() + odd < heads) {
        *reinterpret_cast<float4*>(partials + odd * kPartialSize + 64 * j + 2 * pair) = {
            low[odd], low[odd + 2], high[odd], high[odd + 2]};
      }
    }
  }

 private:
  static TK_DEVICE int row() { return threadIdx.x % kWarpThreads / 4; }
  static TK_DEVICE int column() { return threadIdx.x % 4; }
  // Within a tile, of a lane's score i.
  static TK_DEVICE int key_of(int i) { return i / 2 * 8 + 2 * column() + i % 2; }

  template <int kStep>
  TK_DEVICE void load_row(uint4 (&vectors)[kFeatures / kStep], const T* rows, uint32_t stride,
                          const Span& span, int key, int feature) const {
    const T* source = rows + uint64_t{uint32_t(span.slot(key))} * stride;
    const int features = key < span.count ? p_.head_size - feature : 0;
#pragma unroll
    for (int j = 0; j < kFeatures / kStep; ++j) {
      vectors[j] = vector_or_zeros(source + j * kStep, j * kStep < features);
    }
  }

  // sums.T += values.T @ weights.T, for which a register pairs one feature of two keys.
  TK_DEVICE void add_values(const float (&weights)[4 * kTiles], const float (&decays)[2]) {
#pragma unroll
    for (int j = 0; j < kFeatures / 64; ++j) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[j][pair][i] *= decays[i % 2];
#pragma unroll
        for (int i = 0; i < 4 * kTiles; i += 4) {
          const auto paired = [&](int key, bool is_odd) {
            return __byte_perm((&v_[key][j].x)[pair], (&v_[key + 1][j].x)[pair],
                               is_odd ? 0x7632 : 0x5410);
          };
          const auto both = [&](int key) { return pack_pair<T>(weights[key], weights[key + 1]); };
          mma<T>(sums_[j][pair], {paired(i, 0), paired(i, 1), paired(i + 2, 0), paired(i + 2, 1)},
                 {both(i), both(i + 2)});
        }
      }
    }
  }

  const Params& p_;
  const T *keys_, *values_;
  uint4 k_[2 * kTiles][kFeatures / 32], v_[4 * kTiles][kFeatures / 64];
  float sums_[kFeatures / 64][4][4] = {};
  float largest_ = -INFINITY, total_ = 0;
};

struct Merged {
  float sum = 0, largest = -INFINITY, total = 0;

  // Takes in up to 8 partial results that are `stride` apart, and have `size` features each.
  TK_DEVICE void add(const float* partials, int count, int stride, int size, int feature) {
    Merged each[kWarps + 1];
    each[kWarps] = *this;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float* partial = partials + i * stride;
      if (i < count) {
        const float2 scores = *reinterpret_cast<const float2*>(partial + size);
        each[i] = {partial[feature], scores.x, scores.y};
      }
      largest = fmaxf(largest, each[i].largest);
    }
    sum = total = 0;
#pragma unroll
    for (const Merged& part : each) {
      const float weight = weight_of(part.largest, largest);
      sum += weight * part.sum;
      total += weight * part.total;
    }
  }

  TK_DEVICE float value() const { return total == 0 ? 0 : __fdividef(sum, total); }
};

#if __CUDA_ARCH__ >= 900
TK_DEVICE void arrive_in_cluster() { __cluster_barrier_arrive(); }
TK_DEVICE void wait_for_cluster() { __cluster_barrier_wait(); }
TK_DEVICE float* in_first_block(float* own) {
  return static_cast<float*>(__cluster_map_shared_rank(own, 0));
}
#else
TK_DEVICE void arrive_in_cluster() {}
TK_DEVICE void wait_for_cluster() {}
TK_DEVICE float* in_first_block(float* own) { return own; }
#endif

// The queries, then the new key and the new value.
constexpr int kMostPrepared = kBlockHeads + 2;
constexpr int kPreparedPadding = 32;

template <class T, int kFeatures>
__global__ void __launch_bounds__(kThreads, 1)
    decode_attention_kernel(const __grid_constant__ Params p) {
  using Own = Softmax<T, kFeatures>;
  constexpr int kStride = kFeatures + kPreparedPadding, kPerLane = kFeatures / kWarpThreads;
  extern __shared__ __align__(kVectorBytes) char shared[];
  T* prepared = reinterpret_cast<T*>(shared);
  float* partials = reinterpret_cast<float*>(prepared + kMostPrepared * kStride);
  let_next_kernel_start();

  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  const int split = blockIdx.x % p.splits, head_block = blockIdx.x / p.splits % p.head_blocks;
  const int sheet = blockIdx.x / p.splits / p.head_blocks;
  const int batch = sheet / p.key_heads, key_head = sheet % p.key_heads;
  const int first_head = key_head * p.group + head_block * kBlockHeads;
  const int heads = min(kBlockHeads, p.group - head_block * kBlockHeads);
  const bool writes = split == 0 && p.k.data;
  T *keys = row_of<T>(p.keys, batch, key_head), *values = row_of<T>(p.values, batch, key_head);
  const int own_head = min(lane / 4, heads - 1), first_key = warp * Own::kKeys;
  const T* bias = p.bias.data ? row_of<T>(p.bias, batch, first_head + own_head) : nullptr;
  const auto head_at = [&](int item) {
    const bool is_query = item < heads, is_value = item == heads + 1;
    const T* x = is_query ? row_of<T>(p.q, batch, first_head + item)
                          : row_of<T>(is_value ? p.v : p.k, batch, key_head);
    const void* weight = is_query ? p.q_norm_weight : is_value ? nullptr : p.k_norm_weight;
    return Head<T, kPerLane>(p, batch, 0, x, weight, is_value ? 0 : p.rotated);
  };
  Head<T, kPerLane> head = head_at(warp);
  T* out = row_of<T>(p.out, batch, first_head);
  float* gathered = partials + kWarps * min(p.group, kBlockHeads) * Own::kPartialSize;
  float* results = p.is_cluster ? in_first_block(gathered)
                                : p.partials + (int64_t{batch} * p.heads + first_head) * p.splits *
                                                   p.partial_size();
  results += split * p.partial_size();
  if (p.is_cluster) arrive_in_cluster();

  // The bounds may not be final yet. If they turn out to be, no load has waited for them.
  const Bounds guess(p, batch);
  Span span(p, guess, split);
  constexpr int kLine = kCacheLineBytes / sizeof(T);
  for (const void* weight : {p.q_norm_weight, p.k_norm_weight}) {
    if (weight && threadIdx.x * kLine < p.head_size) {
      prefetch_to_l2(static_cast<const T*>(weight) + threadIdx.x * kLine);
    }
  }
  for (int key = threadIdx.x; key < min(span.count, kPrefetchedKeys); key += kThreads) {
    for (int feature = 0; feature < p.head_size; feature += kLine) {
      prefetch_to_l2(keys + span.slot(key) * p.keys.row_stride + feature);
      prefetch_to_l2(values + span.slot(key) * p.values.row_stride + feature);
    }
  }
  Own softmax(p, keys, values);
  wait_for_previous_kernel();

  const Bounds bounds(p, batch);
  softmax.load_keys(span, first_key);
  softmax.load_values(span, first_key);
#pragma unroll 1
  for (int item = warp; item < heads + 2 * writes; item += kWarps) {
    if (item != warp) head = head_at(item);
    T features[kPerLane];
    head.prepare(p, features);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) prepared[item * kStride + head.feature(i)] = features[i];
  }
  if (bounds.start != guess.start || bounds.end != guess.end) {
    span = Span(p, bounds, split);
    softmax.load_keys(span, first_key);
    softmax.load_values(span, first_key);
  }
  __syncthreads();

  const T *new_key = prepared + heads * kStride, *new_value = new_key + kStride;
  if (writes && warp == 0) softmax.set_first_key(new_key, new_value);
  if (writes && head_block == 0 && warp == kWarps - 1 && 8 * lane < p.head_size) {
    const auto write = [&](T* rows, int64_t stride, const T* row) {
      reinterpret_cast<uint4*>(rows + span.first_slot * stride)[lane] =
          reinterpret_cast<const uint4*>(row)[lane];
    };
    write(keys, p.keys.row_stride, new_key);
    write(values, p.values.row_stride, new_value);
  }
#pragma unroll 1
  for (int key = first_key; key < span.count; key += kWarps * Own::kKeys) {
    softmax.add(span, key, key + kWarps * Own::kKeys, prepared + own_head * kStride, bias);
  }
  softmax.store(partials + warp * heads * Own::kPartialSize, heads);
  __syncthreads();

  const auto for_each_feature = [&](auto function) {
#pragma unroll 1
    for (int index = threadIdx.x; index < heads * kFeatures; index += kThreads) {
      if (index % kFeatures < p.head_size) function(index / kFeatures, index % kFeatures);
    }
  };
  // The first block of a cluster is running by now, and may be written to.
  if (p.is_cluster) wait_for_cluster();
  for_each_feature([&](int head, int feature) {
    Merged merged;
    merged.add(partials + head * Own::kPartialSize, kWarps, heads * Own::kPartialSize, kFeatures,
               feature);
    if (p.splits == 1) {
      out[head * p.out.head_stride + feature] = T(merged.value());
      return;
    }
    float* target = results + head * p.splits * p.partial_size();
    target[feature] = merged.sum;
    if (feature < 2) target[p.head_size + feature] = feature ? merged.total : merged.largest;
  });
  if (!p.is_cluster) return;
  arrive_in_cluster();
  wait_for_cluster();
  if (split != 0) return;
  for_each_feature([&](int head, int feature) {
    Merged merged;
    merged.add(gathered + head * p.splits * p.partial_size(), p.splits, p.partial_size(),
               p.head_size, feature);
    out[head * p.out.head_stride + feature] = T(merged.value());
  });
}

// A block takes a head, and a thread a feature.
template <class T>
__global__ void __launch_bounds__(kMaxDecodeHeadSize)
    merge_kernel(const __grid_constant__ Params p) {
  let_next_kernel_start();
  const float* partials = p.partials + int64_t{blockIdx.x} * p.splits * p.partial_size();
  T* out = row_of<T>(p.out, blockIdx.x / p.heads, blockIdx.x % p.heads) + threadIdx.x;
  wait_for_previous_kernel();
  Merged merged;
#pragma unroll 2
  for (int split = 0; split < p.splits; split += kWarps) {
    merged.add(partials + split * p.partial_size(), p.splits - split, p.partial_size(), p.head_size,
               threadIdx.x);
  }
  *out = T(merged.value());
}

Params plan(const Device& device, const DecodeAttention& problem) {
  const int group = problem.heads / problem.key_heads;
  Params p{problem, group, ceil_div(group, kBlockHeads)};
  const int64_t room = device.sm_count / (int64_t{p.batch} * p.key_heads * p.head_blocks);
  if (device.arch == 90 && p.window <= kLongestInCluster) {
    // Clusters cannot use every SM.
    const int most = std::min(ceil_div(p.window, kKeysPerClusterBlock), kMaxClusterSize);
    p.splits = std::clamp<int64_t>(room / 2, 1, most);
    p.is_cluster = p.splits > 1;
  } else {
    p.splits =
        std::clamp<int64_t>(room, 1, std::min(ceil_div(p.window, kKeysPerBlock), kMostSplits));
  }
  return p;
}

}  // namespace

size_t decode_attention_scratch_bytes(const Device& device, const DecodeAttention& problem) {
  const Params p = plan(device, problem);
  return p.splits == 1 || p.is_cluster
             ? 0
             : sizeof(float) * p.batch * p.heads * p.splits * p.partial_size();
}

const char* launch_decode_attention(const Queue& queue, const DecodeAttention& problem,
                                    void* scratch) {
  Params p = plan(queue.device, problem);
  p.partials = static_cast<float*>(scratch);
  with_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    with_index<3>((p.head_size > 64) + (p.head_size > 128), [&](auto log) {
      constexpr int kFeatures = 64 << decltype(log)::value;
      const int cluster = p.is_cluster ? p.splits : 1;
      const int partials = (kWarps + cluster) * std::min(p.group, kBlockHeads);
      const int bytes = kMostPrepared * (kFeatures + kPreparedPadding) * sizeof(T) +
                        partials * Softmax<T, kFeatures>::kPartialSize * sizeof(float);
      const int64_t blocks = int64_t{p.batch} * p.key_heads * p.head_blocks * p.splits;
      launch_overlapping<decode_attention_kernel<T, kFeatures>>(
          queue, {blocks, kThreads, bytes, cluster}, p);
    });
    if (p.splits > 1 && !p.is_cluster) {
      launch_overlapping<merge_kernel<T>>(queue, {int64_t{p.batch} * p.heads, p.head_size}, p);
    }
  });
  return p.splits == 1 || p.is_cluster ? "decode_attention" : "decode_attention and merge";
}

}  // namespace tk
