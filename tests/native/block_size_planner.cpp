// The planner under a block size that the caller chose. It is built from the core's sources.
#include <algorithm>

#include "cases.h"
#include "kernels/gemm/plan/block_size.h"
#include "kernels/gemm/plan/planner.h"

using namespace tk::gemm;

namespace {

constexpr tk::Device kH100{0, 90, 132, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
constexpr Extents kProblems[] = {{4096, 4096, 4096, 1}, {1, 1, 1, 1},   {8, 4096, 11008, 1},
                                 {1101, 131, 75, 1},    {33, 47, 0, 1}, {1 << 30, 64, 64, 1}};

template <class Function>
void for_each_workload(Function&& function) {
  const BlockSizes& built = built_block_sizes();
  for (const Extents& extents : kProblems) {
    for (int i = 0; i < built.count; ++i) {
      const TkBlockSize& size = built.sizes[i];
      for (const TkBlockSize& block : {size, {size.m, 0, 0}, {0, size.n, 0}}) {
        context = std::to_string(extents.m) + " rows in blocks of " + name_of(block);
        Workload workload{extents};
        workload.block = block;
        function(workload);
      }
    }
  }
}

std::string choice(const Workload& workload) { return to_string(plan_for(workload, kH100).config); }

void every_size_serves_every_problem() {
  for_each_workload([](Workload workload) {
    EXPECT(matches(plan_for(workload, kH100).config.tile(), workload.block));
    workload.may_use_scratch = workload.a_k_major = false;
    EXPECT(matches(plan_for(workload, kH100).config.tile(), workload.block));
  });
}

void the_best_match_is_chosen() {
  int compared = 0;
  for_each_workload([&](const Workload& workload) {
    const auto all = rank_candidates({workload.extents}, kH100);
    const auto best = std::find_if(all.begin(), all.end(), [&](const Candidate& candidate) {
      return matches(candidate.config.tile(), workload.block);
    });
    if (best == all.end()) return;  // a skinny size on a problem that it does not suit
    EXPECT(choice(workload) == to_string(best->config));
    ++compared;
  });
  EXPECT(compared > 100);
}

void later_plans_are_unaffected() {
  for_each_workload([](const Workload& workload) {
    plan_for(workload, kH100);
    const Workload unrestricted{workload.extents};
    EXPECT(choice(unrestricted) == to_string(rank_candidates(unrestricted, kH100).front().config));
  });
}

}  // namespace

int main(int argc, char** argv) {
  return run_case(argc, argv,
                  {CASE(every_size_serves_every_problem), CASE(the_best_match_is_chosen),
                   CASE(later_plans_are_unaffected)});
}
