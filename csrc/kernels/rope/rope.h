#pragma once

#include <torch_kernels/c_api.h>

#include <array>
#include <optional>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

constexpr int kMaxRopeFeatures = 1 << 30;

// out = x * cos + rotate(x) * sin over the first `rotated` features of each row, and x after them.
struct RopeProblem {
  enum Operand { kOut, kX, kCos, kSin, kOperands };
  using Strides = std::array<int64_t, kOperands>;

  // The rows of q or of k, and those of the tables that go with them.
  struct Rows {
    std::array<char*, kOperands> data;
    Strides feature_strides;
    int rank;                    // 0 if there are no rows
    int64_t shape[TK_MAX_RANK];  // innermost dimension first
    Strides strides[TK_MAX_RANK];
    const char* weight;  // of the norm, dense; may be null
  };

  // An RMSNorm that x passes first.
  struct Norm {
    DType weight_dtype;
    float eps, weight_offset;
  };

  DType dtype, table_dtype;
  int features, rotated;
  bool interleaved;  // feature 2i is paired with 2i + 1, rather than i with i + rotated / 2
  bool transposed;   // applies the transpose of the map, which gives its gradient
  std::array<Rows, 2> tensors;
  std::optional<Norm> norm;  // needs vectors, and a power of two of threads for a row, up to a warp

  int element_size(int operand) const {
    return size_of(operand == kCos || operand == kSin ? table_dtype : dtype);
  }

  // Whether threads can take this many features in an access.
  bool allows_width(int width) const;
};

// Returns the kernel's name.
const char* launch_rope(const Queue& queue, const RopeProblem& problem);

}  // namespace tk
