// The split product over quantised weights on Hopper. The portable kernel is bound by issuing
// instructions. Here TMA computes the addresses and wgmma reads x by itself, so the warps do little
// but unpack: the weights are the wgmma's left operand, in registers.
//
// A team takes a block of columns, and two teams may share x. It has two warpgroups that multiply,
// a warp that loads, and one that puts x into the order in which the weights are unpacked.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/tensor_map.cuh"
#include "kernels/gemv/scales.cuh"
#include "kernels/gemv/split.cuh"
#include "kernels/gemv/split.h"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tk::gemv {
namespace {

using namespace sm90;

constexpr int kTeamWarps = kBlockColumns / kChunkRows, kTeamThreads = kTeamWarps * kWarpThreads;
constexpr int kMostTeams = 2, kHelpers = 2;
// The sums are scaled once for each of these.
constexpr int kPartDepth = 128;
constexpr int kPrefetchedStages = 2;

constexpr int kTeamThreadsWithHelpers = kTeamThreads + kHelpers * kWarpThreads;
// 64 rows need more registers than the 96 of an equal share. The helpers of two teams are a
// warpgroup, which can give some up.
constexpr int kHelperRegisters = 32, kConsumerRegisters = 112;

// Moves a value that is the same across the warp to a uniform register, where wgmma wants it.
TK_DEVICE uint32_t uniform(uint32_t value) { return __reduce_or_sync(kAllLanes, value); }

TK_DEVICE void store_matrices(uint32_t address, uint4 pairs) {
  auto* row = static_cast<cute::uint128_t*>(__cvta_shared_to_generic(address));
  cute::SM90_U32x4_STSM_N::copy(pairs.x, pairs.y, pairs.z, pairs.w, *row);
}

struct Params : Split {
  int stages, stage_bytes;
  CUtensorMap x_map, weight_maps[kMaxGemvLayers];
};

// A cache line of each column. It holds x in panels, and for each team its weights and the scales
// and zero points of int4.
template <class Format, int kRows>
struct Stage {
  static constexpr int kDepth = kRowBytes * Format::kPieces / 2;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kInputBytes = kDepth / kChunkColumns * kPanelBytes;
  static constexpr int kWeightBytes = kBlockColumns * kRowBytes;
  static constexpr int kVectorDepth = Format::kPieces * kPieceValues;
  static constexpr int kGroupDepth = Format::kScalesSums ? kPartDepth : kVectorDepth;
  static constexpr int kGroups = Format::kPieces == 4 ? kDepth / kGroupDepth : 0;
  static constexpr int kScaleBytes = 2 * kBlockColumns, kGroupBytes = kScaleBytes + kBlockColumns;
  static constexpr int kTeamBytes =
      round_up(kWeightBytes + kGroups * kGroupBytes, kSwizzlePeriodBytes);
};

constexpr int kMostStages = 6;

// Before the stages.
struct alignas(kSwizzlePeriodBytes) Header {
  Job job;  // here, to save registers
  StageBarriers barriers[kMostStages];
  cutlass::arch::ClusterTransactionBarrier has_input[kMostStages];  // not yet reordered
};

// Of eight rows, the one that a lane reads. A quarter of a warp then meets each bank once.
TK_DEVICE int own_row() { return lane_index() / 8 + lane_index() / 4 % 2 * 4; }

// Of a vector in rows of 128 bytes.
TK_DEVICE uint32_t swizzled(uint32_t row, uint32_t vector) {
  return row * kRowBytes + (vector ^ row % 8) * kVectorBytes;
}

template <class Format, int kRows>
class WgmmaKernel {
  using T = typename Format::Half;
  using Stage = gemv::Stage<Format, kRows>;
  using Mma = Wgmma<T, kRows, true, true>;
  using Tile = Accumulator<1, kRows>;
  using Load = cute::SM90_TMA_LOAD_4D;
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr bool kIsShortOfRegisters = kRows == kMostBlockRows;

 public:
  TK_DEVICE WgmmaKernel(const Params& p, Header* header)
      : p_(p),
        header_(*header),
        job_(header->job),
        shared_(reinterpret_cast<uint8_t*>(header + 1)),
        pipeline_(header->barriers, p.stages, 1) {}

