#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/rope/rope.h"
#include "kernels/rope/work.h"

namespace tk {
namespace rope {
namespace {

constexpr int kOut = RopeProblem::kOut, kX = RopeProblem::kX;
constexpr int kCos = RopeProblem::kCos, kSin = RopeProblem::kSin;

// The blocks that serve one tensor.
struct Part {
  std::array<char*, RopeProblem::kOperands> data;
  RopeProblem::Strides feature_strides;
  int first_block, threads;
  RowLoops loops;
  const char* weight;
};

struct Params {
  RowSplit split;
  bool interleaved, transposed;
  Part parts[2];
  RopeProblem::Norm norm;
};

// As an assignment, nvcc splits some of the conditional 16-byte stores into four.
template <class Piece>
TK_DEVICE void store_whole(void* address, const Piece& piece) {
  if constexpr (sizeof(Piece) == kVectorBytes) {
    const auto& words = reinterpret_cast<const uint4&>(piece);
    asm volatile(
        "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  } else {
    *static_cast<Piece*>(address) = piece;
  }
}

// A thread's two accesses of one row. Halves are held in pairs until all loads are issued:
// splitting a word would wait for its load.
template <class T, int kWidth>
struct Fragment {
  static constexpr int kPerWord = sizeof(T) == 2 && kWidth > 1 ? 2 : 1;
  using Word = std::conditional_t<kPerWord == 2, uint32_t, T>;
  static constexpr int kWords = std::min<int>(kWidth / kPerWord, kVectorBytes / sizeof(Word));
  using Piece = Vector<Word, kWords>;
  // A float32 table beside half values takes two loads per access.
  static constexpr int kPieces = kWidth / (kPerWord * kWords);

  Piece pieces[2 * kPieces];

  TK_DEVICE void load(const T* first, const T* second) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] = reinterpret_cast<const Piece*>(first)[i];
      pieces[kPieces + i] = reinterpret_cast<const Piece*>(second)[i];
    }
  }

  TK_DEVICE void store(T* first, T* second) const {
    static_assert(kPieces == 1);
    store_whole(first, pieces[0]);
    store_whole(second, pieces[1]);
  }

  template <class Real>
  TK_DEVICE void unpack(Real (&values)[2 * kWidth]) const {
#pragma unroll
    for (int i = 0; i < 2 * kWidth / kPerWord; ++i) {
      const Word word = pieces[i / kWords].values[i % kWords];
      if constexpr (kPerWord == 2) {
        const float2 pair = unpack_pair<T>(word);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      } else {
        values[i] = static_cast<Compute<T>>(word);
      }
    }
  }

  TK_DEVICE void pack(const Compute<T> (&values)[2 * kWidth]) {
#pragma unroll
    for (int i = 0; i < 2 * kWidth / kPerWord; ++i) {
      Word& word = pieces[i / kWords].values[i % kWords];
      if constexpr (kPerWord == 2) {
        word = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      } else {
        word = static_cast<T>(values[i]);
      }
    }
  }
};

// A norm's factors: one for each of the thread's rows, times one for each of its columns.
template <int kWidth>
struct Normalizer {
  template <class T>
  TK_DEVICE Normalizer(const Params& params, const char* weight, const Columns& columns,
                       const Fragment<T, kWidth> (&rows)[kRowsPerThread]) {
    for (float& factor : by_column) factor = 0;
    if (weight != nullptr) {
      const auto load = [&](auto* values) {
        Fragment<std::remove_const_t<std::remove_pointer_t<decltype(values)>>, kWidth> bits;
        bits.load(values + columns.first, values + columns.second);
        bits.unpack(by_column);
      };
      if (params.norm.weight_dtype == DType::kFloat32) {
        load(reinterpret_cast<const float*>(weight));
      } else {
        load(reinterpret_cast<const T*>(weight));
      }
    }
    for (float& factor : by_column) factor += weight != nullptr ? params.norm.weight_offset : 1;

    const int threads = params.split.threads().value();
#pragma unroll
    for (int row = 0; row < kRowsPerThread; ++row) {
      float x[2 * kWidth], squares = 0;
      rows[row].unpack(x);
      for (const float value : x) squares += value * value;
      for (int lanes = 1; lanes < threads; lanes *= 2)
        squares += __shfl_xor_sync(~0u, squares, lanes);
      by_row[row] = __frsqrt_rn(squares / (2 * kWidth * threads) + params.norm.eps);
    }
  }

