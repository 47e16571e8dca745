// Fusion::kExpertGate. TMA cannot gather, so the helper warps copy the tokens with cp.async.
//
// A tile is pairs of chunks of the layer's columns: of the gate and of `up`, or else neighbours. An
// origin's column counts one chunk for each pair.
#pragma once

#include "kernels/gemm/sm90/forms/gate.cuh"
#include "kernels/gemm/sm90/forms/grouped.cuh"

namespace tk::gemm {

TK_DEVICE WarpOrigin chunk_of_layer(const Gate& gate, WarpOrigin origin, int chunk) {
  if (gate.pairing != Pairing::kHalves) origin.column = 2 * origin.column + chunk * kChunkColumns;
  return origin;
}

// One helper warp's share of a tile's rows.
template <int kRows>
class RowGatherer {
 public:
  template <class Params>
  TK_DEVICE RowGatherer(const Params& params, int first_row, int row_end, int warp)
      : tokens_(params.tokens), depth_(params.depth) {
    const int row = warp * kRowsPerWarp + lane_index() / kLanesPerRow;
    const int vector = lane_index() % kLanesPerRow;
    column_ = vector * kWidth;
    offset_ = row * kRowBytes + (vector ^ row) * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int own = first_row + row + i * kRowsPerCopy;
      sources_[i] = own < row_end ? params.sources[own] : -1;
    }
  }

  // Rows past the group's end keep what the stage held, and are never stored.
  TK_DEVICE void load(int k_block, uint8_t* tile) const {
    const int column = k_block * kBlockK + column_;
    const int bytes = min(max(depth_ - column, 0), kWidth) * kOperandBytes;
    const char* start =
        static_cast<const char*>(tokens_.data) + (bytes ? column * int64_t{kOperandBytes} : 0);
    const uint32_t pitch = tokens_.row_stride * kOperandBytes;
    const uint32_t target = cute::cast_smem_ptr_to_uint(tile) + offset_;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // The address is made here, or the compiler would keep all of them in registers.
      asm volatile(
          "{ .reg .pred p; .reg .u64 a; setp.ge.s32 p, %1, 0; mad.wide.u32 a, %1, %2, %3;"
          "@p cp.async.cg.shared.global [%0], [a], 16, %4; }" ::"r"(target +
                                                                    i * kSwizzlePeriodBytes),
          "r"(sources_[i]), "r"(pitch), "l"(start), "r"(bytes)
          : "memory");
    }
  }

 private:
  static constexpr int kWidth = kVectorBytes / kOperandBytes, kLanesPerRow = kBlockK / kWidth;
  static constexpr int kRowsPerWarp = kWarpThreads / kLanesPerRow;
  static constexpr int kRowsPerCopy = kHelperWarps * kRowsPerWarp, kCopies = kRows / kRowsPerCopy;
  static_assert(kRowsPerCopy * kRowBytes == kSwizzlePeriodBytes);

  const Matrix& tokens_;
  int depth_, column_, offset_;
  int sources_[kCopies];
};

struct GatheredOperands : StackedOperands {
  struct Params : StackedOperands::Params {
    Matrix tokens;
    const int* sources;
    int depth;
    Gate gate;
  };
  static constexpr Major kA = Major::kK;
  static constexpr bool kGathers = true;
  template <int kRows>
  using Gatherer = RowGatherer<kRows>;

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    const int chunks = launch.tile().n / kChunkColumns;
    params.b = launch.describe_b(params.b_map, 0, chunks);
    launch.describe_b(params.up_map, 1, chunks);
    params.tokens = launch.first.a;
    params.sources = launch.gemm.sources;
    params.depth = launch.first.k;
    params.gate = launch.gemm.gate;
  }

  template <class AllParams>
  static TK_DEVICE void prefetch_descriptors(const AllParams& params) {
    cute::prefetch_tma_descriptor(&params.b_map);
    cute::prefetch_tma_descriptor(&params.up_map);
  }

  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    using Pair = StackedLoader<TileLoader<kChunkColumns>>;
    const auto chunk = [&](const CUtensorMap& map, int pair, int index) {
      const WarpOrigin corner = origin.moved(0, pair * kChunkColumns);
      const int column = chunk_of_layer(block.params.gate, corner, index).column;
      return TileLoader<kChunkColumns>(map, block.b_layout(), block.b_sharing(), column,
                                       origin.batch);
    };
    const auto pair = [&](int i) {
      return Pair{chunk(block.params.b_map, i, 0), chunk(block.params.up_map, i, 1)};
    };
    if constexpr (Block::kOutputColumns == kChunkColumns) {
      function(NoLoader<Block::Tile::kM>{}, pair(0), first, count);
    } else {
      function(NoLoader<Block::Tile::kM>{}, StackedLoader<Pair>{pair(0), pair(1)}, first, count);
    }
  }
};

