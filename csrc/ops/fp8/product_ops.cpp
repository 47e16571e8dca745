// The rows `_fp8_gemm` and `_fp8_hidden`: products of blocks of FP8, a @ b.T. `b` is square.
#include <algorithm>

#include "ops/core/matrices.h"
#include "ops/fp8/blocks.h"
#include "ops/moe/grouped_product.h"

namespace tk {
namespace {

enum { kA, kB, kBias };

void require_equal_depths(const Tensor& a, const Tensor& b, int b_rank) {
  if (count_blocks(a) != count_blocks(b, b_rank)) {
    reject("b has shape ", b.shape, ", but needs rows as long as those of a, ", a.shape);
  }
}

void require_shape_of(const Tensor* tensor, const Shape& wanted) {
  if (tensor && !(tensor->shape == wanted)) {
    reject(tensor->name, " has shape ", tensor->shape, ", but needs ", wanted);
  }
}

Support product_support(const Arguments& in, int64_t groups, const Device& device) {
  const Shape &a = in.tensor(kA).shape, &b = in.tensor(kB).shape;
  if (a[1] > kMaxGemmExtent) return kExtentRefusal;
  const int64_t rows = std::max(a[0], int64_t{256}) * std::max(groups, int64_t{1});
  return matrix_support(DType::kBFloat16, b.rank == 2 ? rows : a[0] + 256 * groups, b.from_end(1),
                        device);
}

Matrix values_of(const fp8::Blocks& blocks) {
  return {blocks.data, DType::kFloat8, blocks.row_stride, 1, {blocks.batch_stride}};
}

// With `ends`, a batch of `b` has one matrix for each group of rows. A single `b` has its groups
// along K, where they end on whole blocks, and each gives a matrix.
namespace gemm {

enum { kResidual = kBias + 1, kEnds, kOutDType, kIsSquare };
constexpr Parameter kParameters[] = {in_blocks("a"),
                                     in_blocks("b"),
                                     required("bias", TK_OPTIONAL_TENSOR),
                                     required("residual", TK_OPTIONAL_TENSOR),
                                     required("ends", TK_OPTIONAL_TENSOR).holding(Holds::kIndices),
                                     required("out_dtype", TK_OPTIONAL_DTYPE),
                                     required("a_is_square", TK_BOOL)};

DType out_dtype(const Arguments& in) {
  return in.optional_dtype(kOutDType).value_or(DType::kBFloat16);
}

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &a = in.tensor(kA), &b = in.tensor(kB), *ends = in.optional_tensor(kEnds);
  const Tensor *bias = in.optional_tensor(kBias), *residual = in.optional_tensor(kResidual);
  const bool has_row_groups = ends && b.rank() == 3;
  require_equal_depths(a, b, has_row_groups ? 3 : 2);
  const int64_t m = a.shape[0], n = b.shape.from_end(1);
  Shape shape{2, {m, n}};
  require_shape_of(residual, shape);
  require_shape_of(bias, has_row_groups ? Shape{2, {b.shape[0], n}} : Shape{1, {n}});
  if (ends) {
    require_rank(*ends, 1, "(groups,)");
    if (residual || (bias && !has_row_groups)) reject("these groups take no such addend");
    if (has_row_groups) require_shape_of(ends, {1, {b.shape[0]}});
    if (!has_row_groups) shape = {3, {ends->shape[0], m, n}};
  }
  outputs[0] = contiguous_output(shape, out_dtype(in));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Tensor* ends = in.optional_tensor(kEnds);
  DType half = DType::kFloat32;
  const auto fits = [&](DType dtype) {
    if (is_half(dtype) && !is_half(half)) half = dtype;
    return dtype == half || dtype == DType::kFloat32;
  };
  bool all_fit = fits(out_dtype(in));
  for (const int index : {int{kBias}, int{kResidual}}) {
    if (const Tensor* tensor = in.optional_tensor(index)) all_fit &= fits(tensor->dtype);
  }
  if (!all_fit) return {kNoBackend, "the output and its addends need float32 or one half type"};
  if (ends && (!is_half(out_dtype(in)) || ends->shape[0] == 0 || ends->shape[0] > kMaxGroups)) {
    return {kNoBackend, "the kernel takes 1 to 1024 groups, in float16 or bfloat16"};
  }
  return product_support(in, ends ? ends->shape[0] : 0, device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &a = in.tensor(kA), &b = in.tensor(kB), &out = call.outputs[0];
  const Tensor *ends = in.optional_tensor(kEnds), *residual = in.optional_tensor(kResidual);
  if (!has_adjacent_columns(out)) reject("out needs adjacent columns");
  GemmProblem problem = product_of(values_of(blocks_of(a)), values_of(blocks_of(b)), per_group(out),
                                   a.shape[0], b.shape.from_end(1), count_blocks(a) * fp8::kBlock);
  problem.epilogue.bias = bias_per_group(in.optional_tensor(kBias));
  if (residual) problem.epilogue.addend = per_group(*residual);
  FusedGemm gemm{Fusion::kNone, &problem};
  if (ends) {
    gemm = grouped(b.rank() == 3 ? Fusion::kGroupedRows : Fusion::kGroupedDepth, problem, *ends);
  }
  gemm.is_in_blocks = true;
  gemm.a_blocks = blocks_of(a);
  gemm.b_blocks = blocks_of(b);
  gemm.a_is_square = in.integer(kIsSquare) != 0;
  return Sequence::run(call, [&](Sequence& sequence) { sequence.multiply(gemm); });
}

}  // namespace gemm

// Gives an MLP's hidden layer, and its pre-activation if it `saves` that. `b` has whole tiles: the
// gate's, and then any of `up`.
namespace hidden {

enum { kActivation = kBias + 1, kIsGated, kSaves };
constexpr Parameter kParameters[] = {in_blocks("a"),
                                     in_blocks("b"),
                                     required("bias", TK_OPTIONAL_TENSOR),
                                     required("activation", TK_INT),
                                     required("is_gated", TK_BOOL),
                                     required("saves", TK_BOOL)};

int planes_of(const Arguments& in) { return in.integer(kIsGated) ? 2 : 1; }

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &a = in.tensor(kA), &b = in.tensor(kB), *bias = in.optional_tensor(kBias);
  require_equal_depths(a, b, 2);
  in.activation(kActivation);
  if (b.shape[0] % (planes_of(in) * fp8::kBlock) != 0) {
    reject("b has shape ", b.shape, ", but needs whole tiles");
  }
  require_shape_of(bias, {1, {b.shape[0]}});
  if (bias && bias->dtype != DType::kFloat32) reject("bias needs to be float32");
  const int64_t blocks = blocks_for(b.shape[0]);
  outputs[0] = blocks_output({1, {a.shape[0]}}, blocks / planes_of(in));
  outputs[1] = blocks_output({1, {a.shape[0]}}, blocks, in.integer(kSaves));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return product_support(in, 0, device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &a = in.tensor(kA), &b = in.tensor(kB);
  const int64_t n = b.shape[0] / planes_of(in);
  GemmProblem parts[2];
  FusedGemm gemm{in.integer(kIsGated) ? Fusion::kGate : Fusion::kHidden, parts, planes_of(in)};
  gemm.is_in_blocks = true;
  gemm.a_blocks = blocks_of(a);
  gemm.b_blocks = blocks_of(b);
  gemm.hidden_blocks = blocks_of(call.outputs[0]);
  gemm.saved_blocks = blocks_of(call.outputs[1]);
  for (int i = 0; i < gemm.part_count; ++i) {
    parts[i] = product_of(values_of(gemm.a_blocks), values_of(gemm.b_blocks.moved(i * n, 0)), {},
                          a.shape[0], n, count_blocks(a) * fp8::kBlock);
  }
  parts[0].epilogue.bias = bias_row(in.optional_tensor(kBias));
  parts[0].epilogue.activation = in.activation(kActivation);
  return Sequence::run(call, [&](Sequence& sequence) { sequence.multiply(gemm); });
}

}  // namespace hidden

constexpr Op kRows[] = {
    {signature("_fp8_gemm", gemm::kParameters, 1), kHopper, gemm::infer, gemm::supports,
     gemm::launch},
    {signature("_fp8_hidden", hidden::kParameters, 2), kHopper, hidden::infer, hidden::supports,
     hidden::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