  TK_DEVICE void run() {
    const Job job(p_, shared_);
    if (job.rows <= 0) return;
    if (threadIdx.x == 0) {
      header_.job = job;
      for (int i = 0; i < p_.stages; ++i) header_.has_input[i].init(1);
      const int arrivals = kHelpers + (Stage::kGroups > 0) * kWarpThreads;
      pipeline_.initialise(teams() * kTeamWarps, teams() * arrivals);
    }
    // TMA will overwrite the table of experts.
    cute::tma_store_fence();
    __syncthreads();

    const int warp = warp_index(), helper = warp - teams() * kTeamWarps;
    team_ = helper < 0 ? warp / kTeamWarps : helper / kHelpers;
    if (helper < 0) {
      if (kIsShortOfRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(warp % kTeamWarps);
    } else {
      if (kIsShortOfRegisters) cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
      helper % kHelpers ? reorder() : produce();
    }
  }

 private:
  TK_DEVICE int teams() const { return kRows > kFewestBlockRows ? kMostTeams : p_.teams; }
  TK_DEVICE uint8_t* input() const { return shared_ + pipeline_.stage() * p_.stage_bytes; }
  TK_DEVICE uint8_t* weights() const {
    return input() + Stage::kInputBytes + team_ * Stage::kTeamBytes;
  }

  // A spare team repeats the other's work, and stores nothing.
  TK_DEVICE bool is_spare() const {
    return job_.column_index * teams() + team_ == p_.column_blocks();
  }
  TK_DEVICE int block() const { return job_.column_index * teams() + team_ - is_spare(); }

  TK_DEVICE Gemv::Layer layer_at(int place) const {
    Gemv::Layer layer = p_.layers[p_.layer_at(block(), place)];
    go_to_expert(layer, job_.expert);
    return layer;
  }

  TK_DEVICE void produce() {
    const int own_block = block();
    const auto for_each_box = [&](int k, auto function) {
#pragma unroll
      for (int place = 0; place < kBlockColumns; place += kWgmmaRows) {
        function(&p_.weight_maps[p_.layer_at(own_block, place)], place,
                 2 * uint32_t(k) / Format::kPieces, p_.column_at(own_block, place));
      }
    };
    // A lane copies one vector of a group's scales, or of its zero points.
    const int offset = lane_index() * kVectorBytes;
    const bool has_scales = offset < Stage::kScaleBytes;
    const int place = has_scales ? offset / 2 : (offset - Stage::kScaleBytes) % kBlockColumns;
    const Weight layer = layer_at(place);
    const int column = p_.column_at(block(), place);
    const char* array =
        has_scales ? layer.scales : reinterpret_cast<const char*>(layer.zero_points);
    const auto for_each_vector = [&](int k, auto function) {
#pragma unroll
      for (int group = 0; group < Stage::kGroups && offset < Stage::kGroupBytes; ++group) {
        const int depth = k + group * Stage::kGroupDepth;
        function(group, array + (scale_index(layer, column, depth) << has_scales),
                 array && column < layer.columns && depth < job_.end_k);
      }
    };

    // Safe while the previous kernel still writes, because L2 is coherent.
    const bool is_leader = cute::elect_one_sync();
    if (is_leader) cute::prefetch_tma_descriptor(&p_.x_map);
    const int prefetched_end = min(job_.first_k + kPrefetchedStages * Stage::kDepth, job_.end_k);
#pragma unroll 1
    for (int k = job_.first_k; k < prefetched_end; k += Stage::kDepth) {
      for_each_vector(k, [](int, const char* source, bool exists) {
        if (exists) prefetch_to_l2(source);
      });
      for_each_box(k, [&](const CUtensorMap* map, int, int byte, int first) {
        if (is_leader) Load::PREFETCH::copy(map, byte, first, job_.expert, 0);
      });
    }
    wait_for_previous_kernel();

    const Hint hint = p_.row_blocks.value() == 1 ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
#pragma unroll 1
    for (int k = job_.first_k; k < job_.end_k; k += Stage::kDepth, pipeline_.advance()) {
      if (is_leader) {
        uint64_t* barrier = pipeline_.acquire(Stage::kWeightBytes);
        if (team_ == 0) load_input(k);
        for_each_box(k, [&](const CUtensorMap* map, int place, int byte, int first) {
          Load::copy(map, barrier, uint64_t(hint), weights() + place * kRowBytes, byte, first,
                     job_.expert, 0);
        });
      }
      __syncwarp();
      const uint32_t target = shared_address(weights()) + Stage::kWeightBytes + offset;
      for_each_vector(k, [&](int group, const char* source, bool exists) {
        copy_vector(target + group * Stage::kGroupBytes, source, exists);
      });
      if (Stage::kGroups > 0) pipeline_.arrive_after_copies();
    }
    // Any earlier, its blocks would be placed unevenly.
    let_next_kernel_start();
    commit_copies();
    wait_for_copies<0>();
  }

  TK_DEVICE void load_input(int k) const {
    auto& barrier = header_.has_input[pipeline_.stage()];
    barrier.arrive_and_expect_tx(Stage::kInputBytes);
#pragma unroll
    for (int panel = 0; panel < Stage::kDepth / kChunkColumns; ++panel) {
      Load::copy(&p_.x_map, reinterpret_cast<uint64_t*>(&barrier), uint64_t(Hint::EVICT_NORMAL),
                 input() + panel * Stage::kPanelBytes, k + panel * kChunkColumns, job_.first_row, 0,
                 0);
    }
  }

  // Four lanes hold four adjacent vectors of weights, and a step takes one piece from each. So x is
  // read as they would read it, and stmatrix writes it where wgmma looks for those lanes' pairs.
  TK_DEVICE void reorder() {
    constexpr int kPieces = Format::kPieces, kRowVectors = kRowBytes / kVectorBytes;
    constexpr int kBatch = kIsShortOfRegisters ? 4 : 2 * kPieces;
    const int lane = lane_index();
    const auto at = [&](int row, unsigned vector) {
      return vector / kRowVectors * Stage::kPanelBytes + swizzled(row, vector % kRowVectors);
    };
    const uint32_t source = at(lane / 4, lane % 4 * kPieces), target = at(lane % 8, lane / 8);
#pragma unroll 1
    for (int k = job_.first_k; k < job_.end_k; k += Stage::kDepth, pipeline_.advance()) {
      header_.has_input[pipeline_.stage()].wait(pipeline_.phase());
#pragma unroll 1
      for (int row = 8 * team_; row < job_.rows; row += 8 * teams()) {
#pragma unroll 1
        for (int first = 0; first < 2 * kPieces; first += kBatch) {
          const uint32_t start =
              shared_address(input()) + row * kRowBytes + first / 2 * Stage::kPanelBytes;
          uint4 vectors[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            vectors[i] = read_shared<uint4>((start + source ^ i % kPieces * kVectorBytes) +
                                            at(0, i / kPieces * 4 * kPieces));
          }
          __syncwarp();
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const uint32_t address =
                (start + target ^ i % 2 * kRowBytes / 2) + i / 2 * Stage::kPanelBytes;
            store_matrices(address, Format::reorder(vectors[i]));
          }
        }
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane == 0) pipeline_.arrive();
    }
  }