struct ExpertEpilogue : GateEpilogue {
  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    const Epilogue& epilogue = launch.first.epilogue;
    params.up_bias = launch.gemm.parts[1].epilogue.bias;
    params.out_is_aligned =
        launch.describe_output(params.out_map, epilogue.out, hidden_columns(params));
    params.preactivation_is_aligned =
        launch.describe_output(params.preactivation_map, epilogue.preactivation, params.n);
  }

  template <class AllParams>
  static TK_HOST_DEVICE int hidden_columns(const AllParams& params) {
    return params.gate.pairing == Pairing::kInterleaved ? params.n / 2 : params.n;
  }

  template <class Block>
  class Warp;
};

struct ExpertGateForm : Form<kExpertGate, RowGroupScheduler, GatheredOperands, ExpertEpilogue> {};

template <class Block>
class ExpertEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : block_(block), params_(block.params), gate_(params_.gate), sender_(memory.buffers) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    const WarpOrigin in_group = origin.in_plane(min(origin.batch.inner, params_.groups.count - 1));
    load_biases<0>(in_group);
    if constexpr (kPairs == 2) load_biases<1>(in_group.moved(0, kChunkColumns));
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    const int end = Block::Scheduler::row_end(block_, origin);
    if (origin.row >= end) return;
    // The rows that are left over stay zero.
    if (epilogue.bias && origin.batch.inner < params_.groups.count) {
      bias_.add_to(sums, epilogue.out.dtype, 1, 1);
    }
    const bool is_whole = block_.suits_maps(origin, end);
    const RoundedSums<Element, Sums> products(sums);
#pragma unroll 1
    for (int pair = 0; pair < kPairs; ++pair) {
      const WarpOrigin corner = origin.in_plane(0).moved(0, pair * kChunkColumns);
      if (!corner.is_own()) continue;
      Fragment first, second;
      products.template select<2>(pair, {&first, &second});
      if (epilogue.preactivation) {
        const auto* map =
            is_whole && params_.preactivation_is_aligned ? &params_.preactivation_map : nullptr;
        const WarpOrigin next = corner.in_plane(gate_.pairing == Pairing::kHalves);
        sender_.send(first, epilogue.preactivation, map, chunk_of_layer(gate_, corner, 0), end,
                     params_.n);
        sender_.send(second, epilogue.preactivation, map, chunk_of_layer(gate_, next, 1), end,
                     params_.n);
      }
      activate(first, second);
      const auto* map = is_whole && params_.out_is_aligned ? &params_.out_map : nullptr;
      const bool has_both = gate_.pairing == Pairing::kNone;
      if (has_both) {
        sender_.send(first, epilogue.out, map, chunk_of_layer(gate_, corner, 0), end, params_.n);
      }
      sender_.send(second, epilogue.out, map, has_both ? chunk_of_layer(gate_, corner, 1) : corner,
                   end, hidden_columns(params_));
    }
  }

 private:
  static_assert(Sums::kBlocks == 1);
  static constexpr int kPairs = Block::kOutputColumns / kChunkColumns;
  static constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;

  template <int kPair>
  TK_DEVICE void load_biases(const WarpOrigin& corner) {
    const auto chunk = [&](int index) { return chunk_of_layer(gate_, corner, index); };
    bias_.template load_part<2 * kPair, 2 * kPairs>(params_.epilogue.bias, chunk(0), params_.n);
    bias_.template load_part<2 * kPair + 1, 2 * kPairs>(params_.up_bias, chunk(1), params_.n);
  }

  // A gate's result is `second`.
  TK_DEVICE void activate(Fragment& first, Fragment& second) const {
    if (gate_.pairing == Pairing::kInterleaved) part_pairs(first, second);
    dispatch_activation_or_identity<Element>(params_.epilogue.activation, [&](auto function) {
      if (gate_.pairing == Pairing::kNone) {
        combine<Element>(first, first, [&](float x, float) { return function.value(x); });
        combine<Element>(second, second, [&](float x, float) { return function.value(x); });
      } else {
        combine<Element>(first, second, [&](float x, float y) {
          return function.value(gate_.input(x)) * gate_.factor(y);
        });
      }
    });
    if (gate_.pairing == Pairing::kInterleaved) order_columns(second);
  }

  // Leaves the gate in `first` and `up` in `second`. Of each eight hidden columns, a lane then has
  // those at its place in the quad, and 4 further.
  static TK_DEVICE void part_pairs(Fragment& first, Fragment& second) {
    const Fragment both[] = {first, second};
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      const uint32_t* pairs = both[i / 8].pairs + i % 8 / 2 * 4 + i % 2;
      first.pairs[i] = __byte_perm(pairs[0], pairs[2], kLowHalves);
      second.pairs[i] = __byte_perm(pairs[0], pairs[2], kHighHalves);
    }
  }

  static TK_DEVICE void order_columns(Fragment& hidden) {
    const int lane = lane_index(), holder = lane / 4 * 4 + lane % 2 * 2;
#pragma unroll
    for (uint32_t& pair : hidden.pairs) {
      pair = __byte_perm(__shfl_sync(kAllLanes, pair, holder),
                         __shfl_sync(kAllLanes, pair, holder + 1),
                         lane % 4 < 2 ? kLowHalves : kHighHalves);
    }
  }

  const Block& block_;
  const typename Block::Params& params_;
  const Gate& gate_;
  ChunkSender<Block> sender_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
