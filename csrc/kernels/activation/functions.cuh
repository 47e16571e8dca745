// The activations and their derivatives, for the elementwise kernel and the GEMM epilogues.
//
// `T` is the type of the tensor. For half types the functions use hardware approximations whose
// error is a small fraction of the final rounding. All keep PyTorch's NaNs and infinities.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/numeric.cuh"

namespace tk {

TK_DEVICE float approximate_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TK_DEVICE float approximate_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TK_DEVICE float approximate_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
struct Transcendentals {
  using Real = Compute<T>;
  static constexpr bool kFast = sizeof(T) == 2;
  static constexpr double kLog2E = 1.4426950408889634;

  // exp(scale * x); the scale is separate so that it folds into the change of base.
  static TK_DEVICE Real scaled_exp(double scale, Real x) {
    if constexpr (kFast) return approximate_exp2(Real(scale * kLog2E) * x);
    return exp(Real(scale) * x);
  }

  // Not tanh.approx: its absolute error would swamp the negative tail in float16.
  static TK_DEVICE Real sigmoid(Real x, Real slope = 1) {
    if constexpr (kFast) {
      return approximate_reciprocal(1 + approximate_exp2(Real(-kLog2E) * slope * x));
    }
    return 1 / (1 + exp(-slope * x));
  }

  static TK_DEVICE Real normal_cdf(Real x) {
    if constexpr (kFast) {
      // A minimax fit of log2(cdf(-t)): within 7.5e-5 of cdf, relatively, up to t = 4, and within
      // 3e-9 beyond. It falls to -inf, so large arguments need no clamp.
      const float t = fabsf(x);
      float exponent = -3.4442448e-4f;
      exponent = fmaf(exponent, t, 6.0723685e-3f);
      exponent = fmaf(exponent, t, -4.9128417e-2f);
      exponent = fmaf(exponent, t, -0.46275198f);
      exponent = fmaf(exponent, t, -1.1499881f);
      exponent = fmaf(exponent, t, -1.0f);
      const float tail = approximate_exp2(exponent);
      return x > 0 ? 1 - tail : tail;
    }
    return Real(0.5) * (1 + erf(x * Real(0.7071067811865476)));
  }
};

template <class T>
struct Gelu : Transcendentals<T> {
  using Real = Compute<T>;
  static TK_DEVICE Real value(Real x) { return x * Gelu::normal_cdf(x); }
  static TK_DEVICE Real backward(Real grad, Real x) {
    const Real density = Real(0.3989422804014327) * Gelu::scaled_exp(-0.5, x * x);
    return grad * (Gelu::normal_cdf(x) + x * density);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class T>
struct GeluTanh : Transcendentals<T> {
  using Real = Compute<T>;
  static constexpr double kLinear = 2 * 0.7978845608028654;
  static constexpr double kCubic = kLinear * 0.044715;

  static TK_DEVICE Real argument(Real x) { return x * (Real(kLinear) + Real(kCubic) * (x * x)); }
  static TK_DEVICE Real value(Real x) { return x * GeluTanh::sigmoid(argument(x)); }
  static TK_DEVICE Real small_side(Real x) { return GeluTanh::sigmoid(-fabs(argument(x))); }
  static TK_DEVICE Real backward(Real grad, Real x) {
    // Both factors of s * (1 - s) come from the small side, where nothing cancels.
    const Real tail = small_side(x);
    const Real slope = tail * (1 - tail) * (Real(kLinear) + Real(3 * kCubic) * (x * x));
    return grad * ((x > 0 ? 1 - tail : tail) + x * slope);
  }
};

template <class T>
struct Relu {
  using Real = Compute<T>;
  static TK_DEVICE Real value(Real x) { return x < 0 ? Real(0) : x; }
  static TK_DEVICE Real backward(Real grad, Real x) { return x <= 0 ? Real(0) : grad; }
};

template <class T>
struct SquaredRelu {
  using Real = Compute<T>;
  static TK_DEVICE Real value(Real x) { return Relu<T>::value(x) * Relu<T>::value(x); }
  static TK_DEVICE Real backward(Real grad, Real x) { return Relu<T>::backward(2 * x * grad, x); }
};

// SiLU and QuickGELU, which share their code in every kernel.
template <class T>
struct Swish : Transcendentals<T> {
  using Real = Compute<T>;
  Real slope;

  TK_DEVICE Real value(Real x) const { return x * Swish::sigmoid(x, slope); }
  TK_DEVICE Real backward(Real grad, Real x) const {
    const Real s = Swish::sigmoid(x, slope);
    return grad * s * (1 + x * fma(s, -slope, slope));
  }
};

template <class T>
struct Identity {
  using Real = Compute<T>;
  static TK_DEVICE Real value(Real x) { return x; }
  static TK_DEVICE Real backward(Real grad, Real) { return grad; }
};

// function.value(x), in the form that shares the most work with function.backward.
template <class Function>
TK_DEVICE float value_beside_backward(Function function, float x) {
  return function.value(x);
}

template <class T>
TK_DEVICE float value_beside_backward(GeluTanh<T> function, float x) {
  const float tail = function.small_side(x);
  return x * (x > 0 ? 1 - tail : tail);
}

// Calls `function` with the functor of `activation`, or not at all when there is none.
template <class T, class Function>
TK_DEVICE void dispatch_activation(TkActivation activation, Function&& function) {
  if (activation == TK_ACTIVATION_NONE) return;
  if (activation == TK_ACTIVATION_GELU) {
    function(Gelu<T>{});
  } else if (activation == TK_ACTIVATION_GELU_TANH) {
    function(GeluTanh<T>{});
  } else if (activation == TK_ACTIVATION_RELU) {
    function(Relu<T>{});
  } else if (activation == TK_ACTIVATION_SQUARED_RELU) {
    function(SquaredRelu<T>{});
  } else {
    function(Swish<T>{{}, activation == TK_ACTIVATION_SILU ? 1 : Compute<T>(1.702)});
  }
}

template <class T, class Function>
TK_DEVICE void dispatch_activation_or_identity(TkActivation activation, Function&& function) {
  if (activation == TK_ACTIVATION_NONE) {
    function(Identity<T>{});
  } else {
    dispatch_activation<T>(activation, function);
  }
}

}  // namespace tk
