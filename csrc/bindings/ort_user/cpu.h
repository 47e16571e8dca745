// A run on the CPU, and the part of TVM's runtime that its code calls.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>

#include "bindings/ort/runtime.h"
#include "bindings/ort_user/table.h"

namespace tk::ort::user {

class Cpu {
 public:
  static constexpr char kProvider[] = "CPUExecutionProvider";
  static constexpr Code Call::* kCode = &Call::cpu;

  // TVM's TVMParallelGroupEnv and FTVMParallelLambda.
  struct Team {
    void* barrier;
    int32_t size;
  };
  using Task = int(int index, Team*, void* closure);

  Cpu(const Runtime& ort, KernelContext* context, const Value*) : ort_(ort), context_(context) {}

  void* stream() const { return nullptr; }

  char* allocate(size_t bytes) {
    memory_.reset(new char[bytes]);
    return memory_.get();
  }

  void zero(void* data, size_t bytes) const { std::memset(data, 0, bytes); }

  void run(Function* function, const int64_t* words) {
    running_ = this;
    if (function(words) != 0) throw Error(ErrorCode::kFail, failure_);
  }

  int64_t read(const int64_t* word) const { return *word; }

  // Shares a loop among the session's threads. No exception may pass through the kernel.
  static int in_parallel(Task* task, void* closure, int) noexcept {
    // ONNX Runtime does not tell the size of its pool, which takes any number of tasks.
    static const int32_t cores = std::max(1u, std::thread::hardware_concurrency());
    struct Loop {
      Task* task;
      void* closure;
      Team team;
      std::atomic<int> status;
    } loop{task, closure, {nullptr, cores}, 0};
    const auto run_share = [](void* state, size_t index) {
      auto& loop = *static_cast<Loop*>(state);
      loop.status |= loop.task(static_cast<int>(index), &loop.team, loop.closure);
    };
    Cpu& self = *running_;
    Status* status = self.ort_.KernelContext_ParallelFor(self.context_, run_share, cores, 0, &loop);
    if (status == nullptr) return loop.status;
    self.failure_ = self.ort_.message_of(status);
    return -1;
  }

 private:
  static inline thread_local Cpu* running_ = nullptr;

  const Runtime& ort_;
  KernelContext* context_;
  std::unique_ptr<char[]> memory_;
  std::string failure_ = "out of memory";  // The only failure of a kernel's own.
};

// The kernels are compiled for x86-64-v3.
inline void check_processor() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    throw Error(ErrorCode::kNotImplemented, "a model's own kernels need a CPU with AVX2");
  }
#endif
}

}  // namespace tk::ort::user

// TVM's code calls through these pointers, which its own loader would set.
extern "C" {
auto* __TVMBackendParallelLaunch = &tk::ort::user::Cpu::in_parallel;
auto* __TVMBackendAllocWorkspace = +[](int, int, uint64_t bytes, int, int) {
  constexpr size_t kAlignment = 64;
  return std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
};
auto* __TVMBackendFreeWorkspace = +[](int, int, void* data) {
  std::free(data);
  return 0;
};
}
