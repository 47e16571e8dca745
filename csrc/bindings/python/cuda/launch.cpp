#include "bindings/python/cuda/launch.h"

#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "bindings/python/cuda/borrow.h"
#include "bindings/python/cuda/memory.h"
#include "bindings/python/cuda/runtime.h"
#include "bindings/python/errors.h"

namespace py = pybind11;

namespace tk::python {
namespace {

// A producer reuses memory as soon as we let go of it, in an order that ignores our stream.
struct QueuedOp {
  std::shared_ptr<const Event> finished;
  std::vector<BorrowedTensor> inputs;
};

// Guarded by the GIL. Never destroyed: producers' deleters need a live interpreter.
std::deque<QueuedOp>& queued_ops() {
  static auto* queue = new std::deque<QueuedOp>;
  return *queue;
}

void release_finished_inputs() {
  std::deque<QueuedOp>& queue = queued_ops();
  while (!queue.empty() && queue.front().finished->has_happened()) {
    // Destroyed only after the pop, since a deleter may run Python and let another thread in.
    const QueuedOp finished = std::move(queue.front());
    queue.pop_front();
  }
}

// Points the call's values at the tensors in the result.
std::vector<BorrowedTensor> borrow_inputs(Call& call) {
  std::vector<BorrowedTensor> inputs(call.op->parameter_count);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!call.tensors[i]) continue;
    inputs[i] = borrow(call.tensors[i], call.stream);
    call.values[i].tensor = &inputs[i].tensor;
  }
  return inputs;
}

}  // namespace

std::vector<Array> launch(Call call) {
  const DeviceGuard guard(call.device);
  if (is_capturing(call.stream)) {
    raise_error(
        PyExc_NotImplementedError,
        std::string(call.op->name) +
            ": torch_kernels.dlpack allocates its results, so a CUDA graph cannot capture it; "
            "use the torch ops or the C API");
  }
  release_finished_inputs();

  std::vector<BorrowedTensor> inputs = borrow_inputs(call);
  TkPlan plan;
  raise_unless_ok(tk_plan(call.op, call.values.data(), &plan));

  const auto finished = std::make_shared<Event>(call.device);
  std::vector<Array> outputs(call.op->output_count);
  Scratch scratch(call.device, call.stream);
  TkStatus status;
  {
    const py::gil_scoped_release release;
    DLTensor views[TK_MAX_OUTPUTS];
    for (size_t i = 0; i < outputs.size(); ++i) {
      const TkOutput& layout = plan.outputs[i];
      outputs[i] = {layout, call.device,
                    std::make_shared<OutputStorage>(layout, call.device, call.stream, finished)};
      views[i] = outputs[i].view();
    }
    const TkContext context = scratch.context();
    status = tk_run(call.op, call.values.data(), views, &context);
    finished->record(call.stream);
  }
  // Even a failed op may have queued some of its kernels.
  queued_ops().push_back({finished, std::move(inputs)});
  scratch.rethrow_failure();
  raise_unless_ok(status);
  return outputs;
}

void synchronize() {
  std::vector<std::shared_ptr<const Event>> events;
  for (const QueuedOp& op : queued_ops()) events.push_back(op.finished);
  {
    const py::gil_scoped_release release;
    for (const auto& event : events) event->synchronize();
  }
  release_finished_inputs();
}

}  // namespace tk::python
