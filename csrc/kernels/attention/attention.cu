// Turns a problem into the launches of a pass.
#include <algorithm>
#include <cstdio>

#include "kernels/attention/attention.h"
#include "kernels/attention/params.cuh"
#include "kernels/common/scratch.h"
#include "kernels/common/tensor_map.cuh"
#include "kernels/sm90/units.h"

namespace tk::attention {
namespace {

constexpr int kWarpRows = 16;

// A packed tensor of `rows`, as the planes of a HeadsMap. Most start before its memory does.
Heads in_planes(const Problem& problem, Heads tensor, int rows, size_t element_bytes) {
  if (!problem.packing || !tensor) return tensor;
  const uintptr_t first_row = reinterpret_cast<uintptr_t>(tensor.data);
  tensor.data = reinterpret_cast<void*>(first_row - rows * tensor.row_stride * element_bytes);
  tensor.batch_stride = tensor.row_stride;
  return tensor;
}

HeadsMap describe(const Problem& problem, Heads tensor, int heads, int rows, int columns,
                  int box_rows, int box_heads = 1) {
  tensor = in_planes(problem, tensor, rows, size_of(problem.dtype));
  HeadsMap described{{}, tensor.head_stride != 0, tensor.batch_stride != 0};
  if (!tensor) return described;
  encode_tensor_map(described.map, tensor.data, problem.dtype, columns,
                    {{rows, tensor.row_stride},
                     {heads, tensor.head_stride},
                     {problem.packing ? rows + 1 : problem.batches, tensor.batch_stride}},
                    box_rows, box_heads);
  return described;
}

// What both passes keep in scratch memory, and launch first.
class Common {
 public:
  Common(const Problem& problem, const JobOrder& order, int query_rows, int key_rows,
         ScratchLayout& layout)
      : packed(problem, query_rows, key_rows, layout),
        problem_(problem),
        order_(order),
        scan_(problem),
        counter_(layout.take<unsigned long long>(1)),
        states_(layout.take<uint8_t>(scan_.bytes())) {}

  // Returns the number of blocks.
  int launch(const Queue& queue, CommonParams& params, int blocks_per_sm = 1) const {
    const int most_blocks = blocks_per_sm * queue.device.sm_count;
    params.problem = problem_;
    params.states = problem_.packing ? packed.launch(queue) : scan_.launch(queue, states_);
    if (problem_.packing) params.problem.mask.batch_stride = problem_.mask.column_stride;
    params.order = order_;
    params.group = Divisor(problem_.group());
    const int job_bits = 32 - __builtin_clz(order_.count() + most_blocks);
    params.tickets = {counter_, next_token() << job_bits, job_bits};
    params.exponent_scale = exponent_scale(problem_);
    return std::min(order_.count(), most_blocks);
  }

  const PackedTiles packed;

 private:
  const Problem& problem_;
  JobOrder order_;
  MaskScan scan_;
  unsigned long long* counter_;
  uint8_t* states_;
};

class Forward {
 public:
  Forward(const Device& device, const Problem& problem, void* scratch)
      : layout(scratch),
        problem_(problem),
        plan_(plan_forward(problem, device)),
        common_(problem, plan_.order, plan_.tile.consumers * kStripRows, /*key_rows=*/0, layout) {
    if (!plan_.tile.decodes) return;
    const size_t rows =
        size_t{1} * problem.batches * problem.heads * problem.visibility.queries * plan_.tiles;
    split_rows_ = layout.take<float>(rows * split_floats(plan_.tile.value_head_size));
  }

  const char* launch(const Queue& queue) const {
    const Problem& p = problem_;
    const int queries = p.visibility.queries, keys = p.visibility.keys;
    const ForwardTile& tile = plan_.tile;
    const bool decodes = tile.decodes;
    ForwardParams params{};
    params.tiles = plan_.tiles;
    params.packed_heads = plan_.packed_heads;
    params.split_columns = tile.value_head_size;
    params.split_rows = split_rows_;
    params.packed_tiles = common_.packed.queries.tiles;
    params.statistics = in_planes(p, {p.statistics, int64_t{p.heads} * queries, queries, 1},
                                  queries, sizeof(RowStatistics));
    params.q = describe(p, p.q, p.heads, queries, p.head_size,
                        decodes ? queries : tile.consumers * kStripRows, plan_.packed_heads);
    params.k = describe(p, p.k, p.key_heads, keys, p.head_size, tile.keys);
    params.v = describe(p, p.v, p.key_heads, keys, p.value_head_size, tile.keys);
    if (!decodes) params.out = describe(p, p.out, p.heads, queries, p.value_head_size, kWarpRows);
    const int blocks = common_.launch(queue, params, tile.blocks_per_sm);
    (p.dtype == DType::kFloat16
         ? launch_forward_tiles<DType::kFloat16>
         : launch_forward_tiles<DType::kBFloat16>)(queue, blocks, tile, params);
    if (decodes) launch_split_merge(queue, params);

    thread_local char name[96];
    if (decodes) {
      std::snprintf(name, sizeof(name), "attention_sm90 decoding head_size=%d heads=%d splits=%d",
                    tile.head_size, plan_.packed_heads, plan_.tiles);
    } else {
      std::snprintf(name, sizeof(name), "attention_sm90 forward head_size=%d consumers=%d",
                    tile.head_size, tile.consumers);
    }
    return name;
  }

