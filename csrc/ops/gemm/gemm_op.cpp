// The row `gemm`.
#include "kernels/common/error.h"
#include "ops/gemm/product.h"

namespace tk {
namespace {

enum { kA, kB, kC, kAlpha, kBeta, kOutDType };
constexpr Parameter kParameters[] = {
    required("a", TK_TENSOR),  required("b", TK_TENSOR), optional("c", TK_OPTIONAL_TENSOR),
    optional_real("alpha", 1), optional_real("beta", 1), optional("out_dtype", TK_OPTIONAL_DTYPE)};

Product describe(const Arguments& arguments) {
  Product product{arguments.tensor(kA), arguments.tensor(kB)};
  product.alpha = arguments.real(kAlpha);
  product.beta = arguments.real(kBeta);
  // As in BLAS, beta = 0 hides even a NaN in c.
  if (const Tensor* c = arguments.optional_tensor(kC); c && product.beta != 0) {
    (product.repeats_over_rows(*c) ? product.bias : product.addend) = c;
  }
  return product;
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Shape shape = describe(arguments).output_shape();
  const DType operands = arguments.tensor(kA).dtype;
  DType promoted = operands;
  if (const Tensor* c = arguments.optional_tensor(kC)) {
    require_broadcast(*c, shape);
    promoted = promote(operands, c->dtype);
  }
  const DType dtype = arguments.optional_dtype(kOutDType).value_or(promoted);
  if (dtype != operands && dtype != promoted && !(is_half(operands) && dtype == DType::kFloat32)) {
    reject("out_dtype is ", dtype, ", but with ", operands, " operands needs to be ", operands,
           is_half(operands) ? " or float32" : "");
  }
  outputs[0] = contiguous_output(shape, dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  return describe(arguments).support(outputs[0], device);
}

const char* launch(const Call& call) { return describe(call.arguments).launch(call, nullptr); }

constexpr Op kRows[] = {
    {signature("gemm", kParameters, 1), kHopper | kCublasLt, infer, supports, launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
