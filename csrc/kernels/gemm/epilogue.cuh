// The epilogues that finish a product in its accumulators, for one warp. Each step is a pass over
// them behind a uniform branch, so a step that a call does not use costs it nothing.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/columns.cuh"
#include "kernels/gemm/staging.cuh"

namespace tk::gemm {

template <class Element, class Sums, int kStagingBuffers>
class WarpEpilogue {
 public:
  TK_DEVICE WarpEpilogue(const PersistentParams& params, uint8_t* buffers)
      : params_(params), staging_(buffers, params.m, params.n) {}

  // Before the main loop: starts the reads whose latency it can hide.
  TK_DEVICE void prepare(const WarpOrigin& origin) {
    bias_.load(params_.epilogue.bias, origin, params_.n);
  }

  TK_DEVICE void prepare_addend(const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (params_.addend_is_aligned) {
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
      staging_.template store<decltype(tag.value)>(
          sums, epilogue.out, params_.out_is_aligned ? &params_.out_map : nullptr, origin,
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

  const PersistentParams& params_;
  Staging<Sums, kStagingBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

// For joined products: the bias and the output are those of the tile's part.
template <class Element, class Sums, int kStagingBuffers>
class PartEpilogue {
 public:
  TK_DEVICE PartEpilogue(const Joined<PersistentParams>& params, uint8_t* buffers)
      : params_(params), staging_(buffers, params.m, 0) {}

  TK_DEVICE void prepare(const WarpOrigin& origin) {
    const Part& part = params_.parts[origin.part];
    bias_.load(part.epilogue.bias, origin, part.n);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Part& part = params_.parts[origin.part];
    if (origin.row >= params_.m || origin.column >= part.n) return;
    if (part.epilogue.bias) bias_.add_to(sums, part.epilogue.bias.dtype, 1, 1);
    staging_.set_columns(part.n);
    staging_.template store<Element>(sums, part.epilogue.out,
                                     part.out_is_aligned ? &part.out_map : nullptr, origin);
  }

 private:
  const Joined<PersistentParams>& params_;
  Staging<Sums, kStagingBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
