// What a library's RegisterCustomOps does.
#pragma once

#include <map>
#include <mutex>

#include "bindings/ort/runtime.h"

namespace tk::ort {

// `Domain` is made from an Api, and has a `handle`. `key` marks the options that already have it.
template <class Domain>
Status* add_domain(SessionOptions* options, const ApiBase* base, const char* key) {
  const Api* api = base->GetApi(kApiVersion);
  if (api == nullptr) {
    // Version 1 is enough to report it: its table starts with CreateStatus.
    const auto create = *reinterpret_cast<const decltype(Runtime::CreateStatus)*>(base->GetApi(1));
    return create(ErrorCode::kFail, "torch_kernels needs ONNX Runtime 1.28 or later");
  }
  const Runtime ort(api);
  return ort.guarded("torch_kernels", [&] {
    // A second copy of the domain would make every session fail.
    int is_registered = 0;
    ort.check(ort.HasSessionConfigEntry(options, key, &is_registered));
    if (is_registered) return;

    static std::mutex mutex;
    // Sessions point into them and may outlive static destructors, so they are never destroyed.
    static auto& domains = *new std::map<const Api*, Domain>;
    const std::lock_guard lock(mutex);
    ort.check(ort.AddCustomOpDomain(options, domains.try_emplace(api, api).first->second.handle));
    ort.check(ort.AddSessionConfigEntry(options, key, "1"));
  });
}

}  // namespace tk::ort
