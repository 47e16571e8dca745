// How the rows of a tensor are dealt to threads.
//
// A thread takes two accesses of a row, which between them hold whole pairs. It takes the same two
// of up to kRowsPerThread rows that share their cos and sin: those of several heads, usually.
#pragma once

#include <algorithm>

#include "kernels/common/integer.h"
#include "kernels/rope/rope.h"

namespace tk::rope {

constexpr int kThreads = 128;
constexpr int kRowsPerThread = 4;
// Thread indices stay in the range of Divisor, also in the last block.
constexpr int64_t kMaxThreads = int64_t{1} << 30;

// The first features of a thread's two accesses.
struct Columns {
  int first, second;
  bool is_rotated;
};

class RowSplit {
 public:
  RowSplit(const RopeProblem& problem, int width)
      : width_(width),
        features_(problem.features),
        rotating_(problem.rotated / (2 * width)),
        copying_(ceil_div(problem.features - problem.rotated, 2 * width)),
        takes_neighbours_(problem.interleaved && width == 1),
        threads_(rotating_ + copying_) {}

  TK_HOST_DEVICE const Divisor& threads() const { return threads_; }

  TK_HOST_DEVICE Columns columns(int thread) const {
    if (thread < rotating_) {
      if (takes_neighbours_) return {2 * thread, 2 * thread + 1, true};
      return {thread * width_, (thread + rotating_) * width_, true};
    }
    // Of an odd number of accesses, one is copied twice.
    const int first = (thread + rotating_) * width_, second = first + copying_ * width_;
    return {first, second < features_ ? second : first, false};
  }

 private:
  int width_, features_, rotating_, copying_;
  bool takes_neighbours_;
  Divisor threads_;
};

// Where a thread's rows start, in elements.
struct Place {
  RopeProblem::Strides offsets;
  int rows;
};

class RowLoops {
 public:
  RowLoops() = default;

  // The rows must need at most kMaxThreads threads.
  explicit RowLoops(const RopeProblem::Rows& rows) : rank_(rows.rank), shared_(shared_dim(rows)) {
    for (int dim = 0; dim < rank_; ++dim) {
      loops_[dim] = {Divisor(static_cast<int>(steps(rows, dim, shared_))), rows.strides[dim]};
    }
    if (shared_ < 0) return;
    // A thread's rows lie far apart, so that each access of a warp covers adjacent ones.
    const int distance = loops_[shared_].steps.value();
    most_rows_ = static_cast<int>(ceil_div(rows.shape[shared_], distance));
    with_most_rows_ = static_cast<int>(rows.shape[shared_] - int64_t{most_rows_ - 1} * distance);
    out_step_ = distance * rows.strides[shared_][RopeProblem::kOut];
    x_step_ = distance * rows.strides[shared_][RopeProblem::kX];
  }

  // How many places the rows have.
  static int64_t count(const RopeProblem::Rows& rows) {
    const int shared = shared_dim(rows);
    int64_t places = rows.rank > 0;
    for (int dim = 0; dim < rows.rank; ++dim) places *= steps(rows, dim, shared);
    return places;
  }

  TK_HOST_DEVICE Place place(int index) const {
    Place place{{}, most_rows_};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 0; dim < rank_; ++dim) {
      const Loop& loop = loops_[dim];
      const int outer = loop.steps.quotient(index);
      const uint32_t step = index - outer * loop.steps.value();
      for (int i = 0; i < RopeProblem::kOperands; ++i) place.offsets[i] += step * loop.strides[i];
      if (dim == shared_ && static_cast<int>(step) >= with_most_rows_) --place.rows;
      index = outer;
    }
    return place;
  }

  // From one row of a thread to its next.
  TK_HOST_DEVICE int64_t out_step() const { return out_step_; }
  TK_HOST_DEVICE int64_t x_step() const { return x_step_; }

 private:
  struct Loop {
    Divisor steps;
    RopeProblem::Strides strides;
  };

  // The innermost of the dimensions that give a thread the most rows; -1 if the tables vary in all.
  static int shared_dim(const RopeProblem::Rows& rows) {
    int best = -1;
    int64_t most = 1;
    for (int dim = 0; dim < rows.rank; ++dim) {
      const auto& strides = rows.strides[dim];
      const int64_t taken = std::min<int64_t>(rows.shape[dim], kRowsPerThread);
      if (strides[RopeProblem::kCos] == 0 && strides[RopeProblem::kSin] == 0 && taken > most) {
        best = dim;
        most = taken;
      }
    }
    return best;
  }

  static int64_t steps(const RopeProblem::Rows& rows, int dim, int shared) {
    return dim == shared ? ceil_div(rows.shape[dim], kRowsPerThread) : rows.shape[dim];
  }

  int rank_ = 0, shared_ = -1;
  int most_rows_ = 1, with_most_rows_ = 0;  // the later steps of the shared loop have one row less
  int64_t out_step_ = 0, x_step_ = 0;
  Loop loops_[TK_MAX_RANK - 1];
};

}  // namespace tk::rope
