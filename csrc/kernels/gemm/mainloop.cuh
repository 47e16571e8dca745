// The main loop of every Hopper GEMM: a producer thread loads tiles by TMA, and consumer warpgroups
// multiply them with wgmma.
//
// A stage holds the wgmma's left operand and then its right one. Either is stored in 8 KB blocks of
// 64 rows by 64 of K, whichever of the two is contiguous. So layouts change only descriptors and
// the wgmma's transpose bits, and one kernel serves all four.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/container/tuple.hpp>

#include <utility>

#include "kernels/common/numeric.cuh"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/pipeline.cuh"

namespace tk::gemm {

constexpr int kRowBytes = kBlockK * kOperandBytes;
constexpr int kBlockBytes = kWgmmaRows * kRowBytes;

// The blocks of a cluster that need the same tile. Each loads a part and multicasts it.
struct Sharing {
  int count = 1;
  int index = 0;
  uint16_t mask = 0;
};

// Loads an operand's rows `first_row` to `first_row + kRows`, in blocks of kDepth elements of K
// that count from `first_depth`.
template <int kRows, int kDepth = kBlockK>
class TileLoader {
 public:
  static constexpr int kBytes = kRows * kRowBytes;

  TK_DEVICE TileLoader(const CUtensorMap& map, OperandLayout layout, Sharing sharing, int first_row,
                       BatchIndex batch, int first_depth = 0)
      : map_(map),
        k_major_(layout.k_major),
        sharing_(sharing),
        first_row_(first_row),
        first_depth_(first_depth),
        batch_{batch.inner * layout.batch_steps[0], batch.outer * layout.batch_steps[1]} {}

  TK_DEVICE void load(int k_block, uint8_t* tile, uint64_t* barrier) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    for_each_box(k_block, [&](int offset, int inner, int outer) {
      if (sharing_.count > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map_, barrier, sharing_.mask, kHint, tile + offset,
                                               inner, outer, batch_.inner, batch_.outer);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(&map_, barrier, kHint, tile + offset, inner, outer,
                                     batch_.inner, batch_.outer);
      }
    });
  }

  // Safe while another kernel still writes the operand, because L2 is coherent.
  TK_DEVICE void prefetch(int k_block) const {
    for_each_box(k_block, [&](int, int inner, int outer) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map_, inner, outer, batch_.inner, batch_.outer);
    });
  }

 private:
  template <class Function>
  TK_DEVICE void for_each_box(int k_block, Function&& function) const {
    const int start = first_depth_ + k_block * kDepth;
    // Sharers split the box's outer dimension; there are at most two.
    if (k_major_) {
      const int row = sharing_.index * (kRows / 2);
      function(row * kRowBytes, start, first_row_ + row);
    } else {
      const int depth = sharing_.index * (kBlockK / 2);
#pragma unroll
      for (int block = 0; block < kRows / kWgmmaRows; ++block) {
        function(block * kBlockBytes + depth * kRowBytes, first_row_ + block * kWgmmaRows,
                 start + depth);
      }
    }
  }

  const CUtensorMap& map_;
  bool k_major_;
  Sharing sharing_;
  int first_row_, first_depth_;
  BatchIndex batch_;
};

// Loads two matrices' rows as the halves of one tile.
template <int kRows>
struct StackedLoader {
  using Half = TileLoader<kRows / 2>;
  static constexpr int kBytes = 2 * Half::kBytes;

  Half top, bottom;

  TK_DEVICE void load(int k_block, uint8_t* tile, uint64_t* barrier) const {
    top.load(k_block, tile, barrier);
    bottom.load(k_block, tile + Half::kBytes, barrier);
  }

  TK_DEVICE void prefetch(int k_block) const {
    top.prefetch(k_block);
    bottom.prefetch(k_block);
  }
};

template <class Left, class Right>
TK_DEVICE void produce(Pipeline& pipeline, uint8_t* stages, const Left& left, const Right& right,
                       int first_block, int block_count) {
  constexpr int kStageBytes = Left::kBytes + Right::kBytes;
#pragma unroll 1
  for (int block = first_block; block < first_block + block_count; ++block) {
    uint64_t* barrier = pipeline.acquire(kStageBytes);
    uint8_t* stage = stages + pipeline.stage() * kStageBytes;
    left.load(block, stage, barrier);
    right.load(block, stage + Left::kBytes, barrier);
    pipeline.advance();
  }
}

// A thread's share of a warpgroup's (64 * kBlocks) x kColumns tile. Value 4 * j + 2 * h + e of a
// block lies in row 16 * warp + 8 * h + lane / 4 and column 8 * j + 2 * (lane % 4) + e.
template <int kBlockCount, int kColumnCount>
struct Accumulator {
  static constexpr int kBlocks = kBlockCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kValuesPerBlock = kColumns / 2;

  float values[kBlocks][kValuesPerBlock];

  template <class Function>
  TK_DEVICE void for_each(Function&& function) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kValuesPerBlock; ++i) function(values[block][i]);
    }
  }

  // Keeps the compiler from moving accesses across the asynchronous wgmmas.
  TK_DEVICE void fence() {
    for_each([](float& value) { cute::warpgroup_fence_operand(value); });
  }
};

template <class Element, int kColumns, bool kLeftKMajor, bool kRightKMajor>
struct Wgmma {
  static constexpr int kSteps = 4;  // per stage
  static constexpr int kDepth = kRowBytes / kSteps / sizeof(Element);

