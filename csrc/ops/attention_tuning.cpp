// A private entry point for the tests and the tuning tools. It may change in any release.
#include <torch_kernels/c_api.h>

#include "kernels/attention/plan.h"

// Replaces this thread's overrides: see tk::attention::Overrides.
extern "C" TK_API void tk_private_force_attention(int32_t consumers, int32_t splits) {
  tk::attention::overrides() = {consumers, splits};
}
