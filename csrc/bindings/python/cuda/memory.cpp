#include "bindings/python/cuda/memory.h"

#include <utility>

namespace tk::python {
namespace {

size_t byte_size(const TkOutput& layout) {
  size_t bytes = layout.dtype.bits / 8;
  for (int i = 0; i < layout.ndim; ++i) {
    if (__builtin_mul_overflow(bytes, layout.shape[i], &bytes)) {
      throw OutOfDeviceMemory("the result is larger than the address space");
    }
  }
  return bytes;
}

}  // namespace

OutputStorage::OutputStorage(const TkOutput& layout, int device, Stream stream,
                             std::shared_ptr<const Event> written)
    : data_(allocate_on(stream, device, byte_size(layout))),
      device_(device),
      written_(std::move(written)),
      left_default_stream_(stream != kDefaultStream) {}

// Consumers drop a tensor while their kernels are still queued to read it, and the streams they
// named may since have been destroyed. So the memory is freed on the default stream, which always
// exists, behind all queued work if any other stream was involved.
OutputStorage::~OutputStorage() {
  clean_up(device_, [&] {
    if (left_default_stream_) {
      Event all_work(device_);
      all_work.record_device();
      all_work.block(kDefaultStream);
    }
    check(cudaFreeAsync(data_, to_cuda(kDefaultStream)), "free a result");
  });
}

void OutputStorage::share_with(std::optional<Stream> consumer) {
  if (consumer != kDefaultStream) left_default_stream_ = true;
  if (!consumer) return;
  const DeviceGuard guard(device_);
  written_->block(*consumer);
}

Scratch::~Scratch() {
  if (data_ == nullptr) return;
  clean_up(device_, [&] { check(cudaFreeAsync(data_, to_cuda(stream_)), "free scratch memory"); });
}

TkContext Scratch::context() {
  TkContext context{};
  context.stream = to_cuda(stream_);
  context.allocator_state = this;
  context.allocate = [](void* state, size_t bytes) noexcept -> void* {
    Scratch& self = *static_cast<Scratch*>(state);
    try {
      return self.data_ = allocate_on(self.stream_, self.device_, bytes);
    } catch (...) {
      self.failure_ = std::current_exception();  // it must not unwind through the C API
      return nullptr;
    }
  };
  return context;
}

void Scratch::rethrow_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace tk::python
