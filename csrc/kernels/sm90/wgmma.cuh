// A warpgroup's product of operands in shared memory or registers, and its accumulators.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/container/tuple.hpp>

#include <utility>

#include "kernels/common/numeric.cuh"
#include "kernels/sm90/units.h"

namespace tk::sm90 {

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

  static constexpr int kWidth = kColumns;
  using Sums = float[kColumns / 2];
  using Major = cute::SM90::GMMA::Major;
  using Value = std::conditional_t<
      sizeof(Element) == 1, cute::float_e4m3_t,
      std::conditional_t<std::is_same_v<Element, __half>, cute::half_t, cute::bfloat16_t>>;
  using Shape = cute::tuple<cute::Int<kWgmmaRows>, cute::Int<kColumns>, cute::Int<kDepth>>;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Value, Value, float, Shape,
                                                         (kLeftKMajor ? Major::K : Major::MN),
                                                         (kRightKMajor ? Major::K : Major::MN)>());

  // Addresses are shared-memory addresses in units of 16 bytes, as descriptors hold them.
  static TK_DEVICE void issue(Sums& sums, uint32_t left, uint32_t right, int step,
                              bool adds = true) {
    fma<Atom>(sums, adds, std::make_index_sequence<kColumns / 2>{},
              descriptor<kLeftKMajor>(left, step), descriptor<kRightKMajor>(right, step));
  }

  // `left` has the layout of 64 x 16 accumulators, in pairs.
  static TK_DEVICE void issue(Sums& sums, uint4 left, uint32_t right, int step, bool adds) {
    using Registers =
        decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, Shape, Major::K,
                                                  (kRightKMajor ? Major::K : Major::MN)>());
    fma<Registers>(sums, adds, std::make_index_sequence<kColumns / 2>{}, left.x, left.y, left.z,
                   left.w, descriptor<kRightKMajor>(right, step));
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

  template <class Instruction, size_t... kIndices, class... Operands>
  static TK_DEVICE void fma(Sums& sums, bool adds, std::index_sequence<kIndices...>,
                            Operands... operands) {
    using cute::SM90::GMMA::ScaleOut;
    Instruction::fma(operands..., sums[kIndices]..., adds ? ScaleOut::One : ScaleOut::Zero);
  }
};

}  // namespace tk::sm90
