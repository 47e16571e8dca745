// How work reaches the consumers. The producer warp alone takes jobs and decides which tiles count,
// and sends a message with each tile that it loads.
#pragma once

#include <cuda/atomic>

#include "kernels/attention/products.cuh"
#include "kernels/common/launch.cuh"

namespace tk::attention {

// A ring of stages, each with a Message.
template <class Message, int kStages>
struct Channel {
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];
  Message messages[kStages];

  TK_DEVICE void initialise(int reading_warps) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(1);
      empty[i].init(reading_warps);
    }
  }
};

// A warp's position in a channel. Every call is for the whole warp.
template <class Message, int kStages>
class Cursor {
 public:
  TK_DEVICE explicit Cursor(Channel<Message, kStages>& channel) : channel_(channel) {}

  // When the next stage is free, one lane calls load(stage, barrier), which starts loading `bytes`.
  template <class Load>
  TK_DEVICE void send(const Message& message, int bytes, Load&& load) {
    channel_.empty[stage_].wait(phase_ ^ 1);
    if (cute::elect_one_sync()) {
      channel_.messages[stage_] = message;
      asm volatile("" ::: "memory");
      channel_.full[stage_].arrive_and_expect_tx(bytes);
      if (bytes > 0) load(stage_, reinterpret_cast<uint64_t*>(&channel_.full[stage_]));
    }
    __syncwarp();
    advance();
  }

  // Waits for the next stage, and returns its index.
  TK_DEVICE int receive() {
    const int stage = stage_;
    channel_.full[stage].wait(phase_);
    asm volatile("" ::: "memory");
    advance();
    return stage;
  }

  TK_DEVICE int next_stage() const { return stage_; }
  TK_DEVICE const Message& message(int stage) const { return channel_.messages[stage]; }

  TK_DEVICE void release(int stage) const {
    __syncwarp();
    if (cute::elect_one_sync()) channel_.empty[stage].arrive();
  }

 private:
  TK_DEVICE void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  Channel<Message, kStages>& channel_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

// One tile of one head. Rows count from the first of its batch entry or sequence.
struct Job {
  int batch;  // negative when there are no more; a packed sequence's first key
  int head, tile;
  Band band;
  int queries;
  int query_plane, key_plane, first_key_row;  // in the maps
  int first_query_tile;                       // see PackedTile
  bool is_empty;                              // nothing is loaded for it

  TK_DEVICE Place query(const Visibility& all, int own_head, int row) const {
    return {query_plane, own_head, all.queries - queries + row};
  }
  TK_DEVICE Place key(int own_head, int row) const {
    return {key_plane, own_head, first_key_row + row};
  }
};

// Its tile is negative if packed sequences have fewer than the host could tell.
TK_DEVICE Job job_at(const CommonParams& params, int index) {
  const auto [batch, head, tile] = params.order.position(index);
  const Visibility& all = params.problem.visibility;
  const auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
  if (params.packed_tiles == nullptr) {
    const Band band = all.band_of(all.queries, uniform(all.length(batch)));
    return {batch, head, tile, band, all.queries, batch, batch};
  }
  const PackedTile own = params.packed_tiles[tile];
  const int queries = uniform(own.queries), keys = uniform(own.keys),
            key_end = uniform(own.key_end);
  return {
      key_end - keys,         head,    uniform(own.index), all.band_of(queries, keys),   queries,
      uniform(own.query_end), key_end, all.keys - keys,    uniform(own.first_query_tile)};
}

// Calls function(job) for each of the block's jobs. For the producer warp, whose lanes never part:
// that lets the compiler keep what they share in uniform registers. It waits for the previous
// kernel only for its own reads.
template <class Function>
TK_DEVICE void for_each_job(const CommonParams& params, Function&& function) {
  const int count = params.order.count();
  const Tickets& tickets = params.tickets;
  const cuda::atomic_ref<unsigned long long, cuda::thread_scope_device> counter(*tickets.counter);
  constexpr auto kRelaxed = cuda::memory_order_relaxed;
  const int first_drawn = tickets.draws_first ? 0 : gridDim.x;
  if (count > first_drawn || params.packed_tiles || params.problem.visibility.key_lengths) {
    wait_for_previous_kernel();
  }
  if (count > first_drawn && blockIdx.x == 0 && cute::elect_one_sync()) {
    counter.store(tickets.token, kRelaxed);
  }
  bool has_token = false;
  for (int index = tickets.draws_first ? -1 : static_cast<int>(blockIdx.x); index < count;) {
    if (index >= 0) {
      if (const Job job = job_at(params, index); job.tile >= 0) function(job);
    }
    if (count <= first_drawn) return;
    while (!has_token) {
      has_token =
          __all_sync(kAllLanes, (counter.load(kRelaxed) ^ tickets.token) >> tickets.job_bits == 0);
    }
    int ticket = 0;
    if (cute::elect_one_sync()) {
      ticket = counter.fetch_add(1, kRelaxed) - tickets.token;
      // Each block ends on a ticket past the last job.
      if (first_drawn + ticket == count + gridDim.x - 1) counter.store(0, kRelaxed);
    }
    index = first_drawn + __reduce_or_sync(kAllLanes, ticket);
  }
}

struct LiveTile {
  int index;
  int state;
};

// Steps through the live ones of a range of tiles, whose states the lanes find 32 at a time.
template <class StateOf>
class LiveTiles {
 public:
  TK_DEVICE LiveTiles(int first, int end, StateOf state_of)
      : state_of_(state_of), first_(first - kWarpThreads), end_(end) {
    refill();
  }

  TK_DEVICE bool is_done() const { return live_ == 0; }

  TK_DEVICE LiveTile next() {
    const int lane = __ffs(live_) - 1;
    LiveTile tile{first_ + lane, __shfl_sync(kAllLanes, state_, lane)};
    live_ &= live_ - 1;
    refill();
    if (is_done()) tile.state |= kLast;
    return tile;
  }

 private:
  TK_DEVICE void refill() {
    while (live_ == 0 && (first_ += kWarpThreads) < end_) {
      const int index = first_ + lane_index();
      state_ = index < end_ ? state_of_(index) : 0;
      live_ = __ballot_sync(kAllLanes, state_ & kLive);
    }
  }

  StateOf state_of_;
  int first_, end_, state_ = 0;
  unsigned live_ = 0;
};

// Calls function(pointer to the mask's type, which is null).
template <class Element, class Function>
TK_DEVICE void with_mask_type(const Mask& mask, Function&& function) {
  if (mask.dtype == DType::kBool) {
    function(static_cast<const uint8_t*>(nullptr));
  } else if (mask.dtype == DType::kFloat32) {
    function(static_cast<const float*>(nullptr));
  } else {
    function(static_cast<const Element*>(nullptr));
  }
}

// What a value of the mask adds to a score.
template <class T>
TK_DEVICE float as_bias(T value) {
  if constexpr (sizeof(T) == 1) {
    return value ? 0 : -INFINITY;
  } else {
    return static_cast<float>(value);
  }
}

}  // namespace tk::attention
