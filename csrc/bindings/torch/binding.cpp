// Registers each row of the op table with PyTorch's dispatcher as three ops:
//
//   name             runs our kernel on CUDA tensors, or else calls _name_reference
//   _name_supported  checks the arguments and says whether our kernel serves them
//   _name_reference  is implemented by the Python package
//
// A row with written parameters also has the three for `name_`, which works in place.
#include <torch_kernels/c_api.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "bindings/torch/convert.h"
#include "kernels/common/error.h"
#include "ops/core/binding_api.h"

namespace tk::torch_binding {
namespace {

using torch_abi::check;
using torch_abi::cpu;
using torch_abi::Value;

constexpr char kNamespace[] = "Kernels";

// Without the Python package, which sets this, there is no reference to fall back on.
std::atomic<bool> references_registered{false};

// The stable ABI drops what a reference raises, so the Python package leaves it here.
struct Failure {
  TkStatus status = TK_INTERNAL_ERROR;
  std::string message = "PyTorch's implementation failed, and printed the cause above";
};
thread_local Failure reference_failure;

[[noreturn]] void raise(TkStatus status, const std::string& message) {
  if (status == TK_OUT_OF_MEMORY) torch_abi::throw_out_of_memory(message);
  throw std::runtime_error(message);
}

void raise_on(TkStatus status) {
  if (status != TK_OK) raise(status, tk_last_error());
}

// A row as one PyTorch op, whose first `written` outputs go into its arguments.
struct Form {
  const TkOp& op;
  int written = 0;

  static Form in_place(const TkOp& op) {
    int count = 0;
    while (tk_private_written_by(&op, count) >= 0) ++count;
    return {op, count};
  }

  std::string name() const { return op.name + std::string(written > 0 ? "_" : ""); }
  std::string companion(const char* suffix) const {
    return (op.name[0] == '_' ? "" : "_") + name() + suffix;
  }
};

// Torch's allocator reuses memory in stream order, so it may be released once the work is queued.
struct Scratch {
  DLDevice device;
  OwnedTensor tensor;

