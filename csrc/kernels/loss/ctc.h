// Connectionist temporal classification. Lengths and labels are read on the device, and a sequence
// with one that is out of range has a loss and gradients of NaN.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk::ctc {

constexpr int kMostLabels = 4095;  // of one sequence

struct Strided {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t strides[3] = {};
};

struct Problem {
  int frames, sequences, classes, blank;
  Strided scores;  // (frames, sequences, classes)
  // (sequences, width), or all `width` labels one after the other, with a first stride of 0
  Strided targets;
  int width;
  bool is_concatenated;
  Strided input_lengths, target_lengths;
  bool normalizes, zeroes_infinity;
  Strided losses;  // in float32; with `grad_scores`, their given gradient
  Strided grad_scores = {};

  // A longer target fits no path.
  int most_labels() const { return width < frames ? width : frames; }
};

size_t scratch_bytes(const Problem& problem);

// There is at least one sequence.
void run(const Queue& queue, const Problem& problem, void* scratch);

}  // namespace tk::ctc
