// A row of the op table.
#pragma once

#include <torch_kernels/c_api.h>

#include <optional>
#include <vector>

#include "kernels/common/device.h"
#include "kernels/common/host.h"
#include "ops/tensor.h"

namespace tk {

struct Op;

// A call's values by parameter position. Its tensors are valid and on one device.
class Arguments {
 public:
  Arguments(const Op& op, const TkValue* values);

  const Tensor& tensor(int index) const { return *tensors_[index]; }
  const Tensor* optional_tensor(int index) const {
    return tensors_[index] ? &*tensors_[index] : nullptr;
  }
  double real(int index) const { return values_[index].real; }
  std::optional<double> optional_real(int index) const {
    return integer(index) == TK_ABSENT_FLOAT ? std::nullopt : std::optional(real(index));
  }
  int64_t integer(int index) const { return values_[index].integer; }
  std::optional<DType> optional_dtype(int index) const;
  TkActivation activation(int index) const;
  DLDevice device() const { return tensor(0).device; }

 private:
  const TkOp& op_;
  const TkValue* values_;
  std::optional<Tensor> tensors_[TK_MAX_ARGUMENTS];
};

struct Support {
  TkRoute route;
  const char* reason;  // null for TK_ROUTE_KERNEL
};

struct Call {
  const Arguments& arguments;
  const Tensor* outputs;  // not all are empty
  TkRoute route;
  Queue queue;
  const TkContext& context;
  TkBlockSize gemm_block;  // all zero unless the caller chose one
  bool asserts;            // on bad values in device memory, which otherwise give NaN

  // May be called once; gives null for 0 bytes.
  void* allocate_scratch(size_t bytes) const;
};

struct Op : TkOp {
  // Checks the arguments and describes the outputs.
  void (*infer)(const Arguments&, TkOutput* outputs);
  // Pure. The device is sm_80 or newer.
  Support (*supports)(const Arguments&, const TkOutput* outputs, const Device&);
  // Returns the name of the kernel.
  const char* (*launch)(const Call&);
  // The same for contiguous tensors in host memory; null for most ops. PyTorch does not use it.
  const char* (*run_on_host)(const Arguments&, const Tensor* outputs, const HostThreads&) = nullptr;
  // By parameter position; null if all tensors hold reals.
  Holds (*holds)(int parameter) = nullptr;
};

constexpr TkParameter required(const char* name, TkKind kind) { return {name, kind, 0, {}}; }

// The default is None, 0 or false.
constexpr TkParameter optional(const char* name, TkKind kind) {
  return {name, kind, 1,
          kind == TK_OPTIONAL_FLOAT ? TkValue{.integer = TK_ABSENT_FLOAT} : TkValue{}};
}

constexpr TkParameter optional_integer(const char* name, int64_t value) {
  return {name, TK_INT, 1, {.integer = value}};
}

constexpr TkParameter optional_real(const char* name, double value) {
  return {name, TK_FLOAT, 1, {.real = value}};
}

template <int kCount>
constexpr TkOp signature(const char* name, const TkParameter (&parameters)[kCount], int outputs) {
  static_assert(kCount <= TK_MAX_ARGUMENTS);
  return {name, parameters, kCount, outputs};
}

// The rows that one file defines.
struct OpFamily {
  const Op* rows;
  int count;
};

template <int kCount>
constexpr OpFamily family(const Op (&rows)[kCount]) {
  return {rows, kCount};
}

extern const OpFamily kGemmOps, kLinearOps, kActivationOps, kMlpOps, kMultiLinearOps, kLossOps,
    kNormOps, kRopeOps, kAttentionOps, kGroupedGemmOps, kScaledGemmOps, kConvOps, kBatchNormOps,
    kQuantizeOps;

const std::vector<const Op*>& op_table();

}  // namespace tk
