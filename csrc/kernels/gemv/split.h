// The product for any number of rows, and for experts.
#pragma once

#include "kernels/gemv/gemv.h"

namespace tk::gemv {

size_t split_scratch_bytes(const Device& device, const Gemv& problem);

void launch_split(const Queue& queue, const Gemv& problem, void* scratch);

}  // namespace tk::gemv
