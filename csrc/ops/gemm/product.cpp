#include "ops/gemm/product.h"

#include <algorithm>
#include <utility>

#include "kernels/common/error.h"
#include "ops/core/dimensions.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

// Where a product's dimensions lie in its tensors, counted from the end. A one-dimensional `a`
// has no rows and a one-dimensional `b` no columns, and then neither has the output.
struct Axes {
  explicit Axes(const Product& product)
      : has_rows(product.a.rank() > 1),
        has_columns(product.b.rank() > 1),
        b_depth(has_columns && !product.b_is_transposed ? 1 : 0),
        b_column(1 - b_depth),
        out_row(has_columns ? 1 : 0),
        out_batch(has_rows + has_columns),
        batch_rank(std::max({product.a.rank(), product.b.rank(), 2}) - 2) {}

  bool has_rows, has_columns;
  int b_depth, b_column, out_row, out_batch, batch_rank;
};

enum Slot { kA, kB, kBias, kAddend, kPreactivation, kOut, kSlots };

std::array<Matrix*, kSlots> matrices(GemmProblem& problem) {
  Epilogue& epilogue = problem.epilogue;
  return {&problem.a,   &problem.b, &epilogue.bias, &epilogue.addend, &epilogue.preactivation,
          &epilogue.out};
}

// A GemmProblem, and the loops around it for batch dimensions that it has no room for.
class Slices {
 public:
  Slices(const Product& product, const Tensor& out, const Tensor* preactivation) {
    const Axes axes(product);
    for (const Tensor* output : {&out, preactivation}) {
      if (output && axes.has_columns && output->stride_from_end(0) > 1) {
        reject(output->name, " has stride ", output->stride_from_end(0),
               " in its last dimension, but needs 1");
      }
    }
    const std::array<const Tensor*, kSlots> tensors = {&product.a,     &product.b,    product.bias,
                                                       product.addend, preactivation, &out};
    // The strides of one output dimension; -1 where a tensor does not run along it.
    const auto along = [&](int in_a, int in_b, int in_out) {
      Dimension<kSlots> dimension{in_out < 0 ? 1 : out.shape.from_end(in_out), {}};
      for (int slot = 0; slot < kSlots; ++slot) {
        const int back = slot == kA ? in_a : slot == kB ? in_b : in_out;
        if (tensors[slot] && back >= 0) {
          dimension.strides[slot] = tensors[slot]->stride_from_end(back);
        }
      }
      return dimension;
    };
    const Dimension<kSlots> columns = along(-1, axes.b_column, axes.has_columns ? 0 : -1);
    loops_.wrap(along(1, -1, axes.has_rows ? axes.out_row : -1));
    for (int i = 0; i < axes.batch_rank; ++i) loops_.wrap(along(2 + i, 2 + i, axes.out_batch + i));

    // Any loop along which b and the bias stand still can serve as the rows: take the longest.
    // The next longest become the kernel's batch, which leaves the fewest launches.
    std::sort(loops_.begin(), loops_.end(),
              [](const auto& left, const auto& right) { return left.size > right.size; });
    auto* found = std::find_if(loops_.begin(), loops_.end(), [](const auto& loop) {
      return loop.strides[kB] == 0 && loop.strides[kBias] == 0;
    });
    Dimension<kSlots> rows;
    if (found != loops_.end()) {
      rows = std::exchange(*found, {});
      std::rotate(found, found + 1, loops_.end());
    }

    first_ = {rows.size,
              columns.size,
              product.a.shape.from_end(0),
              {loops_[0].size, loops_[1].size},
              {},
              {},
              {}};
    const auto slots = matrices(first_);
    for (int slot = 0; slot < kSlots; ++slot) {
      if (tensors[slot] == nullptr) continue;
      *slots[slot] = {tensors[slot]->data,
                      tensors[slot]->dtype,
                      rows.strides[slot],
                      columns.strides[slot],
                      {loops_[0].strides[slot], loops_[1].strides[slot]}};
    }
    first_.a.column_stride = product.a.stride_from_end(0);
    first_.b.row_stride = columns.strides[kB];
    first_.b.column_stride = product.b.stride_from_end(axes.b_depth);
    first_.epilogue.alpha = product.alpha;
    first_.epilogue.beta = product.beta;
    first_.epilogue.activation = product.activation;
  }

