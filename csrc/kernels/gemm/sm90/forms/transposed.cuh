// Fusion::kNone, computed as its transpose. wgmma can be narrow only in N, so this is how a tile
// fits the number of rows. The kernel's rows are then the output's columns.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/gemm/sm90/form.cuh"

namespace tk::gemm {

struct TransposedOperands : TrimmedOperands<Major::kK> {
  static constexpr int kColumnStep = kTrimStep;
};

// As PlainEpilogue for half types, but the addend comes after a rounding.
struct TransposedEpilogue : DenseEpilogue {
  static void describe(PersistentParams& params, const Launch&) {
    const Epilogue& epilogue = params.epilogue;
    const auto is_aligned = [&](const Matrix& matrix) {
      return !matrix || has_whole_vectors(matrix, params.m);
    };
    params.has_vectors = is_aligned(epilogue.out) && is_aligned(epilogue.addend) &&
                         is_aligned(epilogue.preactivation);
  }

  template <class Block>
  class Warp;
};

struct TransposedForm : Form<kTransposed, DenseScheduler, TransposedOperands, TransposedEpilogue> {
};

template <class Block>
class TransposedEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;
  using Piece = Packed<Element>;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), buffer_(memory.buffers) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    const Matrix& bias = params_.epilogue.bias;
#pragma unroll
    for (int i = 0; i < 2 * Sums::kBlocks; ++i) {
      const int row = origin.row + i / 2 * kWgmmaRows + i % 2 * 8 + lane_index() / 4;
      bias_[i] = bias ? *bias.at<Element>({}, 0, min(row, params_.m - 1)) : Element{0.f};
    }
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    if (epilogue.bias || params_.alpha != 1) {
#pragma unroll
      for (int i = 0; i < 2 * Sums::kBlocks; ++i) {
        const float bias = params_.beta * static_cast<float>(bias_[i]);
#pragma unroll
        for (int j = 0; j < Sums::kValuesPerBlock / 2; ++j) {
          float& value = sums.values[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
          value = fmaf(params_.alpha, value, bias);
        }
      }
    }
#pragma unroll 1
    for (bool is_last = !epilogue.preactivation;; is_last = true) {
      dispatch_activation<Element>(
          is_last ? epilogue.activation : TK_ACTIVATION_NONE, [&](auto function) {
            sums.for_each([&](float& value) { value = function.value(value); });
          });
      store(sums, is_last ? epilogue.out : epilogue.preactivation, is_last && epilogue.addend,
            origin);
      if (is_last) break;
    }
  }

 private:
  static constexpr int kChunksPerBlock = Sums::kColumns / kChunkColumns;
  static constexpr int kSteps = kChunkColumns / kTrimStep;

  // The buffer has 64 rows of the output, each of two pieces. The swizzle spreads eight over the
  // banks.
  TK_DEVICE cute::uint128_t& staged(int row, int piece) const {
    return reinterpret_cast<cute::uint128_t*>(buffer_)[2 * row + (piece ^ row / 4 % 2)];
  }

  TK_DEVICE void store(Sums& sums, const Matrix& matrix, bool adds, const WarpOrigin& origin) {
    const int lane = lane_index(), end = params_.column_end(origin.column);
#pragma unroll 1
    for (int index = 0; index < Sums::kBlocks * kChunksPerBlock; ++index) {
      const WarpOrigin corner = origin.moved(index / kChunksPerBlock * kWgmmaRows,
                                             index % kChunksPerBlock * kChunkColumns);
      if (corner.column >= end || corner.row < corner.first_own_row) continue;
      __syncwarp();
      // Registers cannot be indexed at run time, so each chunk has a branch.
#pragma unroll
      for (int each = 0; each < Sums::kBlocks * kChunksPerBlock; ++each) {
        if (each != index) continue;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          float* v =
              &sums.values[each / kChunksPerBlock][(each % kChunksPerBlock * kSteps + step) * 8];
#pragma unroll
          for (int i = 0; i < 8; ++i) cute::warpgroup_fence_operand(v[i]);
          cute::SM90_U16x8_STSM_T::copy(
              pack_pair<Element>(v[0], v[1]), pack_pair<Element>(v[2], v[3]),
              pack_pair<Element>(v[4], v[5]), pack_pair<Element>(v[6], v[7]),
              staged(step * kTrimStep + lane / 16 * 8 + lane % 8, lane / 8 % 2));
        }
      }
      __syncwarp();
      send(matrix, adds, corner, end);
    }
  }

  TK_DEVICE void send(const Matrix& matrix, bool adds, const WarpOrigin& corner, int end) const {
    const Matrix& addend = params_.epilogue.addend;
    const int lane = lane_index(), column = corner.row + lane % 2 * kPerVector<Element>;
    const auto row_of = [&](int step) { return corner.column + step * kTrimStep + lane / 2; };
    const auto is_inside = [&](int step) {
      return row_of(step) >= corner.first_own_column && row_of(step) < end && column < params_.m;
    };
    const auto held = [&](int step) { return &staged(step * kTrimStep + lane / 2, lane % 2); };
    if (!params_.has_vectors) {
#pragma unroll 1
      for (int i = 0; i < kSteps * kPerVector<Element>; ++i) {
        const int step = i / kPerVector<Element>, offset = i % kPerVector<Element>;
        if (!is_inside(step) || column + offset >= params_.m) continue;
        float value = reinterpret_cast<const Element*>(held(step))[offset];
        if (adds) {
          value = fmaf(params_.beta, *addend.at<Element>({}, row_of(step), column + offset), value);
        }
        *matrix.at<Element>({}, row_of(step), column + offset) = value;
      }
      return;
    }
    const auto piece_of = [&](const Matrix& rows, int step) {
      return reinterpret_cast<Piece*>(rows.at<Element>({}, row_of(step), 0) + column);
    };
    Piece pieces[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      pieces[step] = adds && is_inside(step) ? *piece_of(addend, step) : Piece{};
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Piece piece = *reinterpret_cast<const Piece*>(held(step));
      if (adds) {
        float values[kPerVector<Element>];
#pragma unroll
        for (int i = 0; i < kPerVector<Element>; ++i) {
          values[i] = fmaf(params_.beta, pieces[step][i], piece[i]);
        }
        piece = Piece::from(values);
      }
      if (is_inside(step)) *piece_of(matrix, step) = piece;
    }
  }

  const PersistentParams& params_;
  uint8_t* buffer_;
  Element bias_[2 * Sums::kBlocks];
};

}  // namespace tk::gemm
