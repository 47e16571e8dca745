#pragma once

#include <torch_kernels/c_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace tk {

// The C API turns this into its status and the text of tk_last_error().
class Error : public std::runtime_error {
 public:
  Error(TkStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  TkStatus status() const { return status_; }

 private:
  TkStatus status_;
};

// Batch-size finders look for these words, full stop included.
constexpr char kOutOfMemory[] = "CUDA out of memory. ";

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Error(TK_INVALID_ARGUMENT, concat(parts...));
}

}  // namespace tk
