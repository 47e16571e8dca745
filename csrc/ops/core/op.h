// A row of the op table.
#pragma once

#include <torch_kernels/c_api.h>

#include <array>
#include <optional>
#include <string_view>

#include "kernels/common/device.h"
#include "kernels/common/host.h"
#include "ops/core/support.h"
#include "ops/core/tensor.h"

namespace tk {

struct Parameter : TkParameter {
  Holds holds = Holds::kReals;
  bool is_appended = false;
  bool is_written = false;

  constexpr Parameter holding(Holds dtypes) const {
    return {*this, dtypes, is_appended, is_written};
  }
  // For one that came after the op's first release. It needs a default, and goes at the end.
  constexpr Parameter appended() const { return {*this, holds, true, is_written}; }
  // The op's first outputs are the new values of these, in order, and may be given their memory.
  constexpr Parameter written() const { return {*this, holds, is_appended, true}; }
};

struct Signature {
  const char* name;
  const Parameter* parameters;
  int parameter_count;
  int output_count;

  // The position of the parameter whose new value an output is, or -1.
  int written_by(int output) const;
};

// A call's values by parameter position. Its tensors are valid and on one device.
class Arguments {
 public:
  // The parameters after the first `count` get their defaults.
  Arguments(const Signature& op, const TkValue* values, int count);

  int count() const { return op_.parameter_count; }
  // For rows that share parameters, but not their positions.
  int index_of(std::string_view name) const;

  const Tensor& tensor(int index) const { return tensors_[index]; }
  const Tensor* optional_tensor(int index) const {
    return has_tensor_[index] ? &tensors_[index] : nullptr;
  }
  double real(int index) const { return values_[index].real; }
  std::optional<double> optional_real(int index) const {
    return integer(index) == TK_ABSENT_FLOAT ? std::nullopt : std::optional(real(index));
  }
  int64_t integer(int index) const { return values_[index].integer; }
  // Refuses one below `lowest`, or past 32 bits.
  int at_least(int lowest, int index) const;
  // An index into `names`.
  int choice(int index, std::initializer_list<const char*> names) const;
  std::optional<DType> optional_dtype(int index) const;
  TkActivation activation(int index) const;
  DLDevice device() const { return tensor(0).device; }

 private:
  const Signature& op_;
  TkValue values_[TK_MAX_ARGUMENTS];
  // Not std::optional, whose 7 KB would be cleared in every call.
  bool has_tensor_[TK_MAX_ARGUMENTS] = {};
  union {
    Tensor tensors_[TK_MAX_ARGUMENTS];
  };
};

struct Call {
  const Arguments& arguments;
  const Tensor* outputs;  // not all are empty
  Backend backend;
  Queue queue;
  const TkContext& context;
  TkBlockSize gemm_block;  // all zero unless the caller chose one
  bool asserts;            // on bad values in device memory, which otherwise give NaN

  // May be called once; gives null for 0 bytes.
  void* allocate_scratch(size_t bytes) const;
};

struct Op : Signature {
  unsigned backends;
  // Checks the arguments and describes the outputs.
  void (*infer)(const Arguments&, TkOutput* outputs);
  // Pure. The device is sm_80 or newer. A backend that the row lacks counts as none.
  Support (*supports)(const Arguments&, const TkOutput* outputs, const Device&);
  // Returns the name of the kernel.
  const char* (*launch)(const Call&);
  // The same for contiguous tensors in host memory; null for most ops. PyTorch does not use it.
  const char* (*run_on_host)(const Arguments&, const Tensor* outputs, const HostThreads&) = nullptr;

  Support support(const Arguments& arguments, const TkOutput* outputs, const Device& device) const;
};

// The `supports` of a row whose kernel serves every call on every GPU.
inline Support always(const Arguments&, const TkOutput*, const Device&) { return {kPortable}; }

constexpr Parameter required(const char* name, TkKind kind) { return {{name, kind, 0, {}}}; }

// The default is None, 0 or false.
constexpr Parameter optional(const char* name, TkKind kind) {
  return {
      {name, kind, 1, kind == TK_OPTIONAL_FLOAT ? TkValue{.integer = TK_ABSENT_FLOAT} : TkValue{}}};
}

constexpr Parameter optional_integer(const char* name, int64_t value, TkKind kind = TK_INT) {
  return {{name, kind, 1, {.integer = value}}};
}

constexpr Parameter optional_real(const char* name, double value) {
  return {{name, TK_FLOAT, 1, {.real = value}}};
}

template <class... Lists>
constexpr auto concatenated(const Lists&... lists) {
  std::array<Parameter, ((sizeof(Lists) / sizeof(Parameter)) + ...)> all{};
  int count = 0;
  const auto add = [&](const auto& list) {
    for (const Parameter& parameter : list) all[count++] = parameter;
  };
  (add(lists), ...);
  return all;
}

template <class List>
constexpr Signature signature(const char* name, const List& parameters, int outputs) {
  constexpr int kCount = sizeof(List) / sizeof(Parameter);
  static_assert(kCount <= TK_MAX_ARGUMENTS);
  return {name, std::data(parameters), kCount, outputs};
}

// Adds a file's rows to the table while the library loads.
struct Registration {
  template <int kCount>
  explicit Registration(const Op (&rows)[kCount]) {
    for (const Op& row : rows) add(row);
  }

  static void add(const Op& row);
};

}  // namespace tk
