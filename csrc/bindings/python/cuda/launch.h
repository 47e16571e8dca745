// Runs a parsed call. This folder is compiled only in CUDA builds.
#pragma once

#include <vector>

#include "bindings/python/array.h"
#include "bindings/python/call.h"

namespace tk::python {

// Queues the op on the call's stream, and holds its inputs until it has run.
std::vector<Array> launch(Call call);

// Waits for every queued op, and lets go of their inputs.
void synchronize();

}  // namespace tk::python
