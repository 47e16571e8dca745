// Turns a problem and its configuration into the launch of a Hopper kernel.
#include <utility>

#include "kernels/common/tensor_map.cuh"
#include "kernels/conv/window_map.cuh"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/pack.h"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/planner.h"

namespace tk::gemm {
namespace {

constexpr size_t kCounterBytes = round_up(sizeof(JobCounter::State), kScratchAlignment);

// The memory through which the warps of cut tiles hand over their sums.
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

class HopperGemm {
 public:
  HopperGemm(const Device& device, const FusedGemm& gemm, const GemmOptions& options)
      : gemm_(gemm),
        first_(gemm.parts[0]),
        plan_(plan(workload_of(gemm, options), device)),
        config_(plan_.config) {
    if (gemm.fusion == Fusion::kConvolution) return;
    // Tiles narrower than a wgmma block exist only K-major; so few rows are cheap to copy.
    bool a_k_major = config_.tile().m < kWgmmaRows, b_k_major = false;
    // All parts need one layout.
    for (int i = 0; i < gemm.part_count; ++i) {
      a_k_major |= is_k_major(gemm.parts[i].a);
      b_k_major |= is_k_major(gemm.parts[i].b);
    }
    if (first_.row_sums.data != nullptr) (first_.row_sums.of_b ? b_k_major : a_k_major) = false;
    if (gemm.fusion == Fusion::kGroupedRows) a_k_major = true;
    if (gemm.fusion == Fusion::kGroupedDepth) a_k_major = b_k_major = false;
    if (gemm.fusion == Fusion::kScaled) a_k_major = b_k_major = true;
    const auto alignment = [](int realign) { return realign ? kCacheLineBytes : kVectorBytes; };
    for (int i = 0; i < gemm.part_count; ++i) {
      const GemmProblem& part = gemm.parts[i];
      if (i == 0 || gemm.fusion == Fusion::kSharedOutput) {
        a_[i].emplace(part.a, part.m, part, alignment(config_.realign_a), a_k_major);
      }
      b_[i].emplace(part.b, part.n, part, alignment(config_.realign_b), b_k_major);
    }
  }

  size_t scratch_bytes() const {
    size_t bytes = partials().bytes() + row_sum_partials().bytes();
    if (plan_.draws_jobs) bytes += kCounterBytes;
    for (int i = 0; i < gemm_.part_count; ++i) {
      bytes += (a_[i] ? a_[i]->scratch_bytes() : 0) + (b_[i] ? b_[i]->scratch_bytes() : 0);
    }
    return bytes;
  }

  const char* run(const Queue& queue, char* scratch) {
    queue_ = &queue;
    scratch_ = scratch;
    const bool is_skinny = config_.tile().kind == Kind::kSkinny;
    switch (gemm_.fusion) {
      case Fusion::kNone:
        is_skinny ? run_skinny<SkinnyParams>() : run_persistent<kPlain>();
        break;
      case Fusion::kSharedInput:
      case Fusion::kSharedOutput:
        is_skinny ? run_skinny<Joined<SkinnyParams>>() : run_persistent<kJoined>();
        break;
      case Fusion::kGate:
        run_persistent<kGate>();
        break;
      case Fusion::kActivationGradient:
        run_persistent<kActivationGradient>();
        break;
      case Fusion::kGateGradient:
        run_persistent<kGateGradient>();
        break;
      case Fusion::kGroupedRows:
        run_persistent<kGroupedRows>();
        break;
      case Fusion::kGroupedDepth:
        run_persistent<kGroupedDepth>();
        break;
      case Fusion::kScaled:
        run_persistent<kScaled>();
        break;
      case Fusion::kConvolution:
        run_persistent<kConvolution>();
        break;
    }
    return plan_.name;
  }

 private:
  size_t partial_tiles() const { return plan_.schedule.slots() * config_.cluster_size(); }

  PartialsLayout partials() const {
    const Tile& tile = config_.tile();
    const int warps = tile.warpgroups_per_tile() * kWarpgroupThreads / 32;
    return {partial_tiles() * warps, tile.m * tile.n * sizeof(float) / warps};
  }

  PartialsLayout row_sum_partials() const {
    return {first_.row_sums.data ? partial_tiles() * kSummingWarps : 0,
            32 * kVectorBytes / kOperandBytes * sizeof(float)};
  }

