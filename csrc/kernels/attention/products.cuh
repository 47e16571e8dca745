// Tiles in shared memory, and a warpgroup's products of them.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/attention/params.cuh"
#include "kernels/sm90/chunk.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tk::attention {

using namespace sm90;

// A thread's share of 64 x kColumns sums. Value 4 * j + 2 * h + e lies in row
// 16 * warp + 8 * h + lane / 4 and column 8 * j + 2 * (lane % 4) + e.
template <int kColumns>
struct Sums {
  static constexpr int kCount = kColumns / 2;
  float values[kCount];

  TK_DEVICE float& operator[](int index) { return values[index]; }

  // Calls function(value, h, column - 2 * (lane % 4)).
  template <class Function>
  TK_DEVICE void for_each(Function&& function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  TK_DEVICE void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }

  // Keeps the compiler from moving accesses across the asynchronous wgmmas.
  TK_DEVICE void fence() {
    for_each([](float& value, int, int) { cute::warpgroup_fence_operand(value); });
  }
};

// Sums, rounded to be the left operand of another product: the two layouts agree.
template <class Element, int kColumns>
struct Rounded {
  uint32_t pairs[kColumns / 4];

  template <class Function>
  TK_DEVICE void assign(Sums<kColumns>& sums, Function&& function) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      pairs[i] = pack_pair<Element>(function(sums[2 * i]), function(sums[2 * i + 1]));
  }

  TK_DEVICE void assign(Sums<kColumns>& sums) {
    assign(sums, [](float value) { return value; });
  }

  // Values `even` and the next.
  TK_DEVICE float2 pair_at(int even) const { return unpack_pair<Element>(pairs[even / 2]); }

  TK_DEVICE void fence() {
    for (uint32_t& pair : pairs) cute::warpgroup_fence_operand(pair);
  }
};

// A row of a HeadsMap.
struct Place {
  int plane, head, row;
};

// kRows x kColumns half-precision values, as panels of 64 columns in TMA's 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(kSwizzlePeriodBytes) SharedTile {
  static constexpr int kPanels = ceil_div(kColumns, kChunkColumns), kPanelBytes = kRows * kRowBytes;
  uint8_t panels[kPanels][kPanelBytes];

  TK_DEVICE void load(const HeadsMap& source, const Place& at, uint64_t* barrier,
                      int count = kPanels) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll
    for (int panel = 0; panel < count; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&source.map, barrier, kHint, panels[panel],
                                   panel * kChunkColumns, at.row, at.head * source.head_step,
                                   at.plane * source.batch_step);
    }
  }

  // Zeroes the rows from `first` on. For a whole warpgroup, which may multiply them afterwards.
  TK_DEVICE void clear_rows(int first, int warpgroup) {
    constexpr int kRowVectors = kRowBytes / kVectorBytes, kFirstFreeBarrier = 4;
#pragma unroll 1
    for (int i = first * kRowVectors + threadIdx.x % kWarpgroupThreads; i < kRows * kRowVectors;
         i += kWarpgroupThreads) {
      for (auto& panel : panels) reinterpret_cast<uint4*>(panel)[i] = {};
    }
    cute::tma_store_fence();
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, kFirstFreeBarrier + warpgroup);
  }

  // A wgmma operand, whose products run along the tile's columns, or else along its rows.
  template <bool kAlongColumns>
  struct Operand {
    static constexpr auto kMajor =
        kAlongColumns ? cute::SM90::GMMA::Major::K : cute::SM90::GMMA::Major::MN;
    static constexpr int kSteps = (kAlongColumns ? kColumns : kRows) / 16;
    uint32_t address;  // in units of 16 bytes

    TK_DEVICE uint64_t descriptor(int step) const {
      const int offset =
          kAlongColumns ? step / 4 * kPanelBytes + step % 4 * 32 : step * 16 * kRowBytes;
      constexpr uint32_t kLeadingOffset = kPanelBytes >> 4 << 16;
      constexpr uint32_t kStrideOffset = kSwizzlePeriodBytes >> 4;
      constexpr uint32_t kSwizzle = static_cast<uint32_t>(cute::SM90::GMMA::LayoutType::B128) << 30;
      return uint64_t{kStrideOffset | kSwizzle} << 32 | (address + (offset >> 4) + kLeadingOffset);
    }

    TK_DEVICE Operand next_panel() const { return {address + (kPanelBytes >> 4)}; }
  };

  TK_DEVICE Operand<true> rows_from(int row) const { return {address() + row * (kRowBytes >> 4)}; }
  TK_DEVICE Operand<false> columns_from(int panel) const {
    return {address() + panel * (kPanelBytes >> 4)};
  }

 private:
  TK_DEVICE uint32_t address() const { return (cute::cast_smem_ptr_to_uint(this) & 0x3ffff) >> 4; }
};

