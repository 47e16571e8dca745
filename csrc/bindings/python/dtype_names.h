// The dtypes that the core knows, under the names that NumPy, torch, CuPy and JAX share.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <stdexcept>
#include <string_view>

namespace tk::python {

struct NamedDType {
  std::string_view name;
  DLDataType dtype;
};

inline constexpr NamedDType kDTypes[] = {
    {"float16", {kDLFloat, 16, 1}},
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"float32", {kDLFloat, 32, 1}},
    {"float64", {kDLFloat, 64, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"uint8", {kDLUInt, 8, 1}},
};

inline std::optional<DLDataType> dtype_named(std::string_view name) {
  for (const NamedDType& known : kDTypes) {
    if (known.name == name) return known.dtype;
  }
  return std::nullopt;
}

inline std::string_view name_of(DLDataType dtype) {
  for (const NamedDType& known : kDTypes) {
    if (known.dtype.code == dtype.code && known.dtype.bits == dtype.bits) return known.name;
  }
  throw std::logic_error("the core gave a dtype that is missing from kDTypes");
}

}  // namespace tk::python