  // Describes `matrix`, whose columns are adjacent. Without a batch, it may have two planes.
  void encode(CUtensorMap& map, const Matrix& matrix, int64_t rows, int64_t columns,
              int box_rows) const {
    const int64_t inner_batch =
        gemm_.fusion == Fusion::kNone || first_.batch[0] > 1 ? first_.batch[0] : 2;
    encode_tensor_map(map, matrix.data, matrix.dtype, columns,
                      {{rows, matrix.row_stride},
                       {inner_batch, matrix.batch_strides[0]},
                       {first_.batch[1], matrix.batch_strides[1]}},
                      box_rows);
  }

  // `sharers` blocks load a tile of `tile_rows` together.
  OperandLayout describe_operand(CUtensorMap& map, const OperandSource& source, int tile_rows,
                                 int sharers) {
    const Matrix matrix = source.prepare(*queue_, scratch_);
    const int64_t rows = source.outer_extent(), columns = source.inner_extent();
    const int box_rows = (source.k_major() ? tile_rows : kBlockK) / sharers;
    if (rows == 0 || columns == 0) return {source.k_major(), {}};
    if (gemm_.fusion == Fusion::kGroupedDepth) {
      // A plane starts on every row: see GroupTable::blocks.
      const MapDimension each_row{rows, matrix.row_stride};
      encode_tensor_map(map, matrix.data, matrix.dtype, columns, {each_row, each_row, {}},
                        box_rows);
      return {false, {1, 0}};
    }
    encode(map, matrix, rows, columns, box_rows);
    return {source.k_major(), {matrix.batch_strides[0] != 0, matrix.batch_strides[1] != 0}};
  }

  OperandLayout describe_a(CUtensorMap& map, int part) {
    return describe_operand(map, *a_[part], config_.tile().m, config_.cluster_n);
  }

  OperandLayout describe_b(CUtensorMap& map, int part) {
    const int rows = config_.tile().n / (gemm_.fusion == Fusion::kGate ? 2 : 1);
    return describe_operand(map, *b_[part], rows, config_.cluster_m);
  }

  static bool is_whole_vectors(const Matrix& matrix, int64_t columns) {
    return has_aligned_rows(matrix) && columns * size_of(matrix.dtype) % kVectorBytes == 0;
  }

  // Returns whether TMA can write the matrix, which it does in whole vectors.
  bool describe_output(CUtensorMap& map, const Matrix& matrix, int64_t columns,
                       bool is_padded = false) const {
    const int64_t written = round_up(columns, kVectorBytes / size_of(matrix.dtype));
    if (!is_whole_vectors(matrix, is_padded ? written : columns)) return false;
    encode(map, matrix, first_.m, written, kChunkRows);
    return true;
  }

  template <class Params>
  void describe_operands(Params& params) {
    params.a = describe_a(params.a_map, 0);
    params.b = describe_b(params.b_map, 0);
  }

  void describe_operands(ConvolutionParams& params) {
    const Window& window = gemm_.window;
    const Matrix& b = first_.b;
    conv::encode_window_map(params.a_map, first_.a.data, window,
                            config_.tile().m / config_.cluster_n);
    encode_tensor_map(params.b_map, b.data, b.dtype, window.channels,
                      {{first_.n, b.row_stride}, {window.taps(), b.batch_strides[0]}, {}},
                      config_.tile().n / config_.cluster_m);
    const auto walk = [](const WindowAxis& axis) {
      return ConvolutionParams::Axis{Divisor(axis.positions()), static_cast<int>(axis.step),
                                     static_cast<int>(axis.padding),
                                     static_cast<int>(axis.dilation)};
    };
    params.height = walk(window.height);
    params.width = walk(window.width);
    params.blocks_per_tap = Divisor(ceil_div(window.channels, kBlockK));
    params.taps_per_row = Divisor(window.width.taps);
    params.adds_first = gemm_.adds_first;
  }

  template <class Base>
  void describe_operands(Joined<Base>& params) {
    params.part_count = gemm_.part_count;
    params.shares_output = gemm_.fusion == Fusion::kSharedOutput;
    int column = 0, block = 0;
    for (int i = 0; i < gemm_.part_count; ++i) {
      const GemmProblem& problem = gemm_.parts[i];
      Part& part = params.parts[i];
      part.epilogue = problem.epilogue;
      part.n = problem.n;
      part.first_column = column;
      part.first_block = block;
      part.end_block = block + ceil_div(problem.k, kBlockK);
      if (params.shares_output) {
        block = part.end_block;
      } else {
        column += round_up(problem.n, config_.tile().n);
      }
      if (a_[i]) {
        params.a = describe_a(part.a_map, i);
      } else {
        part.a_map = params.parts[0].a_map;
      }
      params.b = describe_b(part.b_map, i);
      if (config_.tile().kind != Kind::kSkinny) {
        part.out_is_aligned = describe_output(part.out_map, problem.epilogue.out, problem.n);
      }
    }
  }

