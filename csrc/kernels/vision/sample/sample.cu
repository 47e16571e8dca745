// The kernels that visit the points: the samples, and the gradients of their positions.
#include "kernels/vision/sample/points.cuh"

namespace tk::vision {
namespace {

struct Params {
  Sampler sampler;
  Pixels pixels;
  Target out;
  Images grad_positions, grad_masks;
};

// Calls function(row tap, column tap, whether it is inside, run).
template <class T, bool kIsVector, int kCount, class Function>
TK_DEVICE void for_each_tap(const Images& x, const Place& run, int count, const Taps<kCount>& down,
                            const Taps<kCount>& across, Function&& function) {
  const Channels<T, kIsVector> channels(x, count);
  const T* plane = x.plane<T>(run.image, run.channel);
#pragma unroll
  for (int i = 0; i < kCount * kCount; ++i) {
    const int row = down.indices[i / kCount], column = across.indices[i % kCount];
    function(i / kCount, i % kCount, (row | column) >= 0,
             channels.load(plane + x.offset(max(row, 0), max(column, 0))));
  }
}

template <class T, bool kIsVector, int kCount>
__global__ void __launch_bounds__(kThreads, kCount == 4 || !kIsVector ? 2 : 3)
    sample_points(const __grid_constant__ Params params) {
  const Pixels& pixels = params.pixels;
  const Images& x = params.sampler.x;
  const Points& points = params.sampler.points;
  const Place place = pixels.place(pixels.own());
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!pixels.has(pixels.own())) return;

  const Point point = params.sampler.point(place);
  const Taps<kCount> down(point.y, x.height, points), across(point.x, x.width, points);
  // A weight that is NaN spoils the sum even outside the image.
  const float start = 0 * (point.factor * down.weights[0] * across.weights[0]);
  pixels.for_each_run<T>(place, [&](const Place& run, int count) {
    float sums[1][kPerVector<T>];
    for (float& sum : sums[0]) sum = fabsf(start);
    for_each_tap<T, kIsVector>(
        x, run, count, down, across, [&](int i, int j, bool is_inside, auto values) {
          const float weight = point.factor * down.weights[i] * across.weights[j];
#pragma unroll
          for (int k = 0; k < kPerVector<T>; ++k)
            sums[0][k] = fma_if(is_inside, weight, values[k], sums[0][k]);
        });
    params.out.round_and_store<T>(run, count, sums);
  });
}

TK_DEVICE void write(const Images& images, const Place& place, int channel, float value) {
  if (images.data == nullptr) return;
  with_type(images.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    images.plane<T>(place.image, channel)[images.offset(place.row, place.column)] =
        static_cast<T>(value);
  });
}

template <class T, bool kIsVector, int kCount>
__global__ void __launch_bounds__(kThreads, kCount == 4 || !kIsVector ? 2 : 3)
    point_gradients(const __grid_constant__ Params params) {
  const Pixels& pixels = params.pixels;
  const Images &x = params.sampler.x, &samples = params.sampler.samples;
  const Points& points = params.sampler.points;
  const Place place = pixels.place(pixels.own());
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Point point = params.sampler.point(place);
  const Taps<kCount> down(point.y, x.height, points), across(point.x, x.width, points);
  float of_y = 0, of_x = 0, of_factor = 0;
  pixels.for_each_run<T>(place, [&](const Place& run, int count) {
    const T* grads = samples.plane<T>(run.image, run.channel) + samples.offset(run.row, run.column);
    const auto grad = Channels<T, kIsVector>(samples, count).load(grads);
    for_each_tap<T, kIsVector>(
        x, run, count, down, across, [&](int i, int j, bool is_inside, auto values) {
          float product = 0;
#pragma unroll
          for (int k = 0; k < kPerVector<T>; ++k)
            product = fma_if(kIsVector || k < count, grad[k], values[k], product);
          if (!is_inside) product = 0;
          of_y += down.slopes[i] * across.weights[j] * product;
          of_x += down.weights[i] * across.slopes[j] * product;
          of_factor += down.weights[i] * across.weights[j] * product;
        });
  });
#pragma unroll 1
  for (int distance = 1; distance < pixels.lanes(); distance *= 2) {
    for (float* sum : {&of_y, &of_x, &of_factor}) *sum += __shfl_xor_sync(~0u, *sum, distance);
  }
  if (!pixels.has(pixels.own()) || pixels.lane() > 0) return;
  const bool is_y_first = points.source == Points::kOffsets;
  const int tap = point.place.channel;
  write(params.grad_positions, point.place, 2 * tap + !is_y_first, point.factor * of_y);
  write(params.grad_positions, point.place, 2 * tap + is_y_first, point.factor * of_x);
  write(params.grad_masks, point.place, tap, of_factor);
}

Params describe(const Sampling& problem, const Device& device) {
  const auto& [x, samples, points] = problem;
  const Target out(one_part(samples, points.parts), run_length(x.dtype));
  return {problem, {samples, x, points.parts, device}, out};
}

bool reads_vectors(const Sampling& problem) {
  return one_part(problem.x, problem.points.parts).has_vectors(run_length(problem.x.dtype));
}

}  // namespace

void run_forward(const Queue& queue, const Sampling& problem) {
  const Params params = describe(problem, queue.device);
  with_runs(problem.x.dtype, reads_vectors(problem), [&](auto tag, auto is_vector) {
    with_taps(problem.points.mode, [&](auto count) {
      using T = typename decltype(tag)::Type;
      launch<sample_points<T, decltype(is_vector)::value, count>>(queue, params.pixels.grid(),
                                                                  params);
    });
  });
}

void differentiate_points(const Queue& queue, const Sampling& problem, const Images& grad_positions,
                          const Images& grad_masks) {
  Params params = describe(problem, queue.device);
  params.grad_positions = grad_positions;
  params.grad_masks = grad_masks;
  const bool has_vectors = reads_vectors(problem) && params.out.takes_vectors;
  with_runs(problem.x.dtype, has_vectors, [&](auto tag, auto is_vector) {
    using T = typename decltype(tag)::Type;
    const Grid grid = params.pixels.grid();
    if (problem.points.mode == Interpolation::kBicubic) {
      return launch<point_gradients<T, is_vector, 4>>(queue, grid, params);
    }
    launch<point_gradients<T, is_vector, 2>>(queue, grid, params);
  });
}

}  // namespace tk::vision