  // A lane has the columns at `place` and `place + 8`.
  TK_DEVICE void consume(int warp) {
    const int lane = lane_index(), place = warp * kChunkRows + own_row();
    const Gemv::Layer layer = layer_at(warp * kChunkRows);
    const int column = p_.column_at(block(), place);
    const int stages = ceil_div(unsigned(job_.end_k - job_.first_k), Stage::kDepth);
    const uint32_t team_offset = Stage::kInputBytes + team_ * Stage::kTeamBytes;
    const uint32_t row_offset = team_offset + swizzled(place, lane % 4);
    wait_for_previous_kernel();

    Tile sums;
    const float biases[] = {job_.bias<T>(layer, column), job_.bias<T>(layer, column + 8)};
#pragma unroll
    for (int i = 0; i < Tile::kValuesPerBlock; ++i) sums.values[0][i] = biases[i / 2 % 2];

    // With 8 bits a lane holds its columns' scales, or its warp's for one of the next 32 stages.
    uint32_t held[2];
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, pipeline_.advance()) {
#pragma unroll
      for (int h = 0; Stage::kGroups == 0 && stage % kWarpThreads == 0 && h < 2; ++h) {
        const int k = min(job_.first_k + (stage + lane) * kPartDepth, p_.k - 1);
        const uint32_t index = scale_index(layer, min(column + 8 * h, layer.columns - 1), k);
        held[h] = Format::prepare(layer, scale_at(layer, index)).step;
      }
      pipeline_.wait_until_full();
      const uint32_t start = shared_address(input());
      const auto scale_of = [&](int h, int first) -> Scale {
        if constexpr (Stage::kGroups == 0) {
          return {__shfl_sync(kAllLanes, held[h], 1 << layer.depth_shift < p_.k ? stage : lane)};
        } else {
          const int group = first / Stage::kGroupDepth + (Format::kScalesSums ? 0 : lane % 4);
          const uint32_t scales =
              start + team_offset + Stage::kWeightBytes + group * Stage::kGroupBytes;
          const int own = place + 8 * h;
          const uint32_t zero_point =
              layer.zero_points ? read_shared<uint8_t>(scales + Stage::kScaleBytes + own) : kMiddle;
          return Format::prepare(layer, {read_shared<uint16_t>(scales + 2 * own), zero_point});
        }
      };
#pragma unroll
      for (int first = 0; first < Stage::kDepth; first += kPartDepth) {
        multiply(sums, uniform(start), start + row_offset, first, scale_of);
      }
      pipeline_.release(pipeline_.stage());
    }