  ScratchLayout layout;

 private:
  const Problem& problem_;
  ForwardPlan plan_;
  Common common_;
  float* split_rows_ = nullptr;
};

class Backward {
 public:
  Backward(const Problem& problem, const Gradients& gradients, void* scratch)
      : layout(scratch),
        problem_(problem),
        plan_(plan_backward(problem, gradients)),
        common_(problem, plan_.order, plan_.tile.rows, plan_.tile.keys, layout) {
    params_.gradients = gradients;
    params_.packed_tiles = common_.packed.keys.tiles;
    params_.query_tiles = common_.packed.queries.tiles;
    params_.strips_per_step = plan_.tile.rows / kStripRows;
    params_.strips =
        problem.tiles(problem.visibility.queries, plan_.tile.rows) * params_.strips_per_step;
    params_.panels = ceil_div(problem.head_size, sm90::kChunkColumns);
    const size_t strips = size_t{1} * problem.batches * problem.heads * params_.strips;
    params_.strip_statistics = layout.take<StripStatistics>(strips);
    params_.references = layout.take<float>(strips * kStripRows);
    if (!gradients.q) return;
    const size_t fragments = strips * params_.panels * sm90::kWarpsPerWarpgroup;
    params_.query_sums = layout.take<float>(fragments * kFragmentFloats);
    if (gradients.deterministic) params_.turns = layout.take<int>(fragments);
  }

  const char* launch(const Queue& queue) {
    const Problem& p = problem_;
    const Gradients& gradients = params_.gradients;
    const BackwardTile& tile = plan_.tile;
    const int queries = p.visibility.queries, keys = p.visibility.keys;
    params_.q = describe(p, p.q, p.heads, queries, p.head_size, tile.rows);
    params_.grad_out = describe(p, gradients.out, p.heads, queries, p.value_head_size, tile.rows);
    params_.k = describe(p, p.k, p.key_heads, keys, p.head_size, tile.keys);
    params_.v = describe(p, p.v, p.key_heads, keys, p.value_head_size, tile.keys);
    params_.grad_k = describe(p, gradients.k, p.key_heads, keys, p.head_size, kWarpRows);
    params_.grad_v = describe(p, gradients.v, p.key_heads, keys, p.value_head_size, kWarpRows);
    const int blocks = common_.launch(queue, params_);
    params_.tickets.draws_first = params_.turns != nullptr;
    launch_backward_setup(queue, params_);
    (p.dtype == DType::kFloat16
         ? launch_backward_tiles<DType::kFloat16>
         : launch_backward_tiles<DType::kBFloat16>)(queue, blocks, tile, params_);
    if (gradients.q) launch_query_gradient(queue, params_);

    thread_local char name[96];
    std::snprintf(name, sizeof(name), "attention_sm90 backward%s head_size=%d",
                  params_.turns != nullptr ? " ordered" : "", tile.head_size);
    return name;
  }

  ScratchLayout layout;

 private:
  const Problem& problem_;
  BackwardPlan plan_;
  Common common_;
  BackwardParams params_{};
};

}  // namespace

size_t forward_scratch_bytes(const Device& device, const Problem& problem) {
  return Forward(device, problem, nullptr).layout.bytes();
}

const char* launch_forward(const Queue& queue, const Problem& problem, void* scratch) {
  return Forward(queue.device, problem, scratch).launch(queue);
}

size_t backward_scratch_bytes(const Problem& problem, const Gradients& gradients) {
  return Backward(problem, gradients, nullptr).layout.bytes();
}

const char* launch_backward(const Queue& queue, const Problem& problem, const Gradients& gradients,
                            void* scratch) {
  return Backward(problem, gradients, scratch).launch(queue);
}

}  // namespace tk::attention
