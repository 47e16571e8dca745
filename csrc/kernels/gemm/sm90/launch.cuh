// The host's side of one product: its plan, its scratch memory, and the tensor maps that the parts
// of a form ask for.
#pragma once

#include <optional>
#include <utility>

#include "kernels/common/tensor_map.cuh"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/pack.h"
#include "kernels/gemm/plan/planner.h"
#include "kernels/gemm/sm90/params.cuh"

namespace tk::gemm {

// Which dimension of an operand must be contiguous.
enum class Major { kAny, kK, kMN };

TK_HOST_DEVICE constexpr bool reads_along_k(Major needed, bool otherwise) {
  return needed == Major::kAny ? otherwise : needed == Major::kK;
}

constexpr size_t kCounterBytes = round_up(sizeof(JobCounter::State), kScratchAlignment);

// The memory through which the warps of split-K tiles hand over their sums.
struct PartialsLayout {
  size_t warps, bytes_per_warp;

  size_t bytes() const {
    return round_up(warps * (bytes_per_warp + sizeof(uint64_t)), kScratchAlignment);
  }

  Partials place(char*& scratch) const {
    if (warps == 0) return {};
    char* start = std::exchange(scratch, scratch + bytes());
    return {reinterpret_cast<float4*>(start),
            reinterpret_cast<uint64_t*>(start + warps * bytes_per_warp), next_token()};
  }
};

class Launch {
  std::optional<GemmProblem> transposed_;

 public:
  Launch(const Device& device, const FusedGemm& gemm, const GemmOptions& options)
      : gemm(gemm),
        plan(plan_for(workload_of(gemm, options), device)),
        first(config().transposed ? transposed_.emplace(gemm.parts[0]) : gemm.parts[0]) {
    if (!transposed_) return;
    std::swap(transposed_->m, transposed_->n);
    std::swap(transposed_->a, transposed_->b);
  }
  Launch(const Launch&) = delete;

  // Decides which operands are read through a copy.
  void find_sources(Major a_major, Major b_major) {
    // Tiles narrower than a wgmma block exist only K-major; so few rows are cheap to copy.
    bool a_k_major = tile().m < kWgmmaRows, b_k_major = false;
    // All parts need one layout.
    for (int i = 0; i < gemm.part_count; ++i) {
      a_k_major |= is_k_major(gemm.parts[i].a);
      b_k_major |= is_k_major(gemm.parts[i].b);
    }
    if (first.row_sums.data != nullptr) (first.row_sums.of_b ? b_k_major : a_k_major) = false;
    const auto alignment = [](int realign) { return realign ? kCacheLineBytes : kVectorBytes; };
    for (int i = 0; i < gemm.part_count; ++i) {
      const GemmProblem& part = i == 0 ? first : gemm.parts[i];
      if (i == 0 || gemm.fusion == Fusion::kSharedOutput) {
        a[i].emplace(part.a, part.m, part, alignment(config().realign_a),
                     reads_along_k(a_major, a_k_major));
      }
      b[i].emplace(part.b, part.n, part, alignment(config().realign_b),
                   reads_along_k(b_major, b_k_major));
    }
  }

  size_t scratch_bytes() const {
    size_t bytes = partials().bytes() + row_sum_partials().bytes() + letter_bytes();
    if (plan.draws_jobs) bytes += kCounterBytes;
    for (int i = 0; i < gemm.part_count; ++i) {
      bytes += (a[i] ? a[i]->scratch_bytes() : 0) + (b[i] ? b[i]->scratch_bytes() : 0);
    }
    return bytes;
  }

  // Through which the tiles of a norm's rows exchange their sums.
  size_t letter_bytes() const {
    if (gemm.fusion != Fusion::kNorm) return 0;
    const size_t partners = first.n / tile().n;
    return round_up(first.m, tile().m * config().cluster_m) * partners * partners * kVectorBytes;
  }

  // What follows may queue copies, and takes its memory from `scratch`.
  void start(const Queue& queue, void* scratch) {
    queue_ = &queue;
    scratch_ = static_cast<char*>(scratch);
  }

  char* take(size_t bytes) { return std::exchange(scratch_, scratch_ + bytes); }

  Matrix prepare(const OperandSource& source) { return source.prepare(*queue_, scratch_); }

