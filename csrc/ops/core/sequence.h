// An op as a sequence of kernels over one block of scratch memory.
//
// The steps run twice. A rehearsal checks them and measures the memory, so that nothing is launched
// unless everything can be.
#pragma once

#include "kernels/gemm/gemm.h"
#include "ops/core/op.h"

namespace tk {

class Sequence {
 public:
  // Calls steps(Sequence&), and returns the name of the last matrix kernel, or the last that was
  // reported.
  template <class Steps>
  static const char* run(const Call& call, Steps&& steps) {
    if constexpr (kWithCuda) {
      Sequence rehearsal(call);
      steps(rehearsal);
      Sequence performance(call, call.allocate_scratch(rehearsal.peak_));
      steps(performance);
      return performance.kernel_;
    }
    return nullptr;
  }

  const Device& device() const { return call_.queue.device; }
  bool asserts() const { return call_.asserts; }
  bool is_on_hopper_kernels() const { return call_.backend == kHopper; }

  // Lasts until the op ends. In a rehearsal the address leads nowhere.
  char* reserve(size_t bytes);

  // Its rows start on cache lines.
  Tensor temporary(const Shape& shape, DType dtype);

  // The two have one shape and dtype, and are not empty.
  void copy(const Tensor& target, const Tensor& source) const;
  Tensor copy_of(const Tensor& tensor);

  void fill(const Tensor& target, float value);

  // `tensor` as a matrix, with all but its last dimension as rows; a copy if no strides say that.
  Matrix input_rows(const Tensor& tensor);

  // Does nothing if the output is empty.
  void multiply(const FusedGemm& gemm);
  void multiply(const GemmProblem& problem) { multiply({Fusion::kNone, &problem}); }

  // Calls function(queue), except in a rehearsal.
  template <class Function>
  void launch(Function&& function) const {
    if (!is_rehearsal_) function(call_.queue);
  }

  void report(const char* kernel) { kernel_ = kernel; }

 private:
  explicit Sequence(const Call& call);
  Sequence(const Call& call, void* scratch);

  const Call& call_;
  bool is_rehearsal_;
  uintptr_t start_;
  size_t used_ = 0, peak_ = 0;
  const char* kernel_ = "none";
};

}  // namespace tk
