// Batch normalisation and an activation, on dense tensors.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"

namespace tk::batch_norm {

// The sizes of a row-major tensor. One that is channels-last has inner = 1.
struct Extents {
  int64_t outer, channels, inner;

  TK_HOST_DEVICE int64_t values_per_channel() const { return outer * inner; }
};

// A value for each channel.
struct PerChannel {
  char* data = nullptr;  // null if the tensor is absent
  DType dtype = DType::kFloat32;
  int64_t stride = 0;
};

// y = activation((x - mean) * inverse_std * weight + bias)
struct Norm {
  Extents extents;
  DType dtype;
  TkActivation activation;
  PerChannel mean, spread, weight, bias;
};

struct RunningStatistic {
  PerChannel before, after;
};

// Training first writes the batch's mean and inverse_std to `mean` and `spread`. Otherwise they are
// given, and `spread` is the variance.
struct Forward {
  Norm norm;
  const char* x;
  char* y;
  double eps;
  bool training = false;
  double momentum = 0;
  RunningStatistic running_mean = {}, running_variance = {};
};

// `spread` is inverse_std. Unless `training`, the statistics do not depend on x.
struct Backward {
  Norm norm;
  const char *grad, *x;
  char* grad_x;  // null if not wanted
  PerChannel grad_weight, grad_bias;
  bool training;

  bool needs_sums() const { return (training && grad_x) || grad_weight.data || grad_bias.data; }
};

}  // namespace tk::batch_norm
