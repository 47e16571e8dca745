// GPU memory for one run of a node.
#pragma once

#include <string>

#include "bindings/ort/runtime.h"

namespace tk::ort {

// The provider's arena reuses memory in stream order, so it is returned once the work is queued.
class Scratch {
 public:
  Scratch(const Runtime& ort, const KernelContext* context, const Value* beside)
      : ort_(ort), context_(context), beside_(beside) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    if (data_ != nullptr) allocator_->Free(allocator_, data_);
    if (allocator_ != nullptr) ort_.ReleaseAllocator(allocator_);
  }

  static void* allocate(void* state, size_t bytes) noexcept {
    auto& self = *static_cast<Scratch*>(state);
    try {
      self.allocate_on_stream(bytes);
    } catch (const std::exception& error) {
      self.failure_ = error.what();
    }
    return self.data_;
  }

  const std::string& failure() const { return failure_; }

 private:
  // Not KernelContext_GetScratchBuffer, which ends the process when memory runs out.
  void allocate_on_stream(size_t bytes) {
    const MemoryInfo* memory = nullptr;
    ort_.check(ort_.GetTensorMemoryInfo(beside_, &memory));
    ort_.check(ort_.KernelContext_GetAllocator(context_, memory, &allocator_));
    SyncStream* stream = nullptr;
    ort_.check(ort_.KernelContext_GetSyncStream(context_, &stream));
    if (allocator_->AllocOnStream == nullptr) {
      throw Error(ErrorCode::kFail, "the session's allocator does not know streams");
    }
    data_ = allocator_->AllocOnStream(allocator_, bytes, stream);
  }

  const Runtime& ort_;
  const KernelContext* context_;
  const Value* beside_;
  Allocator* allocator_ = nullptr;
  void* data_ = nullptr;
  std::string failure_;
};

}  // namespace tk::ort