  using Major = cute::SM90::GMMA::Major;
  using Value = std::conditional_t<
      sizeof(Element) == 1, cute::float_e4m3_t,
      std::conditional_t<std::is_same_v<Element, __half>, cute::half_t, cute::bfloat16_t>>;
  using Shape = cute::tuple<cute::Int<kWgmmaRows>, cute::Int<kColumns>, cute::Int<kDepth>>;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Value, Value, float, Shape,
                                                         (kLeftKMajor ? Major::K : Major::MN),
                                                         (kRightKMajor ? Major::K : Major::MN)>());

  // Addresses are shared-memory addresses in units of 16 bytes, as descriptors hold them.
  static TK_DEVICE void issue(float (&sums)[kColumns / 2], uint32_t left, uint32_t right, int step,
                              bool adds = true) {
    fma(sums, descriptor<kLeftKMajor>(left, step), descriptor<kRightKMajor>(right, step), adds,
        std::make_index_sequence<kColumns / 2>{});
  }

 private:
  template <bool kKMajor>
  static TK_DEVICE uint64_t descriptor(uint32_t address, int step) {
    constexpr uint32_t kStepBytes = kDepth * (kKMajor ? sizeof(Element) : kRowBytes);
    // The leading offset leads to the next 64 rows; K-major layouts ignore it.
    constexpr uint32_t kLeadingOffset = kBlockBytes >> 4 << 16;
    constexpr uint32_t kStrideOffset = kSwizzlePeriodBytes >> 4;
    constexpr uint32_t kSwizzle = static_cast<uint32_t>(cute::SM90::GMMA::LayoutType::B128) << 30;
    const uint32_t low = address + (step * kStepBytes >> 4) + kLeadingOffset;
    return uint64_t{kStrideOffset | kSwizzle} << 32 | low;
  }

  template <size_t... kIndices>
  static TK_DEVICE void fma(float (&sums)[kColumns / 2], uint64_t left, uint64_t right, bool adds,
                            std::index_sequence<kIndices...>) {
    using cute::SM90::GMMA::ScaleOut;
    Atom::fma(left, right, sums[kIndices]..., adds ? ScaleOut::One : ScaleOut::Zero);
  }
};

// What one consumer warpgroup multiplies: the left tile's rows from `first_row`, by the right tile.
struct ConsumerView {
  const uint8_t* stages;
  int first_row;
  bool left_k_major, right_k_major;

  // In a descriptor's units. Within a cluster, the bits above that field hold the block's rank.
  TK_DEVICE uint32_t address() const {
    return (cute::cast_smem_ptr_to_uint(stages) & 0x3ffff) >> 4;
  }
};

// Multiplies the first kBlocks of the sums' blocks.
template <class Instruction, int kLeftRows, int kBlocks, class Sums, class Callback>
TK_DEVICE void consume_with(Pipeline& pipeline, const ConsumerView& view, Sums& sums,
                            int block_count, Callback&& when_issued) {
  constexpr int kStageBytes = (kLeftRows + Sums::kColumns) * kRowBytes;
  const uint32_t first_stage = view.address();
  int previous_stage = -1;
  sums.fence();
#pragma unroll 1
  for (int block = 0; block < block_count; ++block) {
    const uint32_t stage = first_stage + pipeline.stage() * (kStageBytes >> 4);
    const uint32_t left = stage + view.first_row * (kRowBytes >> 4);
    const uint32_t right = stage + kLeftRows * (kRowBytes >> 4);
    pipeline.wait_until_full();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Instruction::kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        Instruction::issue(sums.values[i], left + i * (kBlockBytes >> 4), right, step);
      }
    }
    cute::warpgroup_commit_batch();
    // This block's wgmmas stay in flight while the previous stage goes back to the producer.
    cute::warpgroup_wait<1>();
    if (previous_stage >= 0) pipeline.release(previous_stage);
    previous_stage = pipeline.stage();
    pipeline.advance();
  }
  when_issued();
  cute::warpgroup_wait<0>();
  sums.fence();
  if (previous_stage >= 0) pipeline.release(previous_stage);
}

// Sets `sums` to the product of the next `block_count` stages. `when_issued` runs while the last
// wgmmas are still in flight. The last kIdleBlocks of the sums stay zero.
template <class Element, int kLeftRows, int kIdleBlocks = 0, class Sums, class Callback>
TK_DEVICE void consume(Pipeline& pipeline, const ConsumerView& view, Sums& sums, int block_count,
                       Callback&& when_issued) {
  constexpr int kColumns = Sums::kColumns, kBlocks = Sums::kBlocks - kIdleBlocks;
  const auto run = [&](auto right_k_major) {
    constexpr bool kRight = decltype(right_k_major)::value;
    if (view.left_k_major) {
      consume_with<Wgmma<Element, kColumns, true, kRight>, kLeftRows, kBlocks>(
          pipeline, view, sums, block_count, when_issued);
    } else {
      consume_with<Wgmma<Element, kColumns, false, kRight>, kLeftRows, kBlocks>(
          pipeline, view, sums, block_count, when_issued);
    }
  };
  sums.for_each([](float& value) { value = 0; });
  // A tile narrower than a block can only be K-major.
  if constexpr (kColumns >= kWgmmaRows) {
    if (!view.right_k_major) return run(std::false_type{});
  }
  run(std::true_type{});
}

}  // namespace tk::gemm
