#include <algorithm>

#include "kernels/common/integer.h"
#include "kernels/rope/rope.h"

namespace tk {

bool RopeProblem::allows_width(int width) const {
  if (rotated % (2 * width) != 0 || features % width != 0) return false;
  for (const Rows& rows : tensors) {
    if (rows.rank == 0) continue;
    for (int operand = 0; operand < kOperands; ++operand) {
      const int size = element_size(operand), alignment = std::min(width * size, kVectorBytes);
      if (rows.feature_strides[operand] != 1) return false;
      if (reinterpret_cast<uintptr_t>(rows.data[operand]) % alignment != 0) return false;
      for (int dim = 0; dim < rows.rank; ++dim) {
        if (rows.strides[dim][operand] * size % alignment != 0) return false;
      }
    }
  }
  return true;
}

}  // namespace tk
