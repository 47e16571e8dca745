// What ort_bridge.export says of the kernels that it compiled for one model.
//
// The source that it writes includes registration.h and defines table(). That is the whole of the
// model's library, but for the kernels. torch_kernels_common/user_kernels.py says how to call
// those.
#pragma once

#include <cstdint>
#include <vector>

#include "bindings/ort/ort_abi.h"

namespace tk::ort::user {

constexpr int64_t kDynamic = -1;

using Function = int(const int64_t* words);

struct Tensor {
  const char* name;
  ElementType type;
  size_t item_size;
  std::vector<int64_t> shape;
};

struct Code {
  Function* plan;
  Function* fast;
  Function* general;
};

struct Call {
  const char* op_type;
  std::vector<int64_t> scalars;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<const char*> errors;
  Code cpu;
  Code gpu;
};

struct Table {
  const char* domain;
  std::vector<Call> calls;
};

const Table& table();

}  // namespace tk::ort::user