  // Describes `matrix`, whose columns are adjacent. Without a batch, it may have two planes.
  void encode(CUtensorMap& map, const Matrix& matrix, int64_t rows, int64_t columns,
              int box_rows) const {
    const int64_t inner_batch =
        gemm.fusion == Fusion::kNone || first.batch[0] > 1 ? first.batch[0] : 2;
    encode_tensor_map(map, matrix.data, matrix.dtype, columns,
                      {{rows, matrix.row_stride},
                       {inner_batch, matrix.batch_strides[0]},
                       {first.batch[1], matrix.batch_strides[1]}},
                      box_rows);
  }

  OperandLayout describe_a(CUtensorMap& map, int part) {
    return describe_operand(map, *a[part], tile().m, config().cluster_n, !config().transposed);
  }

  // A tile may hold rows of several `matrices`.
  OperandLayout describe_b(CUtensorMap& map, int part, int matrices = 1) {
    return describe_operand(map, *b[part], config().columns() / matrices, config().cluster_m,
                            config().transposed);
  }

  // Returns whether TMA can write the matrix, which it does in whole vectors.
  bool describe_output(CUtensorMap& map, const Matrix& matrix, int64_t columns,
                       bool is_padded = false) const {
    const int64_t written = round_up(columns, kVectorBytes / size_of(matrix.dtype));
    if (!has_whole_vectors(matrix, is_padded ? written : columns)) return false;
    encode(map, matrix, first.m, written, kChunkRows);
    return true;
  }

  void describe_problem(KernelParams& params) const {
    params.m = first.m;
    params.n = first.n;
    params.inner_batch = Divisor(first.batch[0]);
    params.prefetch_blocks = config().prefetch;
    params.alpha = first.epilogue.alpha;
    params.beta = first.epilogue.beta;
    params.epilogue = first.epilogue;
  }

  void describe_schedule(PersistentParams& params) {
    if (plan.draws_jobs) {
      params.counter = {reinterpret_cast<JobCounter::State*>(take(kCounterBytes)), next_token()};
    }
    params.stages = config().stages();
    params.columns = config().columns();
    params.cluster_m = config().cluster_m;
    params.cluster_n = config().cluster_n;
    params.schedule = plan.schedule;
    params.partials = partials().place(scratch_);
    params.condition = first.condition;
    params.row_sums = first.row_sums;
    params.row_sum_partials = row_sum_partials().place(scratch_);
  }

  const Config& config() const { return plan.config; }
  const Tile& tile() const { return plan.config.tile(); }

  const FusedGemm& gemm;
  const Plan& plan;
  const GemmProblem& first;  // its epilogue is never transposed
  int clipped_bytes = 0;
  std::optional<OperandSource> a[kMaxParts], b[kMaxParts];  // parts that share `a` have none

 private:
  size_t partial_tiles() const { return plan.schedule.slots() * config().cluster_size(); }

  PartialsLayout partials() const {
    const int warps = tile().warpgroups_per_tile() * kWarpsPerWarpgroup;
    return {partial_tiles() * warps, tile().m * tile().n * sizeof(float) / warps};
  }

  PartialsLayout row_sum_partials() const {
    return {first.row_sums.data ? partial_tiles() * kHelperWarps : 0,
            kWarpThreads * kVectorBytes / kOperandBytes * sizeof(float)};
  }

  // `sharers` blocks load a tile of `tile_rows` together.
  OperandLayout describe_operand(CUtensorMap& map, const OperandSource& source, int tile_rows,
                                 int sharers, bool may_clip) {
    const Matrix matrix = prepare(source);
    const int64_t rows = source.outer_extent(), columns = source.inner_extent();
    if (rows == 0 || columns == 0) return {source.k_major(), {}};
    // TMA is slow to fill in rows. What stays in their place reaches only sums that nobody reads.
    if (may_clip && source.k_major() && sharers == 1 && rows < tile_rows) {
      clipped_bytes = (tile_rows - rows) * kRowBytes;
      tile_rows = rows;
    }
    encode(map, matrix, rows, columns, (source.k_major() ? tile_rows : kBlockK) / sharers);
    return {source.k_major(), {matrix.batch_strides[0] != 0, matrix.batch_strides[1] != 0}};
  }

  const Queue* queue_ = nullptr;
  char* scratch_ = nullptr;  // what is left of it
};

}  // namespace tk::gemm
