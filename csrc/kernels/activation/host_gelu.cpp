// GELU on the CPU, in the vector extensions of GCC and Clang, compiled once per register width.
#include "kernels/activation/host_gelu.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#define TK_INLINE inline __attribute__((always_inline))

namespace tk {
namespace {

constexpr int64_t kElementsPerTask = 16384;
constexpr double kTanhScale = 1.5957691216057308;  // 2 * sqrt(2 / pi)
constexpr double kTanhCubic = 0.044715;
constexpr double kLog2E = 1.4426950408889634;

template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

template <int kLanes>
struct Lanes {
  using Floats = typename VectorOf<float, kLanes>::Type;
  using Words = typename VectorOf<uint32_t, kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, kLanes>::Type;

  static TK_INLINE Floats all(float value) { return Floats{} + value; }
  static TK_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

  // c[0] * x + c[1] * x^2 + ...
  template <int kDegree>
  static TK_INLINE Floats polynomial(Floats x, const float (&c)[kDegree]) {
    Floats sum = all(c[kDegree - 1]);
#pragma GCC unroll 16
    for (int i = kDegree - 2; i >= 0; --i) sum = sum * x + c[i];
    return sum * x;
  }

  // For x from -126 to 126.
  static TK_INLINE Floats exp2(Floats x) {
    constexpr float kFraction[] = {0.693147199f,   0.240226488f,   0.0555034218f,
                                   0.00961836556f, 0.00133947496f, 0.000153633305f};
    // Adding this leaves the nearest integer in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    const Floats shifted = x + kRounder;
    const Floats power = polynomial(x - (shifted - kRounder), kFraction) + 1.0f;
    return Floats(Words(power) + (Words(shifted) << 23));
  }

  // Both forms are x * cdf(x). This is cdf(-size), which has no cancellation.
  template <bool kApproximate>
  static TK_INLINE Floats tail(Floats size) {
    if constexpr (kApproximate) {
      constexpr float kLinear = -kTanhScale * kLog2E, kCubic = kLinear * kTanhCubic;
      const Floats odds = exp2(size * (size * size * kCubic + kLinear));
      return odds / (odds + 1.0f);
    } else {
      // A minimax fit of log2(cdf(-size)) + 1 up to 6, which leaves an error of 1.4e-8 in cdf.
      constexpr float kLog[] = {-1.15110582f,    -0.459201954f,    -0.0525144927f,
                                0.00708189211f,  -0.00013647344f,  -0.000198895609f,
                                4.79462684e-05f, -5.10787287e-06f, 2.16766486e-07f};
      return exp2(polynomial(size, kLog) - 1.0f);
    }
  }

  template <bool kApproximate>
  static TK_INLINE Floats gelu(Floats x) {
    const Floats size = magnitude(x);
    // Past 6 the tail is below 1e-9. It becomes exactly 0, so that infinities give PyTorch's.
    const Floats lower = size < 6.0f ? tail<kApproximate>(size) : all(0);
    return x * (x < 0.0f ? lower : 1.0f - lower);
  }

  template <DType kDType>
  static TK_INLINE Floats load(const char* address) {
    if constexpr (kDType == DType::kFloat32) {
      Floats values;
      std::memcpy(&values, address, sizeof(values));
      return values;
    } else {
      Halves halves;
      std::memcpy(&halves, address, sizeof(halves));
      const Words bits = __builtin_convertvector(halves, Words);
      if constexpr (kDType == DType::kBFloat16) return Floats(bits << 16);
      // The product corrects the exponent's bias, for subnormal numbers too.
      const Floats size = Floats((bits & 0x7fff) << 13) * 0x1p112f;
      const Words widened = size < 0x1p16f ? Words(size) : Words(size) | 0x7f800000;
      return Floats(widened | (bits & 0x8000) << 16);
    }
  }

  // Rounds to the nearest, and ties to even. |GELU(x)| <= |x|, so no finite value overflows.
  template <DType kDType>
  static TK_INLINE void store(char* address, Floats values) {
    if constexpr (kDType == DType::kFloat32) {
      std::memcpy(address, &values, sizeof(values));
    } else {
      // A NaN has its input's bits or none in those that are dropped, so it cannot carry.
      Words bits = Words(values);
      if constexpr (kDType == DType::kBFloat16) {
        bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      } else {
        const Floats size = magnitude(values);
        const Words wide = Words(size);
        const Words normal = (wide - (112 << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
        const Words subnormal = Words(size + 0.5f) - Words(all(0.5f));
        const Words finite = size < 0x1p-14f ? subnormal : normal;
        bits = (size < 0x1p16f ? finite : wide >> 13 & 0x7fff) | (bits >> 16 & 0x8000);
      }
      const Halves halves = __builtin_convertvector(bits, Halves);
      std::memcpy(address, &halves, sizeof(halves));
    }
  }

  template <DType kDType, bool kApproximate>
  static TK_INLINE void run(const char* x, char* out, int64_t bytes) {
    constexpr int kStep = kLanes * size_of(kDType);
    int64_t done = 0;
    for (; done + kStep <= bytes; done += kStep) {
      store<kDType>(out + done, gelu<kApproximate>(load<kDType>(x + done)));
    }
    if (done == bytes) return;
    char rest[kStep] = {};
    std::memcpy(rest, x + done, bytes - done);
    store<kDType>(rest, gelu<kApproximate>(load<kDType>(rest)));
    std::memcpy(out + done, rest, bytes - done);
  }
};

struct Kernel {
  void (*run)(const char* x, char* out, int64_t bytes);
  const char* name;
};

template <DType kDType, bool kApproximate>
struct Widths {
  static void portable(const char* x, char* out, int64_t bytes) {
    Lanes<4>::run<kDType, kApproximate>(x, out, bytes);
  }

#ifdef __x86_64__
  __attribute__((target("avx2,fma"))) static void avx2(const char* x, char* out, int64_t bytes) {
    Lanes<8>::run<kDType, kApproximate>(x, out, bytes);
  }
#endif

  static Kernel widest() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      return {avx2, "gelu_cpu avx2"};
    }
#endif
    return {portable, "gelu_cpu portable"};
  }
};

template <bool kApproximate>
void in_float64(const char* x, char* out, int64_t bytes) {
  const auto* first = reinterpret_cast<const double*>(x);
  std::transform(first, first + bytes / 8, reinterpret_cast<double*>(out), [](double value) {
    if (!kApproximate) return value * 0.5 * std::erfc(-value * M_SQRT1_2);
    return value / (1 + std::exp(-kTanhScale * value * (1 + kTanhCubic * value * value)));
  });
}

template <bool kApproximate>
Kernel choose(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return Widths<DType::kFloat16, kApproximate>::widest();
    case DType::kBFloat16:
      return Widths<DType::kBFloat16, kApproximate>::widest();
    case DType::kFloat32:
      return Widths<DType::kFloat32, kApproximate>::widest();
    default:
      break;
  }
  return {in_float64<kApproximate>, "gelu_cpu float64"};
}

}  // namespace

const char* run_host_gelu(const HostThreads& threads, DType dtype, bool approximate, const void* x,
                          void* out, int64_t count) {
  const Kernel kernel = approximate ? choose<true>(dtype) : choose<false>(dtype);
  const int64_t bytes = count * size_of(dtype), per_task = kElementsPerTask * size_of(dtype);
  threads.run((bytes + per_task - 1) / per_task, [&](int64_t task) {
    const int64_t start = task * per_task;
    kernel.run(static_cast<const char*>(x) + start, static_cast<char*>(out) + start,
               std::min(per_task, bytes - start));
  });
  return kernel.name;
}

}  // namespace tk
