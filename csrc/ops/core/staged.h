// For a kernel that takes only the usual layouts.
#pragma once

#include <array>

#include "ops/core/sequence.h"

namespace tk {

// The call's kResults results, and then its inputs. Absent ones are null.
template <size_t kCount>
using Operands = std::array<const Tensor*, kCount>;

// Calls launch(queue, problem) with the problem that describe(operands) gives. Where that gives
// none, the operands become temporaries, whose rows are aligned and evenly spaced.
template <size_t kResults, size_t kCount, class Describe, class Launch>
const char* run_staged(const Call& call, const Operands<kCount>& given, Describe&& describe,
                       Launch&& launch) {
  if (const auto problem = describe(given)) return launch(call.queue, *problem);
  return Sequence::run(call, [&](Sequence& sequence) {
    Tensor temporaries[kCount];
    Operands<kCount> staged{};
    for (size_t i = 0; i < kCount; ++i) {
      if (given[i] == nullptr) continue;
      staged[i] = &(temporaries[i] = sequence.temporary(given[i]->shape, given[i]->dtype));
      if (i >= kResults && !given[i]->shape.is_empty()) sequence.copy(*staged[i], *given[i]);
    }
    sequence.launch(
        [&](const Queue& queue) { sequence.report(launch(queue, describe(staged).value())); });
    for (size_t i = 0; i < kResults; ++i) {
      if (given[i] != nullptr && !given[i]->shape.is_empty()) sequence.copy(*given[i], *staged[i]);
    }
  });
}

}  // namespace tk