  template <class Params>
  void describe(Params& params) {
    describe_operands(params);
    params.m = first_.m;
    params.n = first_.n;
    params.inner_batch = Divisor(first_.batch[0]);
    params.prefetch_blocks = config_.prefetch;
    params.alpha = first_.epilogue.alpha;
    params.beta = first_.epilogue.beta;
    params.epilogue = first_.epilogue;
  }

  template <class Params>
  void run_skinny() {
    Params params{};
    describe(params);
    params.order = {plan_.extents, config_};
    params.k_blocks = ceil_div(first_.k, kBlockK);
    params.splits = Divisor(config_.splits);
    launch_skinny(*queue_, first_.a.dtype, config_.tile_index, params);
  }

  template <Form kForm>
  void run_persistent() {
    const Epilogue& epilogue = first_.epilogue;
    ParamsOf<kForm> params{};
    describe(params);
    if constexpr (kForm != kJoined) {
      params.out_is_aligned =
          describe_output(params.out_map, epilogue.out, first_.n, epilogue.out_is_padded);
    }
    if constexpr (kForm & kGradients) {
      encode(params.preactivation_map, epilogue.preactivation, first_.m, first_.n, kChunkRows);
      params.hidden = gemm_.hidden;
      params.hidden_is_aligned = describe_output(params.hidden_map, gemm_.hidden, first_.n);
    } else {
      params.preactivation_is_aligned =
          describe_output(params.preactivation_map, epilogue.preactivation, first_.n);
    }
    if constexpr (kForm == kGate) describe_b(params.up_map, 1);
    if constexpr (kForm & kGrouped) {
      params.groups = gemm_.groups;
      params.rows = kForm == kGroupedRows ? first_.m : first_.k;
      params.band = config_.band;
    }
    if (plan_.draws_jobs) {
      char* state = std::exchange(scratch_, scratch_ + kCounterBytes);
      params.counter = {reinterpret_cast<JobCounter::State*>(state), next_token()};
    }
    if constexpr (kForm == kScaled) {
      params.row_scales = gemm_.row_scales;
      params.column_scales = gemm_.column_scales;
    }
    params.accumulates = params.out_is_aligned && epilogue.accumulates();
    if (params.accumulates) params.epilogue.addend = {};
    // A part of a vector is read as a whole one, which may end past the tensor.
    params.addend_is_aligned = is_whole_vectors(params.epilogue.addend, first_.n);
    params.cluster_m = config_.cluster_m;
    params.cluster_n = config_.cluster_n;
    params.schedule = plan_.schedule;
    params.partials = partials().place(scratch_);
    params.row_sums = first_.row_sums;
    params.row_sum_partials = row_sum_partials().place(scratch_);
    const DType half = kForm == kScaled ? scaled_half_type(epilogue.out.dtype, epilogue.bias.dtype)
                                        : first_.a.dtype;
    if (half == DType::kFloat16) {
      launch_as<DType::kFloat16, kForm>(params);
    } else {
      launch_as<DType::kBFloat16, kForm>(params);
    }
  }

  template <DType kDType, Form kForm>
  void launch_as(const ParamsOf<kForm>& params) const {
    const int tile = config_.tile_index;
    if (config_.tile().kind == Kind::kCooperative) {
      if constexpr (is_built(Kind::kCooperative, kForm)) {
        launch_persistent<kDType, Kind::kCooperative, kForm>(*queue_, tile, params);
      }
    } else if constexpr (is_built(Kind::kPingPong, kForm)) {
      launch_persistent<kDType, Kind::kPingPong, kForm>(*queue_, tile, params);
    }
  }

  const FusedGemm& gemm_;
  const GemmProblem& first_;
  const Plan& plan_;
  const Config& config_;
  std::optional<OperandSource> a_[kMaxParts], b_[kMaxParts];
  const Queue* queue_ = nullptr;
  char* scratch_ = nullptr;  // what is left of it
};

size_t scratch_bytes(const Device& device, const FusedGemm& gemm, const GemmOptions& options) {
  return HopperGemm(device, gemm, options).scratch_bytes();
}

const char* run(const Queue& queue, const FusedGemm& gemm, const GemmOptions& options,
                void* scratch) {
  return HopperGemm(queue.device, gemm, options).run(queue, static_cast<char*>(scratch));
}

}  // namespace
}  // namespace tk::gemm

const tk::GemmBackend tk::kHopperGemm{gemm::scratch_bytes, gemm::run};
