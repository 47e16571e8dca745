// What is known of a tile of scores, one strip by one block, before it is computed.
#pragma once

#include "kernels/attention/plan.h"

namespace tk::attention {

enum TileState : uint8_t {
  kLive = 1,         // something in it counts
  kNeedsMask = 2,    // the mask is not all True or all 0 there
  kRowsDiffer = 4,   // not every row of the mask equals its strip's first
  kNeedsBounds = 8,  // it reaches past the band
  kLast = 16,        // of its job
};

// The first three bits of every tile, as a scan of the mask found them.
struct MaskStates {
  uint8_t* data = nullptr;  // null without a mask
  int64_t batch_stride = 0, head_stride = 0, strip_stride = 0;
  // Then they are one row, of the blocks of all keys, and `batch` is a sequence's first key.
  bool is_packed = false;

  TK_HOST_DEVICE uint8_t* strip(int batch, int head, int index) const {
    return data + batch * batch_stride + head * head_stride + index * strip_stride;
  }

  // The state of the tiles of `block` from row `first`, where a strip starts, up to row `end`.
  // A smaller block has the mask's state of the one that it lies in.
  TK_HOST_DEVICE int classify(const Band& band, int batch, int head, int first, int end, int block,
                              int block_keys = kBlockKeys) const {
    const int first_key = block * block_keys, end_key = first_key + block_keys;
    if (first_key >= band.end_key(end - 1) || end_key <= band.first_key(first)) return 0;
    const bool is_inside = first_key >= band.first_key(end - 1) && end_key <= band.end_key(first);
    int state = is_inside ? 0 : kNeedsBounds;
    if (data == nullptr) return state | kLive;
    if (is_packed) {
      const int last_key = (end_key < band.keys ? end_key : band.keys) - 1;
      return state | data[(batch + first_key) / kBlockKeys] | data[(batch + last_key) / kBlockKeys];
    }
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int index = first / kStripRows; index * kStripRows < end; ++index) {
      state |= strip(batch, head, index)[block / (kBlockKeys / block_keys)];
    }
    return state;
  }
};

// Dimensions along which the mask is broadcast are scanned once.
class MaskScan {
 public:
  explicit MaskScan(const Problem& problem);

  size_t bytes() const { return size_t{1} * batches_ * heads_ * strips_ * blocks_; }
  MaskStates launch(const Queue& queue, void* memory) const;

 private:
  const Problem& problem_;
  int batches_ = 0, heads_ = 0, strips_ = 0, blocks_ = 0;
};

}  // namespace tk::attention
