// The arithmetic between the backward pass's products, on a thread's share of a tile of transposed
// scores: its rows are keys, and its columns queries.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/attention/dropout.cuh"
#include "kernels/attention/schedule.cuh"

namespace tk::attention {

// A tile of one head's queries, which passes by a job's keys.
struct Step {
  int head, first_row, state;
  int turn;  // how many jobs add to these queries' gradients before this one
};

// Among all strips of all heads.
TK_DEVICE int64_t flat_strip(const BackwardParams& params, const Job& job, const Step& step) {
  const int batch = params.packed_tiles != nullptr ? 0 : job.batch;
  return (batch * params.problem.heads + step.head) * params.strips +
         job.first_query_tile * params.strips_per_step + step.first_row / kStripRows;
}

template <class Element, int kRows, Takes kTakes>
class BackwardScores {
  static constexpr int kStrips = kRows / kStripRows;
  static constexpr bool kTakesAll = kTakes == Takes::kAll;

 public:
  using Tile = Sums<kRows>;
  using Pairs = Rounded<Element, kRows>;

  // The warp's keys start on `first_key`.
  TK_DEVICE BackwardScores(const BackwardParams& params, const Job& job, const Step& step,
                           const StripStatistics* statistics, int first_key)
      : params_(params),
        problem_(params.problem),
        job_(job),
        step_(step),
        statistics_(statistics),
        first_key_(first_key),
        state_(step.state) {}

  TK_DEVICE int state() const { return state_; }

  // From products to scores. A tile that takes all gets the cap's derivatives in `factors`.
  TK_DEVICE void mask(Tile& scores, Pairs& factors) const {
    const Scores<kTakes> policy(problem_);
    policy.make(scores);
    if (policy.are_capped()) {
      factors.assign(scores, [&](float score) { return policy.slope(score); });
    } else if (kTakesAll) {
      factors.assign(scores, [](float) { return 1.0f; });
    }
    if (__builtin_expect(state_ & kNeedsMask, false)) {
      with_mask_type<Element>(problem_.mask, [&](auto* type) { add_mask(type, scores); });
    }
    if (state_ & kNeedsBounds) hide_past_bounds(scores);
  }

  // From scores to probabilities, and to the `weights` of the values. The gradient of a product is
  // proportional to its factor, whose sign says whether dropout has kept it.
  TK_DEVICE void weigh(Tile& scores, Pairs& weights, Pairs& factors) const {
    exponentiate(scores);
    weights.assign(scores);
    if constexpr (kTakesAll) {
      if (problem_.dropout) {
        for_each_kept</*kRowsAreKeys=*/true, kRows>(
            problem_.dropout, job_.batch, step_.head, first_key_, step_.first_row,
            [&](int i, uint32_t kept) { weights.pairs[i] |= ~kept & 0x80008000; });
      }
      using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        Pair &weight = reinterpret_cast<Pair&>(weights.pairs[i]),
             &factor = reinterpret_cast<Pair&>(factors.pairs[i]);
        factor = __hmul2(weight, __habs2(factor));
        weight = __hmax2_nan(weight, Pair{Element{0.0f}, Element{0.0f}});
      }
    }
  }

  // From the gradients of the weights to those of the scores. factors_of(i) gives those of values i
  // and i + 1.
  template <class FactorsOf>
  TK_DEVICE void differentiate(Tile& grads, Pairs& rounded, FactorsOf&& factors_of) const {
    const float gain = kUndoShift<Element> * (kTakesAll ? problem_.dropout.gain : 1);
    const auto turn = [&](float& grad, float factor, float delta) {
      grad = kTakesAll ? fmaxf(factor, 0) * gain * grad - fabsf(factor) * delta
                       : factor * (grad * gain - delta);
    };
    for_each_pair([&](int strip) { return statistics_[strip].deltas; },
                  [&](int i, float2 deltas) {
                    const float2 factors = factors_of(i);
                    turn(grads[i], factors.x, deltas.x);
                    turn(grads[i + 1], factors.y, deltas.y);
                    rounded.pairs[i / 2] = pack_pair<Element>(grads[i], grads[i + 1]);
                  });
    if (kTakesAll && params_.gradients.mask) add_to_mask_gradient(grads);
  }

