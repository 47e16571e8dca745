// The boundary that no exception crosses.
#pragma once

#include <exception>

#include "kernels/common/error.h"

namespace tk {

// Stores the text of tk_last_error() and returns `status`.
TkStatus fail(TkStatus status, const char* subject, const char* message) noexcept;

template <class Function>
TkStatus guarded(const char* subject, Function&& function) noexcept {
  try {
    function();
    return TK_OK;
  } catch (const Error& error) {
    return fail(error.status(), subject, error.what());
  } catch (const std::exception& error) {
    return fail(TK_INTERNAL_ERROR, subject, error.what());
  }
}

}  // namespace tk
