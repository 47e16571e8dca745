// The two kinds of device memory that a call needs, both stream-ordered.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>

#include "bindings/python/array.h"
#include "bindings/python/cuda/runtime.h"

namespace tk::python {

// An output, which outlives the call and perhaps its stream.
class OutputStorage final : public Storage {
 public:
  OutputStorage(const TkOutput& layout, int device, Stream stream,
                std::shared_ptr<const Event> written);
  ~OutputStorage() override;

  void* data() const override { return data_; }
  void share_with(std::optional<Stream> consumer) override;

 private:
  void* data_;
  int device_;
  std::shared_ptr<const Event> written_;
  std::atomic<bool> left_default_stream_;
};

// The allocator behind a TkContext. Destroy it once the op is queued, with the device current.
class Scratch {
 public:
  Scratch(int device, Stream stream) : device_(device), stream_(stream) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  TkContext context();
  // The core knows only that it got no memory; this throws the reason.
  void rethrow_failure() const;

 private:
  int device_;
  Stream stream_;
  void* data_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace tk::python