  TK_DEVICE void operator()(int row, float (&x)[2 * kWidth]) const {
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) x[i] = x[i] * by_row[row] * by_column[i];
  }

  float by_row[kRowsPerThread], by_column[2 * kWidth];
};

// Calls prepare(row, its values) first.
template <bool kInterleaved, class T, class Table, int kWidth, class Prepare>
TK_DEVICE void rotate(Fragment<T, kWidth> (&rows)[kRowsPerThread],
                      const Fragment<Table, kWidth>& cos_bits,
                      const Fragment<Table, kWidth>& sin_bits, bool transposed,
                      const Prepare& prepare) {
  const auto partner = [](int i) { return i ^ (kInterleaved ? 1 : kWidth); };
  Compute<T> cos[2 * kWidth], sin[2 * kWidth], partner_weight[2 * kWidth];
  cos_bits.unpack(cos);
  sin_bits.unpack(sin);
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) {
    const Compute<T> weight = transposed ? -sin[partner(i)] : sin[i];
    partner_weight[i] = i < partner(i) ? -weight : weight;
  }
#pragma unroll
  for (int row = 0; row < kRowsPerThread; ++row) {
    Compute<T> x[2 * kWidth], out[2 * kWidth];
    rows[row].unpack(x);
    prepare(row, x);
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) out[i] = x[i] * cos[i] + x[partner(i)] * partner_weight[i];
    rows[row].pack(out);
  }
}

template <class T, class Table, int kWidth, bool kNormalizes>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ Params params) {
  let_next_kernel_start();
  const Part& part = params.parts[blockIdx.x >= params.parts[1].first_block];
  const int thread = (blockIdx.x - part.first_block) * kThreads + threadIdx.x;
  const Columns columns = params.split.columns(params.split.threads().remainder(thread));
  const Place place = part.loops.place(params.split.threads().quotient(thread));
  const auto at = [&](auto tag, int operand, int column) {
    const int64_t stride = kWidth > 1 ? 1 : part.feature_strides[operand];
    return reinterpret_cast<typename decltype(tag)::Type*>(part.data[operand]) +
           (place.offsets[operand] + column * stride);
  };
  constexpr TypeTag<T> kValues;
  constexpr TypeTag<Table> kTable;
  const T *first = at(kValues, kX, columns.first), *second = at(kValues, kX, columns.second);
  wait_for_previous_kernel();
  if (thread >= part.threads) return;

  // A thread with fewer rows reads its last one again, so that no load is conditional.
  Fragment<T, kWidth> rows[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int64_t row = min(i, place.rows - 1) * part.loops.x_step();
    rows[i].load(first + row, second + row);
  }
  Fragment<Table, kWidth> cos, sin;
  if (columns.is_rotated) {
    cos.load(at(kTable, kCos, columns.first), at(kTable, kCos, columns.second));
    sin.load(at(kTable, kSin, columns.first), at(kTable, kSin, columns.second));
  }
  const auto prepare = [&] {
    if constexpr (kNormalizes) {
      return Normalizer<kWidth>(params, part.weight, columns, rows);
    } else {
      return [](int, auto&) {};
    }
  }();
  if (columns.is_rotated && kWidth > 1 && params.interleaved) {
    rotate<true>(rows, cos, sin, params.transposed, prepare);
  } else if (columns.is_rotated) {
    rotate<false>(rows, cos, sin, params.transposed, prepare);
  } else if constexpr (kNormalizes) {
#pragma unroll
    for (int row = 0; row < kRowsPerThread; ++row) {
      float x[2 * kWidth];
      rows[row].unpack(x);
      prepare(row, x);
      rows[row].pack(x);
    }
  }
  T *first_out = at(kValues, kOut, columns.first), *second_out = at(kValues, kOut, columns.second);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int64_t row = i * part.loops.out_step();
    if (i < place.rows) rows[i].store(first_out + row, second_out + row);
  }
}

