// A first kernel lists each row's and each column's taps, so the second knows no filter.
#include "kernels/common/scratch.h"
#include "kernels/vision/images.cuh"
#include "kernels/vision/resample/resample.h"

namespace tk::vision {
namespace {

// A band is `lines` outputs that follow each other. Its span holds all their taps, and each of
// those has `lines` weights: one for each output, and NaN if that does not read it.
struct Table {
  Table(const Filter& filter, bool is_transposed, int lines, ScratchLayout& layout)
      : outputs(is_transposed ? filter.inputs : filter.outputs),
        lines(lines),
        bands(ceil_div(outputs, lines)) {
    const double step = is_transposed ? 1 / filter.step : filter.step;
    const int taps = is_transposed ? filter.most_readers() : filter.most_taps();
    const double reach = lines == 1 ? taps : taps + (lines - 1) * step + 2;
    pitch = is_transposed ? std::min<double>(reach, filter.outputs) : reach;
    spans = layout.take<Span>(bands);
    weights = layout.take<float>(slots());
  }

  TK_HOST_DEVICE int slots() const { return bands * pitch * lines; }

  int outputs, lines, bands, pitch;
  Span* spans;
  float* weights;
};

struct TableParams {
  Filter filters[2];
  Table tables[2];
  bool is_transposed;
};

TK_DEVICE int clamped(int index, int size) { return min(max(index, 0), size - 1); }

// The first output of which `is_past` holds.
template <class Predicate>
TK_DEVICE int first_output(const Filter& filter, Predicate&& is_past) {
  int low = 0;
  for (int high = filter.outputs; low < high;) {
    const int middle = (low + high) / 2;
    is_past(filter.span(middle)) ? high = middle : low = middle + 1;
  }
  return low;
}

TK_DEVICE Span readers_of(const Filter& filter, int input) {
  return {first_output(filter, [&](Span s) { return clamped(s.end - 1, filter.inputs) >= input; }),
          first_output(filter, [&](Span s) { return clamped(s.first, filter.inputs) > input; })};
}

// All the taps past an edge add to the pixel there.
TK_DEVICE float weight_on(const Filter& filter, int output, int input) {
  const Span taps = filter.span(output);
  const int end = input + 1 < filter.inputs ? input + 1 : taps.end;
  float total = 0;
  for (int tap = max(input > 0 ? input : taps.first, taps.first); tap < min(end, taps.end); ++tap) {
    total += filter.weight(output, tap);
  }
  return total;
}

__global__ void __launch_bounds__(kThreads) list_taps(const __grid_constant__ TableParams params) {
  let_next_kernel_start();
  int index = blockIdx.x * kThreads + threadIdx.x;
  const int side = index >= params.tables[0].slots();
  if (side) index -= params.tables[0].slots();
  const Filter& filter = params.filters[side];
  const Table& table = params.tables[side];
  const auto taps_of = [&](int output) {
    output = min(output, table.outputs - 1);
    return params.is_transposed ? readers_of(filter, output) : filter.span(output);
  };
  const int line = index % table.lines, slot = index / table.lines % table.pitch;
  const int band = index / table.lines / table.pitch, output = band * table.lines + line;
  const Span own = taps_of(output);
  const int first = line == 0 ? own.first : taps_of(output - line).first, tap = first + slot;
  float weight = NAN;
  if (output < table.outputs && tap >= own.first && tap < own.end) {
    weight = params.is_transposed ? weight_on(filter, tap, output) : filter.weight(output, tap);
  }
  wait_for_previous_kernel();
  if (index >= table.slots()) return;
  table.weights[index] = weight;
  if (slot == 0 && line == table.lines - 1)
    table.spans[band] = {first, min(own.end, first + table.pitch)};
}

struct Params {
  Images in;
  Target out;
  Table rows, columns;
  Walk walk;
  int lane_bits;  // 2^lane_bits threads divide a wide window's columns
};

// A thread makes a band of one column. It filters each input row once, for all that read it.
template <class T, bool kIsVector, int kRows, int kTaps>
__global__ void __launch_bounds__(kThreads, (kRows * kTaps <= 4 && kRows < 4 ? 4 : 3) - !kIsVector)
    resample(const __grid_constant__ Params params) {
  constexpr int kLength = kPerVector<T>;
  const Images& in = params.in;
  const int thread = blockIdx.x * kThreads + threadIdx.x, lanes = 1 << params.lane_bits;
  Place place;
  const bool exists = params.walk.find(thread >> params.lane_bits, place);
  const int count = in.channels - place.channel, band = place.row;
  const T* plane = in.plane<T>(place.image, place.channel);
  const Channels<T, kIsVector> channels(in, count);
  const auto* row_weights = reinterpret_cast<const Vector<float, kRows>*>(params.rows.weights);
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Span down = params.rows.spans[band], across = params.columns.spans[place.column];
  float sums[kRows][kLength] = {};
#pragma unroll 1
  for (int first = across.first + (thread & (lanes - 1)); first < across.end;
       first += kTaps * lanes) {
    const T* columns[kTaps];
    float weights[kTaps];
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      const int tap = min(first + j * lanes, across.end - 1);
      columns[j] = plane + in.offset(0, clamped(tap, in.width));
      weights[j] = params.columns.weights[place.column * params.columns.pitch + tap - across.first];
    }
#pragma unroll 2
    for (int row = down.first; row < down.end; ++row) {
      const int offset = in.offset(clamped(row, in.height), 0);
      const Vector<float, kRows> shares = row_weights[band * params.rows.pitch + row - down.first];
      float filtered[kLength];
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        const auto run = channels.load(columns[j] + offset);
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          const float term = run[i];
          if (j == 0)
            filtered[i] = weights[0] * term;
          else
            filtered[i] = fma_if(first + j * lanes < across.end, weights[j], term, filtered[i]);
        }
      }
#pragma unroll
      for (int k = 0; k < kRows * kLength; ++k) {
        const float share = shares.values[k / kLength];
        float& sum = sums[k / kLength][k % kLength];
        sum = fma_if(share == share, share, filtered[k % kLength], sum);
      }
    }
  }

