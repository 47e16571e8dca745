// Fusion::kNone. Each step of its epilogue is a pass over the accumulators behind a uniform branch,
// so a step that a call does not use costs it nothing.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/staging.cuh"

namespace tk::gemm {

struct PlainEpilogue : DenseEpilogue {
  static constexpr bool kTakesRowSums = true;

  template <class Block>
  class Warp;
};

struct PlainForm : Form<kPlain, DenseScheduler, TrimmedOperands<Major::kAny>, PlainEpilogue> {};

template <class Block>
class PlainEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), staging_(memory.buffers, params_.m, params_.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool will_run) {
    const Epilogue& epilogue = params_.epilogue;
    staging_.set_columns(params_.n);
    bias_.load(epilogue.bias, origin, params_.n);
    if (will_run && params_.addend_is_aligned) {
      with_type(epilogue.addend, [&](auto tag) {
        using T = decltype(tag.value);
        if (starts_adding_early()) staging_.template start_adding<T>(epilogue.addend, true, origin);
        if (!starts_adding_early() || staging_.template adds_in_many_trips<T>()) {
          prefetch_under<T, Sums>(epilogue.addend, origin, params_.m, params_.n);
        }
      });
    }
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    // Not in `prepare`, where it would hold registers through the main loop.
    if constexpr (kMayBeTrimmed) staging_.trim(params_.column_end(origin.column), params_.n);
    if (epilogue.bias) {
      bias_.add_to(sums, epilogue.bias.dtype, params_.alpha, params_.beta);
    } else if (params_.alpha != 1) {
      sums.for_each([&](float& value) { value *= params_.alpha; });
    }
    if (epilogue.preactivation) {
      staging_.template store<Element>(
          sums, epilogue.preactivation,
          params_.preactivation_is_aligned ? &params_.preactivation_map : nullptr, origin);
    }
    const CUtensorMap* map = params_.out_is_aligned ? &params_.out_map : nullptr;
    if (epilogue.activation != TK_ACTIVATION_NONE && !epilogue.addend &&
        epilogue.out.dtype != DType::kFloat32) {
      return staging_.template store<Element>(
          sums, epilogue.out, map, origin, false, [&](auto& values) {
            dispatch_activation<Element>(epilogue.activation, [&](auto function) {
#pragma unroll
              for (float& value : values) value = function.value(value);
            });
          });
    }
    dispatch_activation<Element>(epilogue.activation, [&](auto function) {
      sums.for_each([&](float& value) { value = function.value(value); });
    });
    if (epilogue.addend) {
      with_type(epilogue.addend, [&](auto tag) {
        using T = decltype(tag.value);
        const bool is_aligned = params_.addend_is_aligned;
        if (!starts_adding_early()) {
          staging_.template start_adding<T>(epilogue.addend, is_aligned, origin);
        }
        staging_.template add<T>(sums, params_.beta, epilogue.addend, is_aligned, origin);
      });
    }
    with_type(epilogue.out, [&](auto tag) {
      staging_.template store<decltype(tag.value)>(sums, epilogue.out, map, origin,
                                                   params_.accumulates);
    });
  }

 private:
  // A pre-activation has to pass through the same buffers first.
  TK_DEVICE bool starts_adding_early() const {
    return params_.addend_is_aligned && !params_.epilogue.preactivation;
  }

  template <class T>
  struct Tag {
    T value;
  };

  template <class Function>
  static TK_DEVICE void with_type(const Matrix& matrix, Function&& function) {
    if (matrix.dtype == DType::kFloat32) {
      function(Tag<float>{});
    } else {
      function(Tag<Element>{});
    }
  }

  static constexpr bool kMayBeTrimmed = Block::Operands::kMayBeTrimmed;

  const PersistentParams& params_;
  Staging<Sums, Block::kBuffers, kMayBeTrimmed> staging_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
