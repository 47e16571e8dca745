// Private entry points for the tests and the tuning tools. They may change in any release.
#include <cstring>
#include <map>
#include <string>

#include "kernels/attention/plan.h"
#include "kernels/gemm/plan/costs.h"
#include "kernels/gemm/plan/planner.h"
#include "kernels/norm/plan.h"
#include "ops/core/status.h"

namespace {

// An H100 SXM, for callers that ask without a GPU.
constexpr tk::Device kReferenceDevice{-1, 90, 132, {0, 132, 66, 39, 30, 22, 17, 15, 15}};

const tk::Device& device_at(int32_t ordinal) {
  if (ordinal < 0) return kReferenceDevice;
  if constexpr (tk::kWithCuda) {
    const tk::Device& card = tk::query_device(ordinal);
    const tk::DeviceGuard guard(ordinal);
    return tk::share_of(card, nullptr);
  }
  throw tk::Error(TK_UNSUPPORTED, tk_cuda_unavailable_reason());
}

// The text stays valid until this thread's next call.
template <class Function>
TkStatus answer(const char** result, Function&& write) {
  return tk::guarded("tuning", [&] {
    thread_local std::string text;
    std::ostringstream lines;
    write(lines);
    text = lines.str();
    *result = text.c_str();
  });
}

// Reads words such as "splits=3".
void read_settings(const char* text, const std::map<std::string, int*>& settings) {
  std::istringstream words(text);
  for (std::string name; std::getline(words >> std::ws, name, '=');) {
    const auto found = settings.find(name);
    if (found == settings.end() || !(words >> *found->second)) {
      tk::reject("'", name, "' is not a setting with a number");
    }
  }
}

}  // namespace

extern "C" {

// Overrides one family's planner for this thread. An empty text restores its choices.
TK_API TkStatus tk_private_force(const char* name, const char* text) {
  return tk::guarded("tuning", [&] {
    if (const std::string_view family = name; family == "gemm") {
      tk::gemm::force_config(*text ? std::optional(tk::gemm::parse_config(text)) : std::nullopt);
    } else if (family == "attention") {
      tk::attention::Overrides forced;
      read_settings(text, {{"consumers", &forced.consumers}, {"splits", &forced.splits}});
      tk::attention::overrides() = forced;
    } else if (family == "norm") {
      tk::norm::Overrides forced{};
      read_settings(text, {{"general", &forced.general},
                           {"threads", &forced.threads_per_row},
                           {"rows", &forced.rows_per_block},
                           {"stages", &forced.stages},
                           {"blocks", &forced.blocks}});
      tk::norm::force(forced);
    } else {
      tk::reject(family, " has no planner to force");
    }
  });
}

// One line per candidate, fastest first: predicted microseconds, then the configuration.
// `extents` holds m, n, k and the batch size.
TK_API TkStatus tk_private_rank_gemm(const int64_t* extents, int32_t a_alignment,
                                     int32_t b_alignment, int32_t extra_passes, bool are_k_major,
                                     int32_t ordinal, const char** result) {
  return answer(result, [&](std::ostream& lines) {
    tk::gemm::Workload workload{
        {extents[0], extents[1], extents[2], extents[3]}, a_alignment, b_alignment, extra_passes};
    workload.may_trim = workload.may_transpose = are_k_major;
    for (const auto& candidate : tk::gemm::rank_candidates(workload, device_at(ordinal))) {
      lines << candidate.microseconds << ' ' << to_string(candidate.config) << '\n';
    }
  });
}

TK_API TkStatus tk_private_memory_speed(int32_t ordinal, double* speed) {
  return tk::guarded("tuning", [&] { *speed = device_at(ordinal).memory_speed; });
}

// Copies the cost model's constants to `values`, if that is not NULL, and returns their number.
TK_API int32_t tk_private_gemm_costs(double* values) {
  const tk::gemm::Costs costs;
  if (values != nullptr) std::memcpy(values, &costs, sizeof(costs));
  return sizeof(costs) / sizeof(double);
}

// Predicts each line of `cases` (m, n, k, both alignments, the memory's speed and a configuration)
// on the reference device, under each of `count` sets of constants.
TK_API TkStatus tk_private_predict_gemm(const char* cases, const tk::gemm::Costs* costs,
                                        int32_t count, double* microseconds) {
  return tk::guarded("tuning", [&] {
    std::istringstream lines(cases);
    tk::gemm::Workload workload{{0, 0, 0, 1}};
    auto& extents = workload.extents;
    tk::Device device = kReferenceDevice;
    std::string text;
    while (lines >> extents.m >> extents.n >> extents.k >> workload.a_alignment >>
               workload.b_alignment >> device.memory_speed &&
           std::getline(lines, text)) {
      const tk::gemm::Config config = tk::gemm::parse_config(text);
      for (int i = 0; i < count; ++i) {
        *microseconds++ = predict_microseconds(config.transposed ? workload.transposed() : workload,
                                               config, device, costs[i]);
      }
    }
  });
}

// One line per piece of work of a persistent configuration on the reference device:
// worker, batch, row, column, first block, block count, first slot, slot count, contributes.
TK_API TkStatus tk_private_gemm_schedule(const int64_t* extents, const char* config_text,
                                         const char** result) {
  return answer(result, [&](std::ostream& lines) {
    const tk::gemm::Config config = tk::gemm::parse_config(config_text);
    const tk::gemm::TileSchedule schedule({extents[0], extents[1], extents[2], extents[3]}, config,
                                          kReferenceDevice.max_clusters[config.cluster_size()]);
    for (int worker = 0; worker < schedule.workers; ++worker) {
      for (int index = worker; schedule.work(index).tile >= 0; index += schedule.workers) {
        const tk::gemm::Work work = schedule.work(index);
        const tk::gemm::TilePosition at = schedule.order.position(work.tile);
        for (const int value : {worker, at.batch, at.row, at.column, work.first_block,
                                work.block_count, work.first_slot, work.slot_count}) {
          lines << value << ' ';
        }
        lines << work.contributes << '\n';
      }
    }
  });
}

}  // extern "C"
