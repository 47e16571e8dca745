#include "ops/core/status.h"

#include <cstdio>

namespace {

// A fixed buffer, since reporting must work when the host is out of memory.
thread_local char last_error[1024];

}  // namespace

TkStatus tk::fail(TkStatus status, const char* subject, const char* message) noexcept {
  std::snprintf(last_error, sizeof(last_error), "%s: %s", subject, message);
  return status;
}

const char* tk_last_error(void) { return last_error; }
