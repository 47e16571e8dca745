#include "ops/core/sequence.h"

#include <algorithm>

#include "kernels/common/scalar.h"
#include "ops/core/elementwise.h"
#include "ops/core/matrices.h"

namespace tk {

// Any address that is aligned as the real one will be, and not null.
Sequence::Sequence(const Call& call)
    : call_(call), is_rehearsal_(true), start_(kScratchAlignment) {}

Sequence::Sequence(const Call& call, void* scratch)
    : call_(call), is_rehearsal_(false), start_(reinterpret_cast<uintptr_t>(scratch)) {}

char* Sequence::reserve(size_t bytes) {
  char* address = reinterpret_cast<char*>(start_ + used_);
  used_ += round_up(bytes, kScratchAlignment);
  peak_ = std::max(peak_, used_);
  return address;
}

Tensor Sequence::temporary(const Shape& shape, DType dtype) {
  Tensor tensor{"a temporary", nullptr, dtype, call_.arguments.device(), shape, {}};
  int64_t elements = 1;
  for (int dim = shape.rank - 1; dim >= 0; --dim) {
    tensor.strides[dim] = elements;
    const bool is_row = dim == shape.rank - 1;
    elements *= is_row ? round_up(shape[dim], kCacheLineBytes / size_of(dtype)) : shape[dim];
  }
  tensor.data = reserve(elements * size_of(dtype));
  return tensor;
}

void Sequence::copy(const Tensor& target, const Tensor& source) const {
  launch([&](const Queue& queue) {
    run_elementwise(queue, Elementwise::kValue, TK_ACTIVATION_NONE, target, source);
  });
}

Tensor Sequence::copy_of(const Tensor& tensor) {
  const Tensor target = temporary(tensor.shape, tensor.dtype);
  copy(target, tensor);
  return target;
}

void Sequence::fill(const Tensor& target, float value) {
  if (target.shape.is_empty()) return;
  if ([[maybe_unused]] const size_t bytes = target.span() * size_of(target.dtype);
      value == 0 && target.span() == target.shape.count()) {
    if constexpr (kWithCuda) {
      return launch([&](const Queue& queue) { clear_bytes(queue, target.data, bytes); });
    }
  }
  Tensor scalar = target;
  scalar.data = reserve(size_of(target.dtype));
  std::fill_n(scalar.strides, scalar.rank(), 0);
  if constexpr (kWithCuda) {
    launch([&](const Queue& queue) { store_scalar(queue, scalar.data, scalar.dtype, value); });
  }
  copy(target, scalar);
}

Matrix Sequence::input_rows(const Tensor& tensor) {
  const std::optional<Matrix> view = view_rows(tensor);
  return view ? *view : *view_rows(copy_of(tensor));
}

void Sequence::multiply(const FusedGemm& gemm) {
  if (gemm.parts->m == 0 || gemm.parts->n == 0) return;
  if constexpr (kWithCuda) {
    const GemmBackend& backend = is_on_hopper_kernels() ? kHopperGemm : kVendorGemm;
    const GemmOptions options{call_.context.allocate != nullptr, call_.context.allow_tf32 != 0,
                              call_.gemm_block};
    if (is_rehearsal_) {
      peak_ = std::max(peak_, used_ + backend.scratch_bytes(call_.queue.device, gemm, options));
    } else {
      kernel_ = backend.launch(call_.queue, gemm, options, reinterpret_cast<void*>(start_ + used_));
    }
  }
}

}  // namespace tk
