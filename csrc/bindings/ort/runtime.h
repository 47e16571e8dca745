// Calls into ONNX Runtime, with its statuses turned into exceptions and back.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>

#include "bindings/ort/ort_abi.h"

namespace tk::ort {

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code(code) {}
  const ErrorCode code;
};

template <class Function>
using Pointer = Function*;

// One process may hold two copies of ONNX Runtime, so each op remembers the one that loaded it.
class Runtime {
  const Api* api_;

 public:
  explicit Runtime(const Api* api) : api_(api) {}

#define TK_ORT_MEMBER(slot, name, ...) \
  const Pointer<__VA_ARGS__> name =    \
      reinterpret_cast<Pointer<__VA_ARGS__>>(reinterpret_cast<void* const*>(api_)[slot]);
  TK_ORT_FUNCTIONS(TK_ORT_MEMBER)
  TK_ORT_FUNCTIONS_OF_VERSION_28(TK_ORT_MEMBER)
#undef TK_ORT_MEMBER

  // Consumes a status, and returns its message; none for success.
  std::string message_of(Status* status) const {
    if (status == nullptr) return {};
    std::string message = GetErrorMessage(status);
    ReleaseStatus(status);
    return message.empty() ? "ONNX Runtime gave no reason" : message;
  }

  void check(Status* status) const {
    if (status != nullptr) throw Error(ErrorCode::kFail, message_of(status));
  }

  // The boundary that no exception crosses.
  template <class Function>
  Status* guarded(const std::string& subject, Function&& function) const noexcept {
    try {
      function();
      return nullptr;
    } catch (const Error& error) {
      return CreateStatus(error.code, (subject + ": " + error.what()).c_str());
    } catch (const std::exception& error) {
      return CreateStatus(ErrorCode::kFail, (subject + ": " + error.what()).c_str());
    }
  }
};

}  // namespace tk::ort