  static void* allocate_bytes(void* state, size_t bytes) {
    auto& scratch = *static_cast<Scratch*>(state);
    TkOutput buffer{{kDLUInt, 8, 1}, 1, {static_cast<int64_t>(bytes)}, {1}};
    DLTensor descriptor{};
    scratch.tensor = allocate(buffer, scratch.device, descriptor);
    return descriptor.data;
  }
};

void call_reference(const Form& form, BoxedArguments& arguments, Value* stack) {
  const std::string name = std::string(kNamespace) + "::" + form.companion("_reference");
  arguments.release();
  if (cpu().torch_call_dispatcher(name.c_str(), "", stack, torch_abi::kTargetVersion) != 0) {
    const Failure failure = std::exchange(reference_failure, {});
    raise(failure.status, concat(form.op.name, ": ", failure.message));
  }
}

void run(const Form& form, Value* stack) {
  const TkOp& op = form.op;
  BoxedArguments arguments(op, stack);
  TkPlan plan;
  raise_on(tk_plan(&op, arguments.values(), &plan));
  if (plan.route != TK_ROUTE_KERNEL && references_registered) {
    raise_on(tk_log_fallback(&op, arguments.values(), &plan));
    return call_reference(form, arguments, stack);
  }

  const DLDevice device = arguments.device();
  OwnedTensor outputs[TK_MAX_OUTPUTS];
  DLTensor descriptors[TK_MAX_OUTPUTS];
  for (int i = 0; i < form.written; ++i) {
    descriptors[i] = arguments.writable(tk_private_written_by(&op, i));
  }
  for (int i = form.written; i < op.output_count; ++i) {
    outputs[i] = allocate(plan.outputs[i], device, descriptors[i]);
    if (!outputs[i]) {
      raise(TK_OUT_OF_MEMORY, concat(op.name, ": ", kOutOfMemory,
                                     "The output does not fit; PyTorch printed the details above"));
    }
  }
  Scratch scratch{device, nullptr};
  TkContext context{nullptr, Scratch::allocate_bytes, &scratch, 0};
  check(torch_abi::cuda().aoti_torch_get_current_cuda_stream(device.device_id, &context.stream),
        "finding the current stream");
  raise_on(tk_private_run_asserting(&op, arguments.values(), descriptors, &context));
  for (int i = form.written; i < op.output_count; ++i) {
    stack[i - form.written] = reinterpret_cast<Value>(outputs[i].release());
  }
}

void report_support(const Form& form, Value* stack) {
  const TkOp& op = form.op;
  const BoxedArguments arguments(op, stack);
  TkPlan plan;
  raise_on(tk_plan(&op, arguments.values(), &plan));
  if (plan.route != TK_ROUTE_KERNEL) raise_on(tk_log_fallback(&op, arguments.values(), &plan));
  stack[0] = plan.route == TK_ROUTE_KERNEL;
}

// A boxed kernel carries no state, so each row needs a function of its own. The build counts at
// least as many as the table has.
constexpr int kMaxRows = TK_MAX_ROWS;

template <auto kFunction, bool kInPlace, int kRow>
void boxed(Value* stack, uint64_t, uint64_t) {
  static const Form form = kInPlace ? Form::in_place(whole_op_at(kRow)) : Form{whole_op_at(kRow)};
  kFunction(form, stack);
}

template <auto kFunction, bool kInPlace>
constexpr auto kKernelPerRow = []<int... kRows>(std::integer_sequence<int, kRows...>) {
  return std::array<torch_abi::BoxedKernel, kMaxRows>{boxed<kFunction, kInPlace, kRows>...};
}(std::make_integer_sequence<int, kMaxRows>{});

std::string parameter_list(const Form& form) {
  const TkOp& op = form.op;
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::showpoint << '(';
  for (int i = 0, written = 0; i < op.parameter_count; ++i) {
    constexpr const char* kTypeByKind[] = {"Tensor", "Tensor?",     "float", "int",
                                           "bool",   "ScalarType?", "float?"};
    const TkParameter& parameter = op.parameters[i];
    text << (i > 0 ? ", " : "") << kTypeByKind[parameter.kind];
    if (written < form.written && tk_private_written_by(&op, written) == i) {
      text << '(' << static_cast<char>('a' + written++) << "!)";
    }
    text << ' ' << parameter.name;
    if (!parameter.has_default) continue;
    text << '=';
    if (parameter.kind == TK_FLOAT) {
      text << parameter.default_value.real;
    } else if (parameter.kind == TK_INT) {
      text << parameter.default_value.integer;
    } else if (parameter.kind == TK_BOOL) {
      text << (parameter.default_value.integer ? "True" : "False");
    } else {
      text << "None";
    }
  }
  text << ')';
  return text.str();
}

std::string result_list(const Form& form) {
  const int count = form.op.output_count - form.written;
  std::string results;
  for (int i = 0; i < count; ++i) results += i == 0 ? "Tensor" : ", Tensor";
  return count == 1 ? results : "(" + results + ")";
}

// The library objects are never deleted: that would remove the ops.
void define(const std::string& schema) {
  static const torch_abi::LibraryHandle library = [] {
    torch_abi::LibraryHandle handle = nullptr;
    check(cpu().aoti_torch_library_init_fragment(kNamespace, "torch_kernels", 0, &handle),
          "opening a library");
    return handle;
  }();
  check(cpu().aoti_torch_library_def(library, schema.c_str()), schema.c_str());
}

void implement(const std::string& name, const char* key, torch_abi::BoxedKernel kernel) {
  torch_abi::LibraryHandle library = nullptr;
  check(cpu().aoti_torch_library_init_impl(kNamespace, key, "torch_kernels", 0, &library),
        "opening a library");
  check(cpu().torch_library_impl(library, name.c_str(), kernel, torch_abi::kTargetVersion),
        name.c_str());
}

void register_form(const Form& form, torch_abi::BoxedKernel run, torch_abi::BoxedKernel report) {
  const std::string signature = parameter_list(form) + " -> " + result_list(form);
  const std::string supported = form.companion("_supported");
  define(form.name() + signature);
  define(form.companion("_reference") + signature);
  define(supported + parameter_list({form.op}) + " -> bool");
  implement(supported, "CompositeExplicitAutograd", report);
  if (tk_cuda_version() != 0) implement(form.name(), "CUDA", run);
}

void register_ops() {
  for (int row = 0; row < tk_op_count(); ++row) {
    const torch_abi::BoxedKernel report = kKernelPerRow<report_support, false>.at(row);
    register_form({whole_op_at(row)}, kKernelPerRow<run, false>[row], report);
    if (const Form form = Form::in_place(whole_op_at(row)); form.written > 0) {
      register_form(form, kKernelPerRow<run, true>[row], report);
    }
  }
  define("_use_references() -> ()");
  implement("_use_references", "CompositeExplicitAutograd",
            [](Value*, uint64_t, uint64_t) { references_registered = true; });
}

// An exception that left a library's initialiser would end the process.
[[maybe_unused]] const bool registered = [] {
  try {
    register_ops();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torch_kernels could not register its ops: %s\n", error.what());
    return false;
  }
}();

}  // namespace
}  // namespace tk::torch_binding

extern "C" TK_API void tk_private_reference_failed(bool is_out_of_memory, const char* message) {
  tk::torch_binding::reference_failure = {is_out_of_memory ? TK_OUT_OF_MEMORY : TK_INTERNAL_ERROR,
                                          message};
}
