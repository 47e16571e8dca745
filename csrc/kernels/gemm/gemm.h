// The two ways to run a product. Each is asked for its scratch size first, so that nothing is
// launched unless everything can be.
#pragma once

#include <cstddef>

#include "kernels/common/device.h"
#include "kernels/common/scratch.h"
#include "kernels/gemm/problem.h"

namespace tk {

struct GemmOptions {
  bool may_use_scratch;  // false limits the scratch size to what the problem cannot do without
  bool allow_tf32;
  TkBlockSize block;  // for kHopperGemm; it matches a tile that is built
};

struct GemmBackend {
  size_t (*scratch_bytes)(const Device&, const FusedGemm&, const GemmOptions&);
  // Returns the kernel's name, valid until this thread's next call.
  const char* (*launch)(const Queue&, const FusedGemm&, const GemmOptions&, void* scratch);
};

// Our kernels: half operands on sm_90.
extern const GemmBackend kHopperGemm;

// cuBLASLt's product followed by an elementwise epilogue: any dtype, any GPU, no fusion.
extern const GemmBackend kVendorGemm;

}  // namespace tk
