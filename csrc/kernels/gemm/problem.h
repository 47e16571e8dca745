#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/activation/gate.h"
#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"
#include "kernels/fp8/blocks.h"
#include "kernels/vision/conv/window.h"

namespace tk {

// Two batch dimensions cover a (batch, heads) pair of any strides.
constexpr int kBatchRank = 2;

struct BatchIndex {
  int inner, outer;
};

// Strides are in elements, and 0 along a dimension that is broadcast or has one element.
struct Matrix {
  void* data = nullptr;  // null for an absent tensor
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t batch_strides[kBatchRank] = {};

  TK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  bool operator==(const Matrix& other) const {
    return data == other.data && dtype == other.dtype && row_stride == other.row_stride &&
           column_stride == other.column_stride && batch_strides[0] == other.batch_strides[0] &&
           batch_strides[1] == other.batch_strides[1];
  }

  template <class T>
  TK_HOST_DEVICE T* at(BatchIndex batch, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + batch.inner * batch_strides[0] + batch.outer * batch_strides[1] +
           row * row_stride + column * column_stride;
  }
};

inline bool has_aligned_rows(const Matrix& matrix) {
  const int64_t strides = matrix.row_stride | matrix.batch_strides[0] | matrix.batch_strides[1];
  return matrix && matrix.column_stride == 1 && is_vector_aligned(matrix.data) &&
         strides * size_of(matrix.dtype) % kVectorBytes == 0;
}

inline bool has_whole_vectors(const Matrix& matrix, int64_t columns) {
  return has_aligned_rows(matrix) && columns * size_of(matrix.dtype) % kVectorBytes == 0;
}

// Whether an operand is read along K. If neither dimension is contiguous, its copy is.
inline bool is_k_major(const Matrix& operand) {
  return operand.row_stride != 1 || operand.column_stride == 1;
}

// preactivation = alpha * product + beta * bias
// out = activation(preactivation) + beta * addend
// `preactivation` has the operands' dtype; the others may also be float32 with half operands.
struct Epilogue {
  double alpha = 1;
  double beta = 1;
  TkActivation activation = TK_ACTIVATION_NONE;
  Matrix bias;  // the same for every row
  Matrix addend;
  Matrix preactivation;  // this and `out` have adjacent columns
  Matrix out;
  bool out_is_padded = false;  // whether a row may be written up to the next 16 bytes

  // Whether the addend is a float32 `out` itself, unscaled.
  bool accumulates() const { return out.dtype == DType::kFloat32 && beta == 1 && addend == out; }
};

// alpha times the sum of each row of one operand: beside a weight's gradient, that of the bias.
struct RowSums {
  void* data = nullptr;  // null if they are not wanted
  DType dtype = DType::kFloat32;
  int64_t stride = 1;
  bool of_b = false;
  bool accumulates = false;  // adds to float32 sums that are there
};

// A product that does nothing unless a value on the device equals the expected one.
struct Condition {
  const int* value = nullptr;  // null for one that always runs
  int expected = 0;
};

// The product of a (m x k) and the transpose of b (n x k). Only k may be 0.
struct GemmProblem {
  int64_t m, n, k;
  int64_t batch[kBatchRank];
  Matrix a, b;
  Epilogue epilogue;
  RowSums row_sums = {};     // only on Hopper, and with neither a batch nor a fusion
  Condition condition = {};  // only on Hopper, and with no fusion

  int64_t batch_count() const { return batch[0] * batch[1]; }
};

// Runs of rows that follow each other. A group ends where `ends` says, but not before the previous
// one, and not past the last row.
struct Groups {
  const void* ends;  // on the device
  DType dtype;
  int64_t stride;
  int count;
};

// Each block keeps a table of the groups in shared memory.
constexpr int kMaxGroups = 1024;

// What one Hopper kernel makes of its products, or parts. All but kNone have no batch other than
// their groups, and apply only the epilogue's steps that are named here. A gated tensor has two
// planes, gate and up, which lie batch_strides[0] apart.
enum class Fusion : uint8_t {
  kNone,
  // The parts have one `a`, and each has its own b, bias and out.
  kSharedInput,
  // The first part's out is the sum of all products.
  kSharedOutput,
  // Two parts with one `a`, and each with its bias. The first's out is activation(gate) * up, and
  // its preactivation both.
  kGate,
  // The product is the gradient of hidden = activation(preactivation), which is read, and
  // needs aligned rows that do not repeat. `out` is its gradient.
  kActivationGradient,
  // The same for hidden = activation(gate) * up.
  kGateGradient,
  // Each group of a's rows has its own b and bias, batch_strides[0] apart. Then come preactivation
  // and activation. The rows past the last group are zero.
  kGroupedRows,
  // The groups lie along K, and each has its own out, batch_strides[0] apart.
  kGroupedDepth,
  // The operands are FP8. The product is scaled by row and by column before the bias is added.
  kScaled,
  // `a` is the pixels that `window` visits, and b has a matrix per tap, batch_strides[0] apart.
  // Both have aligned rows. K counts each tap's channels in whole blocks. It applies bias,
  // activation and addend, all in the operands' dtype.
  kConvolution,
  // kGate over groups of rows, as in kGroupedRows. Row i is row sources[i] of `a`, which has
  // aligned rows. Unless the pairing is by halves, both parts and the preactivation are the whole
  // layer.
  kExpertGate,
  // Bias and addend, in the operands' dtype, and then a norm of each whole row.
  kNorm,
  // Only in blocks of FP8: kGate without the second part.
  kHidden,
};

constexpr int kMaxParts = 4;

struct RowNorm {
  Matrix weight, bias;
  float eps;
  bool centered;
};

struct FusedGemm {
  Fusion fusion;
  const GemmProblem* parts;
  int part_count = 1;
  Matrix hidden = {};  // where the gradient kernels write it again, if anywhere
  Groups groups = {};
  Matrix row_scales = {}, column_scales = {};  // float32, and broadcast to the product
  Window window = {};
  bool adds_first = false;  // whether a convolution's addend comes before its activation
  Gate gate = {};
  RowNorm norm = {};
  const int* sources = nullptr;  // on the device
  // Whether the operands are the values of blocks of FP8. They may have no fusion, or be grouped.
  // kGate and kHidden give blocks again, with one float32 bias for all of `b_blocks`.
  bool is_in_blocks = false;
  fp8::Blocks a_blocks = {}, b_blocks = {}, hidden_blocks = {}, saved_blocks = {};
  bool a_is_square = false;
};

// The half type that an FP8 product's epilogue reads and writes, beside float32.
constexpr DType scaled_half_type(DType out, DType bias) {
  return out == DType::kFloat16 || bias == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

// Coordinates are 32-bit in TMA and in cuBLASLt; this leaves room to round up to whole tiles.
constexpr int64_t kMaxGemmExtent = INT32_MAX - 4096;

}  // namespace tk