#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (int k = 0; k < kRows * kLength; ++k) {
      float& sum = sums[k / kLength][k % kLength];
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
  }
  if (!exists || (thread & (lanes - 1)) != 0) return;
  place.row = band * kRows;
  params.out.round_and_store<T>(place, count, sums, params.rows.outputs - place.row);
}

// A thread's rows, and the taps of a row that it loads at once.
constexpr int kShapes[][2] = {{1, 2}, {1, 4}, {2, 2}, {4, 1}, {4, 2}, {4, 4}};

// A band pays where its outputs share inputs.
int shape_of(const Resampling& problem) {
  const auto& [down, across] = problem.filters;
  const bool is_transposed = problem.is_transposed;
  const double readers = down.reach() / (is_transposed ? 1 : down.step);
  const double taps = across.reach() / (is_transposed ? across.step : 1);
  if (readers > 3 || (is_transposed ? down.step > 1 : down.step < 1)) {
    return taps < 1.5 ? 3 : taps < 3 ? 4 : 5;
  }
  return readers > 1.5 ? 2 : taps < 3 ? 0 : 1;
}

TableParams tables_of(const Resampling& problem, ScratchLayout& layout) {
  const auto& [in, out, filters, is_transposed] = problem;
  return {{filters[0], filters[1]},
          {{filters[0], is_transposed, kShapes[shape_of(problem)][0], layout},
           {filters[1], is_transposed, 1, layout}},
          is_transposed};
}

}  // namespace

size_t scratch_bytes(const Resampling& problem) {
  ScratchLayout layout(nullptr);
  tables_of(problem, layout);
  return layout.bytes();
}

void run(const Queue& queue, Resampling problem, void* scratch) {
  ScratchLayout layout(scratch);
  const TableParams listing = tables_of(problem, layout);
  const Table &rows = listing.tables[0], &columns = listing.tables[1];
  launch<list_taps>(queue, {ceil_div(rows.slots() + columns.slots(), kThreads), kThreads}, listing);

  Images &in = problem.in, &out = problem.out;
  join_planes(in, out);
  const int length = run_length(in.dtype);
  Params params{in, {out, length}, rows, columns, {in, out, rows.bands}, 0};
  const int most_bits = in.has_inner_channels() ? 3 : 5;
  while (params.lane_bits < most_bits && in.width / out.width >= 8 << params.lane_bits &&
         params.walk.threads() << params.lane_bits < INT32_MAX / 4) {
    ++params.lane_bits;
  }
  const Grid grid{ceil_div(params.walk.threads() << params.lane_bits, kThreads), kThreads};
  with_runs(in.dtype, in.has_vectors(length), [&](auto tag, auto is_vector) {
    using T = typename decltype(tag)::Type;
    with_index<std::size(kShapes)>(shape_of(problem), [&](auto i) {
      launch<resample<T, decltype(is_vector)::value, kShapes[i][0], kShapes[i][1]>>(queue, grid,
                                                                                    params);
    });
  });
}

}  // namespace tk::vision