    finish(sums);
  }

  TK_DEVICE void finish(const Tile& sums) const {
    const int lane = lane_index(),
              place = threadIdx.x / kWarpThreads % kTeamWarps * kChunkRows + own_row();
    Job job = job_;
    if (is_spare()) job.rows = 0;
    const auto store = [&](float* target, int64_t stride) {
#pragma unroll
      for (int i = 0; i < Tile::kValuesPerBlock; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (row < job.rows) target[row * stride + place + i / 2 % 2 * 8] = sums.values[0][i];
      }
    };
    if (p_.finishes_apart) {
      return store(p_.sums_at(job.split, job.first_row, block()),
                   int64_t{p_.column_blocks()} * kBlockColumns);
    }
    // The sums replace the stages.
    cutlass::arch::NamedBarrier::sync(teams() * kTeamThreads, 0);
    float* own_sums = reinterpret_cast<float*>(shared_) + team_ * kRows * kSumsStride;
    store(own_sums, kSumsStride);
    finish_together<T, kTeamWarps>(p_, job, block(), own_sums);
  }

  // The part of a stage from `first` on. A step unpacks while the one before multiplies. `row` is
  // the address of the lane's first vector, from which the swizzle leads to the others.
  template <class Scales>
  static TK_DEVICE void multiply(Tile& sums, uint32_t x, uint32_t row, int first, Scales scale_of) {
    constexpr int kStepDepth = 2 * Mma::kDepth, kSpanDepth = 4 * Stage::kVectorDepth;
    Tile unscaled;
    Tile& target = Format::kScalesSums ? unscaled : sums;
    const Scale scales[] = {scale_of(0, first), scale_of(1, first)};
    uint4 vectors[2];
#pragma unroll
    for (int step = first; step < first + kPartDepth; step += kStepDepth) {
      const int piece = step % kSpanDepth / kStepDepth;
#pragma unroll
      for (int h = 0; piece == 0 && h < 2; ++h) {
        vectors[h] = read_shared<uint4>((row ^ step / Stage::kVectorDepth * kVectorBytes) +
                                        8 * h * kRowBytes);
      }
      const uint4 upper = Format::piece(vectors[0], piece, scales[0]);
      const uint4 lower = Format::piece(vectors[1], piece, scales[1]);
      const uint4 operands[] = {{upper.x, lower.x, upper.y, lower.y},
                                {upper.z, lower.z, upper.w, lower.w}};
      if (step == first) target.fence();
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0, depth = step; i < 2; ++i, depth += Mma::kDepth) {
        const uint32_t panel = depth / kChunkColumns * Stage::kPanelBytes;
        Mma::issue(target.values[0], operands[i],
                   (x & 0x3ffff) / kVectorBytes + panel / kVectorBytes,
                   depth % kChunkColumns / Mma::kDepth, !Format::kScalesSums || depth > first);
      }
      cute::warpgroup_commit_batch();
      if (kIsShortOfRegisters) cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
    target.fence();
#pragma unroll
    for (int i = 0; Format::kScalesSums && i < Tile::kValuesPerBlock; ++i) {
      sums.values[0][i] += unscaled.values[0][i] * __uint_as_float(scales[i / 2 % 2].step);
    }
  }

  const Params& p_;
  Header& header_;
  const Job& job_;
  uint8_t* shared_;
  Pipeline pipeline_;
  int team_;
};

