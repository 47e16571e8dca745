// Registers each call of the table as a type of node, on each provider that it was compiled for.
#pragma once

#include <deque>

#include "bindings/ort/domain.h"
#include "bindings/ort_user/cpu.h"
#include "bindings/ort_user/node.h"
#if TK_WITH_CUDA
#include "bindings/ort_user/gpu.h"
#endif

namespace tk::ort::user {

// Its nodes have no attributes and no state, so it is also the kernel of each.
class NodeType : public CustomOp {
 public:
  template <class Device>
  NodeType(const Runtime& ort, const Call& call, const Device*)
      : CustomOp{}, ort_(ort), call_(call), subject_(std::string("the kernel ") + call.op_type) {
    version = kApiVersion;
    GetName = [](const CustomOp* self) { return call_of(self).op_type; };
    GetExecutionProviderType = [](const CustomOp*) { return Device::kProvider; };
    GetInputTypeCount = [](const CustomOp* self) { return call_of(self).inputs.size(); };
    GetOutputTypeCount = [](const CustomOp* self) { return call_of(self).outputs.size(); };
    GetInputType = [](const CustomOp* self, size_t i) { return call_of(self).inputs[i].type; };
    GetOutputType = [](const CustomOp* self, size_t i) { return call_of(self).outputs[i].type; };
    GetInputCharacteristic =
        GetOutputCharacteristic = [](const CustomOp*, size_t) { return Presence::kRequired; };
    GetInputMemoryType = [](const CustomOp*, size_t) { return MemoryType::kOfTheProvider; };
    CreateKernelV2 = [](const CustomOp* self, const Api*, const KernelInfo*, void** kernel) {
      *kernel = const_cast<NodeType*>(static_cast<const NodeType*>(self));
      return static_cast<Status*>(nullptr);
    };
    KernelComputeV2 = [](void* kernel, KernelContext* context) {
      const auto& self = *static_cast<const NodeType*>(kernel);
      return self.ort_.guarded(self.subject_,
                               [&] { Run(self.ort_, context, self.call_).on<Device>(); });
    };
    KernelDestroy = [](void*) {};
  }

 private:
  static const Call& call_of(const CustomOp* op) { return static_cast<const NodeType*>(op)->call_; }

  const Runtime& ort_;
  const Call& call_;
  std::string subject_;
};

struct Domain {
  explicit Domain(const Api* api) : ort(api) {
    check_processor();
    ort.check(ort.CreateCustomOpDomain(table().domain, &handle));
    add<Cpu>();
#if TK_WITH_CUDA
    add<Gpu>();
#endif
  }

  template <class Device>
  void add() {
    for (const Call& call : table().calls) {
      const NodeType& type = node_types.emplace_back(ort, call, static_cast<Device*>(nullptr));
      ort.check(ort.CustomOpDomain_Add(handle, &type));
    }
  }

  Runtime ort;
  CustomOpDomain* handle = nullptr;
  std::deque<NodeType> node_types;
};

}  // namespace tk::ort::user

// The entry point that ONNX Runtime looks for.
extern "C" tk::ort::Status* RegisterCustomOps(tk::ort::SessionOptions* options,
                                              const tk::ort::ApiBase* base) {
  using namespace tk::ort;
  return add_domain<user::Domain>(options, base, user::table().domain);
}