template <class Element>
using CuteValue =
    std::conditional_t<std::is_same_v<Element, __half>, cute::half_t, cute::bfloat16_t>;

template <int kColumns>
using WgmmaShape = cute::tuple<cute::Int<64>, cute::Int<kColumns>, cute::Int<16>>;

// For the sums from value kFirst on.
template <class Atom, int kFirst = 0, int kColumns, size_t... kIndices, class... Operands>
TK_DEVICE void issue(Sums<kColumns>& sums, bool accumulates, std::index_sequence<kIndices...>,
                     const Operands&... operands) {
  using cute::SM90::GMMA::ScaleOut;
  Atom::fma(operands..., sums.values[kFirst + kIndices]...,
            accumulates ? ScaleOut::One : ScaleOut::Zero);
}

// Starts sums = left x right, as one group of wgmmas.
template <class Element, int kColumns, class Left, class Right>
TK_DEVICE void start_product(Sums<kColumns>& sums, Left left, Right right) {
  using Value = CuteValue<Element>;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Value, Value, float, WgmmaShape<kColumns>,
                                                         Left::kMajor, Right::kMajor>());
  static_assert(Left::kSteps == Right::kSteps);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Right::kSteps; ++step) {
    issue<Atom>(sums, step > 0, std::make_index_sequence<kColumns / 2>{}, left.descriptor(step),
                right.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += left x right, as one group of wgmmas. `left` must not change until it is done.
template <class Element, int kColumns, int kDepth, class Right>
TK_DEVICE void start_accumulating(Sums<kColumns>& sums, Rounded<Element, kDepth>& left,
                                  Right right) {
  using Value = CuteValue<Element>;
  // CuTe's shapes past 32 columns are multiples of 32.
  constexpr int kRest = kColumns % 32, kWhole = kColumns - kRest;
  static_assert(kRest == 0 || kWhole == kChunkColumns);
  const auto add = [&](auto first, auto count, int step, Right part) {
    using Atom =
        decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, WgmmaShape<count>,
                                                  cute::SM90::GMMA::Major::K, Right::kMajor>());
    const uint32_t* pairs = left.pairs + 4 * step;
    issue<Atom, first / 2>(sums, true, std::make_index_sequence<count / 2>{}, pairs[0], pairs[1],
                           pairs[2], pairs[3], part.descriptor(step));
  };
  static_assert(kDepth == 16 * Right::kSteps);
  left.fence();
  sums.fence();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Right::kSteps; ++step) {
    add(std::integral_constant<int, 0>{}, std::integral_constant<int, kWhole>{}, step, right);
    if constexpr (kRest > 0) {
      add(std::integral_constant<int, kWhole>{}, std::integral_constant<int, kRest>{}, step,
          right.next_panel());
    }
  }
  cute::warpgroup_commit_batch();
}

// Waits for all but the last kPending groups, after which `done` may be used.
template <int kPending, class... Done>
TK_DEVICE void await_products(Done&... done) {
  cute::warpgroup_wait<kPending>();
  (done.fence(), ...);
}

// Stores a warp's 16 rows through `staging`, which has kRoom chunks and which TMA has done with.
template <class Element, int kRoom, int kColumns>
TK_DEVICE void store_rows(Sums<kColumns>& sums, uint8_t* staging, const HeadsMap& target,
                          const Place& at) {
  constexpr int kChunks = ceil_div(kColumns, kChunkColumns), kValues = Chunk<Element>::kValues;
#pragma unroll
  for (int first = 0; first < kChunks; first += kRoom) {
    const int count = min(kRoom, kChunks - first);
    if (first > 0) wait_for_stores<0>();
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int value = (first + i) * kValues;
      Chunk<Element>{staging + i * kChunkBytes, lane_index()}.write(
          &sums[value], min(kValues, sums.kCount - value));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        cute::SM90_TMA_STORE_4D::copy(&target.map, staging + i * kChunkBytes,
                                      (first + i) * kChunkColumns, at.row, at.head,
                                      at.plane * target.batch_step);
      }
    }
    cute::tma_store_arrive();
  }
}

}  // namespace tk::attention
