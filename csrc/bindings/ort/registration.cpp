// Registers a kernel for each public row of the op table, on each provider that can run it.
//
// ONNX Runtime ignores a node's model-local function once a schema of that name is registered, so
// a session on any other provider would fail. But it makes the schema from the first op of a name
// alone. That one is therefore registered for a version of the domain that no file will ever have.
// A node then takes its types and shapes from its function, runs our kernel where the session's
// provider has one, and is inlined elsewhere.
#include <cctype>
#include <deque>

#include "bindings/ort/domain.h"
#include "bindings/ort/kernel.h"
#include "ops/core/binding_api.h"

namespace tk::ort {
namespace {

constexpr char kDomain[] = "torch_kernels";
constexpr char kRegisteredKey[] = "torch_kernels.registered";
constexpr int kDomainVersion = 1;
constexpr int kUnreachedVersion = 999;

std::string camel_case(const char* name) {
  std::string result;
  for (const char* c = name; *c != '\0'; ++c) {
    if (*c != '_') result += c == name || c[-1] == '_' ? static_cast<char>(std::toupper(*c)) : *c;
  }
  return result;
}

// It declares no inputs or outputs: those would be matched by name against the function's. The core
// checks the dtypes instead.
class NodeType : public CustomOp {
 public:
  NodeType(const Runtime& ort, const TkOp& op, DLDeviceType device, int domain_version)
      : CustomOp{},
        ort_(ort),
        op_(op),
        name_(camel_case(op.name)),
        device_(device),
        domain_version_(domain_version) {
    version = kApiVersion;
    GetName = [](const CustomOp* self) { return from(self).name_.c_str(); };
    GetExecutionProviderType = [](const CustomOp* self) {
      return from(self).device_ == kDLCUDA ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = GetOutputTypeCount = [](const CustomOp*) { return size_t{0}; };
    GetStartVersion =
        GetEndVersion = [](const CustomOp* self) { return from(self).domain_version_; };
    CreateKernelV2 = [](const CustomOp* self, const Api*, const KernelInfo* node, void** kernel) {
      return from(self).create_kernel(node, kernel);
    };
    KernelComputeV2 = [](void* kernel, KernelContext* context) {
      return static_cast<const Kernel*>(kernel)->compute(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  static const NodeType& from(const CustomOp* op) { return *static_cast<const NodeType*>(op); }

  Status* create_kernel(const KernelInfo* node, void** kernel) const noexcept {
    std::string subject;
    Status* status = ort_.guarded(kDomain, [&] { subject = Kernel::subject_of(ort_, node); });
    if (status != nullptr) return status;
    return ort_.guarded(subject, [&] { *kernel = new Kernel(ort_, op_, device_, node); });
  }

  const Runtime& ort_;
  const TkOp& op_;
  std::string name_;
  DLDeviceType device_;
  int domain_version_;
};

struct Domain {
  explicit Domain(const Api* api) : ort(api) {
    ort.check(ort.CreateCustomOpDomain(kDomain, &handle));
    for (int row = 0; row < tk_op_count(); ++row) {
      const TkOp& op = whole_op_at(row);
      if (op.name[0] == '_') continue;
      add(op, kDLCPU, kUnreachedVersion);
      if (tk_private_has_host_kernel(&op)) add(op, kDLCPU, kDomainVersion);
      if (tk_private_serves_a_gpu(&op)) add(op, kDLCUDA, kDomainVersion);
    }
  }

  void add(const TkOp& op, DLDeviceType device, int version) {
    ort.check(ort.CustomOpDomain_Add(handle, &node_types.emplace_back(ort, op, device, version)));
  }

  Runtime ort;
  CustomOpDomain* handle = nullptr;
  std::deque<NodeType> node_types;
};

}  // namespace
}  // namespace tk::ort

// The entry point that ONNX Runtime looks for.
extern "C" TK_API tk::ort::Status* RegisterCustomOps(tk::ort::SessionOptions* options,
                                                     const tk::ort::ApiBase* base) {
  using namespace tk::ort;
  return add_domain<Domain>(options, base, kRegisteredKey);
}
