// The main loop of every Hopper GEMM: a producer thread loads tiles by TMA, and consumer warpgroups
// multiply them with wgmma.
//
// A stage holds the wgmma's left operand and then its right one. Either is stored in 8 KB blocks of
// 64 rows by 64 of K, whichever of the two is contiguous. So layouts change only descriptors and
// the wgmma's transpose bits, and one kernel serves all four.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/sm90/params.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tk::gemm {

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
                       BatchIndex batch, int first_depth = 0, int rows = kRows)
      : map_(map),
        k_major_(layout.k_major),
        sharing_(sharing),
        first_row_(first_row),
        first_depth_(first_depth),
        rows_(rows),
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

  TK_DEVICE int bytes() const { return rows_ * kRowBytes; }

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
      const int row = sharing_.index * (rows_ / 2);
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
  int rows_;  // fewer than kRows only if K-major
  BatchIndex batch_;
};

// Stands for a tile that the helper warps fill.
template <int kRows>
struct NoLoader {
  static constexpr int kBytes = kRows * kRowBytes;

  TK_DEVICE void load(int, uint8_t*, uint64_t*) const {}
  TK_DEVICE void prefetch(int) const {}
};

template <class Loader>
TK_DEVICE int bytes_of(const Loader&) {
  return Loader::kBytes;
}

template <int kRows, int kDepth>
TK_DEVICE int bytes_of(const TileLoader<kRows, kDepth>& loader) {
  return loader.bytes();
}

template <class Left, class Right>
TK_DEVICE void produce(Pipeline& pipeline, uint8_t* stages, const Left& left, const Right& right,
                       int first_block, int block_count, int clipped_bytes) {
  const int stage_bytes = Left::kBytes + bytes_of(right);
  constexpr bool kLoadsLeft = !std::is_same_v<Left, NoLoader<Left::kBytes / kRowBytes>>;
  const int bytes = (kLoadsLeft ? Left::kBytes : 0) + bytes_of(right) - clipped_bytes;
#pragma unroll 1
  for (int block = first_block; block < first_block + block_count; ++block) {
    uint64_t* barrier = pipeline.acquire(bytes);
    uint8_t* stage = stages + pipeline.stage() * stage_bytes;
    left.load(block, stage, barrier);
    right.load(block, stage + Left::kBytes, barrier);
    pipeline.advance();
  }
}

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

// Multiplies the first kBlocks of the sums' blocks, as far as the instruction is wide.
template <class Instruction, int kLeftRows, int kBlocks, class Sums, class Callback>
TK_DEVICE void consume_with(Pipeline& pipeline, const ConsumerView& view, Sums& sums,
                            int block_count, Callback&& when_issued) {
  constexpr int kStageBytes = (kLeftRows + Instruction::kWidth) * kRowBytes;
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
        auto& values = reinterpret_cast<typename Instruction::Sums&>(sums.values[i]);
        Instruction::issue(values, left + i * (kBlockBytes >> 4), right, step);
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
