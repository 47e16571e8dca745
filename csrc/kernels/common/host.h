// The threads that a caller lends to a kernel that runs on the CPU.
#pragma once

#include <cstddef>

namespace tk {

// Calls `task(task_state, i)` for each i below `count`, on any threads, and waits for them all.
struct HostThreads {
  void (*for_each)(void* state, size_t count, void (*task)(void*, size_t), void* task_state);
  void* state;

  template <class Task>
  void run(size_t count, Task task) const {
    for_each(state, count, [](void* task, size_t i) { (*static_cast<Task*>(task))(i); }, &task);
  }
};

}  // namespace tk