template <class Format, int kRows>
__global__ void __launch_bounds__(kMostTeams* kTeamThreadsWithHelpers, 1)
    wgmma_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  WgmmaKernel<Format, kRows>(p, reinterpret_cast<Header*>(shared)).run();
}

int blocks_per_sm(const Split& p) { return kMostTeams / p.teams; }

Params with_maps(const Split& split) {
  Params p{split};
  // One of size 1 may have any stride.
  const auto dimension = [](int size, int64_t stride) {
    return MapDimension{size, size > 1 ? stride : 0};
  };
  encode_tensor_map(p.x_map, const_cast<void*>(p.x), p.dtype, p.k,
                    {dimension(p.m, p.x_stride), {}, {}}, p.block_rows);
  for (int i = 0; i < kMaxGemvLayers; ++i) {
    const Weight& layer = p.layers[i];
    if (layer.columns == 0) continue;
    encode_tensor_map(p.weight_maps[i], const_cast<char*>(layer.values), DType::kUInt8,
                      2 * p.k / pieces_of(p.weight_dtype),
                      {dimension(layer.columns, layer.row_bytes),
                       dimension(p.experts.count, layer.expert_bytes),
                       {}},
                      kWgmmaRows);
  }
  return p;
}

}  // namespace

bool suits_wgmma(const Device& device, const Gemv& p) {
  // TMA does not broadcast.
  const auto is_mapped = [](int64_t size, int64_t stride) { return size <= 1 || stride > 0; };
  const auto suits = [&](const Weight& layer) {
    if (!is_mapped(layer.columns, layer.row_bytes)) return false;
    if (!is_mapped(p.experts.count, layer.expert_bytes)) return false;
    if (p.weight_dtype != DType::kUInt8) {
      const int depth = 1 << layer.depth_shift;
      return depth >= p.k || (depth == kPartDepth && layer.column_shift > 0);
    }
    return layer.column_shift == 0 && layer.columns % kVectorBytes == 0 &&
           is_vector_aligned(layer.scales) && is_vector_aligned(layer.zero_points);
  };
  return device.arch == 90 && !is_half(p.weight_dtype) && is_mapped(p.m, p.x_stride) &&
         std::all_of(p.layers, p.layers + kMaxGemvLayers,
                     [&](const Weight& layer) { return layer.columns == 0 || suits(layer); });
}

Split split_for_wgmma(const Device& device, const Gemv& problem) {
  Split p(problem, kMostBlockRows);
  // Sharing halves the work on x, but leaves fewer blocks to fill the GPU.
  if (p.block_rows > kFewestBlockRows || p.tiles() > device.sm_count) p.teams = kMostTeams;
  const auto most_parts = [&](auto room_for) {
    int parts = kMaxClusterSize;
    while (parts > 1 && p.tiles() > room_for(parts) * blocks_per_sm(p)) --parts;
    return parts;
  };
  Split apart = p;
  apart.finishes_apart = true;
  p.divide_k(most_parts([&](int parts) { return device.max_clusters[parts]; }));
  apart.divide_k(most_parts([&](int parts) { return device.sm_count / parts; }));
  // Clusters leave some SMs idle, but a second kernel takes as long as this much of K.
  constexpr int kFinishingDepth = 512;
  return apart.split_depth + kFinishingDepth <= p.split_depth ? apart : p;
}

void launch_wgmma(const Queue& queue, const Split& split) {
  Params p = with_maps(split);
  with_format(p.dtype, p.weight_dtype, p.has_short_groups, [&](auto format) {
    using Format = decltype(format);
    if constexpr (kIsQuantized<Format>) {
      with_block_rows(p, [&](auto rows) {
        using Stage = gemv::Stage<Format, decltype(rows)::value>;
        p.stage_bytes = Stage::kInputBytes + p.teams * Stage::kTeamBytes;
        const int room = hopper_shared_bytes(blocks_per_sm(p)) - sizeof(Header);
        p.stages = std::min(room / p.stage_bytes, kMostStages);
        const Grid grid =
            p.grid(p.teams * kTeamThreadsWithHelpers, sizeof(Header) + p.stages * p.stage_bytes);
        launch_overlapping<wgmma_kernel<Format, decltype(rows)::value>>(queue, grid, p);
      });
    }
  });
}

}  // namespace tk::gemv