// Halves the longest dimension of one tensor. The other tensor stays with the first half.
std::array<RopeProblem, 2> halve(const RopeProblem& problem, int tensor) {
  std::array<RopeProblem, 2> halves{problem, problem};
  RopeProblem::Rows &first = halves[0].tensors[tensor], &second = halves[1].tensors[tensor];
  const auto dim = std::max_element(first.shape, first.shape + first.rank) - first.shape;
  first.shape[dim] /= 2;
  second.shape[dim] -= first.shape[dim];
  for (int operand = 0; operand < RopeProblem::kOperands; ++operand) {
    second.data[operand] +=
        first.shape[dim] * first.strides[dim][operand] * problem.element_size(operand);
  }
  halves[1].tensors[1 - tensor].rank = 0;
  return halves;
}

template <class T, class Table, int kWidth, bool kNormalizes = false>
void launch_with_width(const Queue& queue, const RopeProblem& problem) {
  Params params{RowSplit(problem, kWidth),
                problem.interleaved,
                problem.transposed,
                {},
                problem.norm.value_or(RopeProblem::Norm{})};
  int blocks = 0;
  for (int tensor = 0; tensor < 2; ++tensor) {
    const RopeProblem::Rows& rows = problem.tensors[tensor];
    const int64_t threads = RowLoops::count(rows) * params.split.threads().value();
    if (threads > kMaxThreads) {
      for (const RopeProblem& half : halve(problem, tensor)) {
        launch_with_width<T, Table, kWidth, kNormalizes>(queue, half);
      }
      return;
    }
    params.parts[tensor] = {rows.data,      rows.feature_strides, blocks, static_cast<int>(threads),
                            RowLoops(rows), rows.weight};
    blocks += ceil_div(params.parts[tensor].threads, kThreads);
  }
  launch<rope_kernel<T, Table, kWidth, kNormalizes>>(queue, {blocks, kThreads}, params);
}

template <class T, class Table>
const char* launch_widest(const Queue& queue, const RopeProblem& problem) {
  if constexpr (sizeof(T) <= 4 && (std::is_same_v<Table, T> || std::is_same_v<Table, float>)) {
    if (constexpr int kWidth = kVectorBytes / sizeof(T); problem.allows_width(kWidth)) {
      if (problem.norm) {
        launch_with_width<T, Table, kWidth, true>(queue, problem);
        return "rope with rms_norm";
      }
      launch_with_width<T, Table, kWidth>(queue, problem);
      return "rope vectorised";
    }
    // GPT-NeoX's models rotate 20 or 24 features.
    if constexpr (sizeof(T) == 2) {
      if (problem.allows_width(2)) {
        launch_with_width<T, Table, 2>(queue, problem);
        return "rope paired";
      }
    }
  }
  launch_with_width<T, Table, 1>(queue, problem);
  return "rope scalar";
}

}  // namespace
}  // namespace rope

const char* launch_rope(const Queue& queue, const RopeProblem& problem) {
  const char* name = nullptr;
  dispatch_dtype(problem.dtype, [&](auto values) {
    using T = typename decltype(values)::Type;
    dispatch_dtype(problem.table_dtype, [&](auto table) {
      name = rope::launch_widest<T, typename decltype(table)::Type>(queue, problem);
    });
  });
  return name;
}

}  // namespace tk
