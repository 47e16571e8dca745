// Chooses the configuration of a Hopper GEMM. Nothing is timed or compiled.
#pragma once

#include <optional>
#include <vector>

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/plan/cost_model.h"

namespace tk::gemm {

Workload workload_of(const FusedGemm& gemm, const GemmOptions& options);

// Whether Fusion::kNorm can serve the product, and beats a kernel for the norm.
bool gains_from_norm_epilogue(const GemmProblem& problem, const Device& device);

struct Candidate {
  Config config;
  double microseconds;
};

// The configurations worth considering, fastest first by the cost model.
std::vector<Candidate> rank_candidates(const Workload& workload, const Device& device);

struct Plan {
  Config config;
  Extents extents;        // with each part rounded up to whole tiles
  TileSchedule schedule;  // all zero for a skinny tile
  bool draws_jobs;        // from a counter in scratch memory, or else in fixed rounds
  char name[128];
};

// The best candidate, or the forced configuration. Valid until this thread's next call.
const Plan& plan_for(const Workload& workload, const Device& device);

// For tests and tuning: overrides the choice for this thread's calls, where its tile is built for
// them.
void force_config(const std::optional<Config>& config);

}  // namespace tk::gemm
