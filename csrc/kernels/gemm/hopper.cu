// Turns a problem and its configuration into the launch of a Hopper kernel.
#include <atomic>
#include <random>

#include "kernels/common/driver.cuh"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/pack.h"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/planner.h"

namespace tk::gemm {
namespace {

// Describes `matrix`, whose columns are adjacent, for boxes of `box_rows` by 128 bytes.
void encode(CUtensorMap& map, const Matrix& matrix, int64_t rows, int64_t columns,
            const GemmProblem& problem, int box_rows) {
  const int element_bytes = size_of(matrix.dtype);
  const int64_t extents[] = {rows, problem.batch[0], problem.batch[1]};
  const int64_t strides[] = {matrix.row_stride, matrix.batch_strides[0], matrix.batch_strides[1]};
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(columns)}, byte_strides[3];
  for (int dim = 0; dim < 3; ++dim) {
    sizes[dim + 1] = strides[dim] == 0 ? 1 : extents[dim];
    byte_strides[dim] = strides[dim] == 0 ? kVectorBytes : strides[dim] * element_bytes;
  }
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kChunkRowBytes / element_bytes),
                            static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  check(driver().encode_tensor_map(
            &map,
            element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 4,
            matrix.data, sizes, byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor for TMA");
}

bool has_aligned_rows(const Matrix& matrix) {
  const int64_t strides = matrix.row_stride | matrix.batch_strides[0] | matrix.batch_strides[1];
  return matrix && matrix.column_stride == 1 && is_vector_aligned(matrix.data) &&
         strides * size_of(matrix.dtype) % kVectorBytes == 0;
}

// Stale memory matches a token with a chance of 2^-64. Tokens are odd, so never a cleared flag.
uint64_t next_token() {
  constexpr uint64_t kStep = 2 * 0x9e3779b97f4a7c15;
  static std::atomic<uint64_t> token = [] {
    std::random_device random;
    return uint64_t{random()} << 32 | random() | 1;
  }();
  return token.fetch_add(kStep, std::memory_order_relaxed);
}

class HopperGemm {
 public:
  HopperGemm(const Device& device, const GemmProblem& problem, const GemmOptions& options)
      : problem_(problem),
        plan_(plan(workload_of(problem, options), device)),
        config_(plan_.config),
        // Tiles narrower than a wgmma block exist only K-major; so few rows are cheap to copy.
        a_(problem.a, problem.m, problem, config_.realign_a ? kCacheLineBytes : kVectorBytes,
           config_.tile().m < kWgmmaRows),
        b_(problem.b, problem.n, problem, config_.realign_b ? kCacheLineBytes : kVectorBytes) {}

  size_t scratch_bytes() const {
    return a_.scratch_bytes() + b_.scratch_bytes() + partial_sum_bytes() + flag_bytes();
  }

  const char* run(const Queue& queue, char* scratch) const {
    if (config_.tile().kind == Kind::kSkinny) {
      run_skinny(queue, scratch);
    } else {
      run_persistent(queue, scratch);
    }
    return plan_.name;
  }

 private:
  size_t partial_tiles() const { return plan_.schedule.slots() * config_.cluster_size(); }
  size_t partial_sum_bytes() const {
    return partial_tiles() * config_.tile().m * config_.tile().n * sizeof(float);
  }
  size_t flag_bytes() const {
    const int warps = config_.tile().warpgroups_per_tile() * kWarpgroupThreads / 32;
    return partial_tiles() * warps * sizeof(uint64_t);
  }

  // `sharers` blocks load a tile of `tile_rows` together.
  OperandLayout describe_operand(CUtensorMap& map, const OperandSource& source, int tile_rows,
                                 int sharers, const Queue& queue, char*& scratch) const {
    const Matrix matrix = source.prepare(queue, scratch);
    if (problem_.k > 0) {
      encode(map, matrix, source.outer_extent(), source.inner_extent(), problem_,
             (source.k_major() ? tile_rows : kBlockK) / sharers);
    }
    return {source.k_major(), {matrix.batch_strides[0] != 0, matrix.batch_strides[1] != 0}};
  }

  // Returns whether TMA can write the matrix.
  bool describe_output(CUtensorMap& map, const Matrix& matrix) const {
    if (!has_aligned_rows(matrix) || problem_.n * size_of(matrix.dtype) % kVectorBytes != 0) {
      return false;
    }
    encode(map, matrix, problem_.m, problem_.n, problem_, kChunkRows);
    return true;
  }

  template <class Params>
  void describe(Params& params, const Queue& queue, char*& scratch) const {
    const Tile& tile = config_.tile();
    params.a = describe_operand(params.a_map, a_, tile.m, config_.cluster_n, queue, scratch);
    params.b = describe_operand(params.b_map, b_, tile.n, config_.cluster_m, queue, scratch);
    params.m = problem_.m;
    params.n = problem_.n;
    params.inner_batch = Divisor(problem_.batch[0]);
    params.prefetch_blocks = config_.prefetch;
    params.alpha = problem_.epilogue.alpha;
    params.beta = problem_.epilogue.beta;
    params.epilogue = problem_.epilogue;
  }

  void run_skinny(const Queue& queue, char* scratch) const {
    SkinnyParams params{};
    describe(params, queue, scratch);
    params.order = {{problem_.m, problem_.n, problem_.k, problem_.batch_count()}, config_};
    params.k_blocks = ceil_div(problem_.k, kBlockK);
    params.splits = Divisor(config_.splits);

    launch_skinny(queue, problem_.a.dtype, config_.tile_index, params);
  }

  void run_persistent(const Queue& queue, char* scratch) const {
    PersistentParams params{};
    describe(params, queue, scratch);
    params.out_is_aligned = describe_output(params.out_map, problem_.epilogue.out);
    params.preactivation_is_aligned =
        describe_output(params.preactivation_map, problem_.epilogue.preactivation);
    params.addend_is_aligned = has_aligned_rows(problem_.epilogue.addend);
    params.cluster_m = config_.cluster_m;
    params.cluster_n = config_.cluster_n;
    params.schedule = plan_.schedule;
    if (partial_tiles() > 0) {
      params.partials = {reinterpret_cast<float4*>(scratch),
                         reinterpret_cast<uint64_t*>(scratch + partial_sum_bytes()), next_token()};
    }
    if (problem_.a.dtype == DType::kFloat16) {
      launch_as<DType::kFloat16>(queue, params);
    } else {
      launch_as<DType::kBFloat16>(queue, params);
    }
  }

  template <DType kDType>
  void launch_as(const Queue& queue, const PersistentParams& params) const {
    if (config_.tile().kind == Kind::kPingPong) {
      launch_persistent<kDType, Kind::kPingPong>(queue, config_.tile_index, params);
    } else {
      launch_persistent<kDType, Kind::kCooperative>(queue, config_.tile_index, params);
    }
  }

  const GemmProblem& problem_;
  const Plan& plan_;
  const Config& config_;
  OperandSource a_, b_;
};

size_t scratch_bytes(const Device& device, const GemmProblem& problem, const GemmOptions& options) {
  return HopperGemm(device, problem, options).scratch_bytes();
}

const char* run(const Queue& queue, const GemmProblem& problem, const GemmOptions& options,
                void* scratch) {
  return HopperGemm(queue.device, problem, options).run(queue, static_cast<char*>(scratch));
}

}  // namespace
}  // namespace tk::gemm

const tk::GemmBackend tk::kHopperGemm{gemm::scratch_bytes, gemm::run};