  void multiply(Sequence& sequence) const { visit(first_, loops_.count() - 1, sequence); }

 private:
  void visit(const GemmProblem& start, int loop, Sequence& sequence) const {
    if (loop < kBatchRank) return sequence.multiply(start);
    GemmProblem slice = start;
    const auto slots = matrices(slice);
    for (int64_t step = 0; step < loops_[loop].size; ++step) {
      visit(slice, loop - 1, sequence);
      for (int slot = 0; slot < kSlots; ++slot) {
        Matrix& matrix = *slots[slot];
        matrix.data =
            static_cast<char*>(matrix.data) + loops_[loop].strides[slot] * size_of(matrix.dtype);
      }
    }
  }

  Dimensions<kSlots> loops_;
  GemmProblem first_;
};

}  // namespace

Shape Product::output_shape() const {
  for (const Tensor* operand : {&a, &b}) {
    if (operand->rank() == 0) reject(operand->name, " is a scalar, but needs at least 1 dimension");
  }
  require_same_dtype(b, a);
  const Axes axes(*this);
  if (b.shape.from_end(axes.b_depth) != a.shape.from_end(0)) {
    reject(b.name, " has shape ", b.shape, ", but needs size ", a.shape.from_end(0),
           " in dimension ", b.rank() - 1 - axes.b_depth, " to match ", a.name, " of shape ",
           a.shape);
  }
  Shape shape;
  for (int back = axes.batch_rank + 1; back >= 2; --back) {
    const int64_t a_size = a.shape.from_end(back), b_size = b.shape.from_end(back);
    if (a_size != b_size && a_size != 1 && b_size != 1) {
      reject(b.name, " has shape ", b.shape, ", but needs batch dimensions that broadcast with ",
             a.name, " of shape ", a.shape);
    }
    shape.append(a_size == 1 ? b_size : a_size);
  }
  if (axes.has_rows) shape.append(a.shape.from_end(1));
  if (axes.has_columns) shape.append(b.shape.from_end(axes.b_column));
  if (bias) require_broadcast(*bias, shape);
  if (addend) require_broadcast(*addend, shape);
  return shape;
}

bool Product::repeats_over_rows(const Tensor& tensor) const {
  const Axes axes(*this);
  return !axes.has_rows || tensor.stride_from_end(axes.out_row) == 0;
}

Support Product::support(const TkOutput& output, const Device& device) const {
  if (!fits_epilogue(a.dtype, from_dlpack(output.dtype, "out")) ||
      (bias && !fits_epilogue(a.dtype, bias->dtype)) ||
      (addend && !fits_epilogue(a.dtype, addend->dtype))) {
    return kEpilogueTypeRefusal;
  }
  if (bias && !repeats_over_rows(*bias)) {
    return {kNoBackend, "the bias differs from row to row"};
  }
  const Axes axes(*this);
  int64_t all_rows = 1;
  for (int dim = 0; dim < output.ndim - axes.has_columns; ++dim) all_rows *= output.shape[dim];
  const int64_t columns = b.shape.from_end(axes.b_column);
  if (a.shape.from_end(0) > kMaxGemmExtent) return kExtentRefusal;
  return matrix_support(a.dtype, all_rows, columns, device);
}

void Product::run(Sequence& sequence, const Tensor& out, const Tensor* preactivation) const {
  Slices(*this, out, preactivation).multiply(sequence);
}

const char* Product::launch(const Call& call, const Tensor* preactivation) const {
  const Slices slices(*this, call.outputs[0], preactivation);
  return Sequence::run(call, [&](Sequence& sequence) { slices.multiply(sequence); });
}

}  // namespace tk