 private:
  // Calls function(i, the values for the queries of sums i and i + 1), for every even i.
  // values_of(strip) holds one value per query.
  template <class ValuesOf, class Function>
  static TK_DEVICE void for_each_pair(ValuesOf&& values_of, Function&& function) {
    const int own = lane_index() % 4;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const float2 pair = reinterpret_cast<const float2*>(values_of(j / 8))[j % 8 * 4 + own];
      function(4 * j, pair);
      function(4 * j + 2, pair);
    }
  }

  TK_DEVICE int key_of(int h) const { return first_key_ + 8 * h + lane_index() / 4; }
  TK_DEVICE int own_query() const { return step_.first_row + lane_index() % 4 * 2; }

  TK_DEVICE void exponentiate(Tile& scores) const {
    if (statistics_[0].has_references | statistics_[kStrips - 1].has_references) {
      const float* references = params_.references + flat_strip(params_, job_, step_) * kStripRows;
      for_each_pair([&](int strip) { return references + strip * kStripRows; },
                    [&](int i, float2 pair) {
                      scores[i] -= pair.x;
                      scores[i + 1] -= pair.y;
                    });
    }
    for_each_pair(
        [&](int strip) { return statistics_[strip].offsets; },
        [&](int i, float2 offsets) {
          scores[i] = approximate_exp2(fmaf(scores[i], params_.exponent_scale, -offsets.x));
          scores[i + 1] = approximate_exp2(fmaf(scores[i + 1], params_.exponent_scale, -offsets.y));
        });
  }

  TK_DEVICE void hide_past_bounds(Tile& scores) const {
    const Band& band = job_.band;
    int firsts[2], lasts[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int key = key_of(h);
      firsts[h] = key - band.after - own_query();
      lasts[h] = key < band.keys ? key + band.before - own_query() : -1;
    }
    scores.for_each([&](float& score, int h, int column) {
      if (column < firsts[h] || column > lasts[h]) score = -INFINITY;
    });
  }

  template <class T>
  TK_DEVICE void add_mask(const T*, Tile& scores) const {
    const Mask& mask = problem_.mask;
    const int query = state_ & kRowsDiffer ? own_query() : step_.first_row;
    const int present = job_.queries - query;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int key = mask.column_stride == 0 ? 0 : min(key_of(h), job_.band.keys - 1);
      const T* start = mask.row<T>(job_.batch, step_.head, query) + key;
      const auto load = [&](int row) {
        return row < present ? __ldg(start + row * mask.row_stride) : T{};
      };
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float* values = &scores[32 * strip + 2 * h];
        if (state_ & kRowsDiffer) {
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            values[i / 2 * 4 + i % 2] += as_bias(load(strip * kStripRows + i / 2 * 8 + i % 2));
          }
        } else {
          const float bias = as_bias(load(strip * kStripRows));
#pragma unroll
          for (int i = 0; i < 16; ++i) values[i / 2 * 4 + i % 2] += bias;
        }
      }
    }
  }

  TK_DEVICE void add_to_mask_gradient(Tile& grads) const {
    const Mask& sums = params_.gradients.mask;
    const int present = job_.queries - own_query();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (key_of(h) >= job_.band.keys) continue;
      float* start =
          sums.row<float>(job_.batch, step_.head, own_query()) + key_of(h) * sums.column_stride;
      grads.for_each([&](float grad, int own_h, int column) {
        if (own_h == h && column < present) atomicAdd(start + column * sums.row_stride, grad);
      });
    }
  }

  const BackwardParams& params_;
  const Problem& problem_;
  const Job& job_;
  const Step& step_;
  const StripStatistics* statistics_;
  int first_key_, state_;
};

}  // namespace tk::attention
