// The product for any number of rows, and for experts.
#pragma once

#include "kernels/gemv/gemv.h"

namespace tk::gemv {

// Whether Hopper's kernel serves it: quantised weights, with scales in one of the usual layouts.
bool suits_wgmma(const Device& device, const Gemv& problem);

size_t split_scratch_bytes(const Device& device, const Gemv& problem);

// Returns the kernel's name.
const char* launch_split(const Queue& queue, const Gemv& problem, void* scratch);

}  // namespace tk::gemv
