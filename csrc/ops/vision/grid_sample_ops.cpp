// The rows `grid_sample` and `warp_affine`, and `_grid_sample_backward` for both.
#include "kernels/common/error.h"
#include "ops/vision/sampling.h"

namespace tk {
namespace {

using vision::Points;

constexpr Parameter kOptions[] = {optional("mode", TK_INT), optional("padding_mode", TK_INT),
                                  optional("align_corners", TK_BOOL)};
constexpr Parameter kGrid[] = {required("x", TK_TENSOR), required("grid", TK_TENSOR)};
constexpr Parameter kAffine[] = {required("x", TK_TENSOR), required("theta", TK_TENSOR),
                                 optional("size", TK_OPTIONAL_TENSOR).holding(Holds::kAnything),
                                 optional("height", TK_INT), optional("width", TK_INT)};
// `positions` is a grid, or else a theta.
constexpr Parameter kGradient[] = {required("x", TK_TENSOR), required("positions", TK_TENSOR),
                                   required("grad", TK_TENSOR), required("needs_x", TK_BOOL),
                                   required("needs_positions", TK_BOOL)};
constexpr auto kGridParameters = concatenated(kGrid, kOptions);
constexpr auto kAffineParameters = concatenated(kAffine, kOptions);
constexpr auto kBackwardParameters = concatenated(kGradient, kOptions);

enum { kX, kPositions, kGrad, kSize = kGrad, kNeedsX, kNeedsPositions };
enum class Form { kGrid, kAffine, kBackward };

Tensor by_channels(const Tensor& grid) { return grid.permuted({0, 3, 1, 2}); }

struct Warp {
  Warp(const Arguments& in, Form form) : x(in.tensor(kX)), positions(in.tensor(kPositions)) {
    require_images(x);
    const int first = in.index_of("mode");
    const bool is_affine = form == Form::kBackward ? positions.rank() == 3 : form == Form::kAffine;
    points = {is_affine ? Points::kAffine : Points::kGrid,
              {},
              vision::Interpolation{in.choice(first, {"bilinear", "nearest", "bicubic"})},
              vision::Padding{in.choice(first + 1, {"zeros", "border", "reflection"})},
              in.integer(first + 2) != 0};
    if (form == Form::kBackward)
      require_rank(in.tensor(kGrad), 4, "(batch, channels, height, width)");
    if (is_affine) {
      require_shape(positions, {3, {x.shape[0], 2, 3}}, "a matrix for each image");
      samples = with_given_sides(x.shape, in, kSize);
    } else {
      require_rank(positions, 4, "(batch, height, width, 2)");
      samples = with_sides(x.shape, positions.shape[1], positions.shape[2]);
      require_shape(positions, grid_shape(), "an x and a y for each point of each image");
    }
  }

  Shape grid_shape() const { return {4, {samples[0], samples[2], samples[3], 2}}; }

  vision::Sampling problem(const Tensor& values) const {
    // A theta's coefficients lie along the width.
    const Tensor view =
        positions.rank() == 4 ? by_channels(positions) : positions.permuted({0, 1, 2, 2});
    vision::Sampling problem{images_of(&x), images_of(&values), points};
    problem.points.positions = images_of(&view);
    return problem;
  }

  const Tensor &x, &positions;
  Points points{};
  Shape samples;
};

template <Form kForm>
void infer(const Arguments& in, TkOutput* outputs) {
  const Warp warp(in, kForm);
  outputs[0] = image_output(warp.samples, warp.x.dtype, is_channels_last(warp.x));
}

template <Form kForm>
Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Warp warp(in, kForm);
  const int side = taps_per_side(warp.points.mode);
  return sampling_support(in, warp.samples, side * side, device);
}

template <Form kForm>
const char* launch(const Call& call) {
  const vision::Sampling problem = Warp(call.arguments, kForm).problem(call.outputs[0]);
  Sequence::run(call, [&](Sequence& sequence) { sample(sequence, problem); });
  return "sample_points";
}

// In a theta's place, the second output is the gradient of its grid.
void infer_backward(const Arguments& in, TkOutput* outputs) {
  const Warp warp(in, Form::kBackward);
  const auto& [x, positions, points, samples] = warp;
  require_shape(in.tensor(kGrad), samples, "the output's");
  require_same_dtype(in.tensor(kGrad), x);
  const DType dtype = positions.rank() == 4 ? positions.dtype : promote(x.dtype, DType::kFloat32);
  outputs[0] = outputs[1] = absent_output(x.dtype);
  if (in.integer(kNeedsX)) outputs[0] = image_output(x.shape, x.dtype, is_channels_last(x));
  if (in.integer(kNeedsPositions)) outputs[1] = contiguous_output(warp.grid_shape(), dtype);
}

const char* launch_backward(const Call& call) {
  const Warp warp(call.arguments, Form::kBackward);
  const Tensor &grad = call.arguments.tensor(kGrad), &of_grid = call.outputs[1];
  Sequence::run(call, [&](Sequence& sequence) {
    differentiate_samples(sequence, warp.problem(grad), grad, call.outputs[0],
                          of_grid.rank() == 4 ? by_channels(of_grid) : of_grid);
  });
  return "sample_points backward";
}

template <Form kForm, class Parameters>
constexpr Op row(const char* name, const Parameters& parameters) {
  return {signature(name, parameters, 1), kPortable, infer<kForm>, supports<kForm>, launch<kForm>};
}

constexpr Op kRows[] = {
    row<Form::kGrid>("grid_sample", kGridParameters),
    row<Form::kAffine>("warp_affine", kAffineParameters),
    {signature("_grid_sample_backward", kBackwardParameters, 2), kPortable, infer_backward,
     supports<Form::kBackward>, launch_backward},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
