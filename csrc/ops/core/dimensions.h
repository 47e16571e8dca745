// A loop nest over several strided tensors, reduced to as few loops as their strides allow.
#pragma once

#include <torch_kernels/c_api.h>

#include <array>

namespace tk {

template <size_t kTensors>
struct Dimension {
  int64_t size = 1;
  std::array<int64_t, kTensors> strides{};
};

template <size_t kTensors>
class Dimensions {
 public:
  Dimensions() {}  // which leaves `items_` as it is

  // Adds a loop around the present ones, or lengthens the outermost if it continues that one.
  void wrap(const Dimension<kTensors>& outer) {
    if (outer.size == 1) return;
    if (count_ > 0 && continues(items_[count_ - 1], outer)) {
      items_[count_ - 1].size *= outer.size;
    } else {
      items_[count_++] = outer;
    }
  }

  int count() const { return count_; }
  // Innermost first.
  Dimension<kTensors>* begin() { return items_; }
  Dimension<kTensors>* end() { return items_ + count_; }
  // Past count(), a loop of one step.
  Dimension<kTensors> operator[](int index) const {
    return index < count_ ? items_[index] : Dimension<kTensors>{};
  }

 private:
  static bool continues(const Dimension<kTensors>& inner, const Dimension<kTensors>& outer) {
    for (size_t i = 0; i < kTensors; ++i) {
      if (outer.strides[i] != inner.strides[i] * inner.size) return false;
    }
    return true;
  }

  int count_ = 0;
  union {
    Dimension<kTensors> items_[TK_MAX_RANK];
  };
};

}  // namespace tk
