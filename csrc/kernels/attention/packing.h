// The tiles of packed sequences, which only the device can list.
#pragma once

#include "kernels/attention/tile_states.h"
#include "kernels/common/scratch.h"

namespace tk::attention {

// Tiles start on their sequence's first row.
struct PackedTile {
  int query_end, queries, key_end, keys;  // of its sequence
  int first_query_tile;                   // where the sequence starts in the list of those
  int index;                              // within the sequence; negative past the end of a list
};

struct TileList {
  PackedTile* tiles = nullptr;
  int room = 0;
};

class PackedTiles {
 public:
  // Takes no memory unless the problem is packed. With 0 `key_rows`, it lists no keys.
  PackedTiles(const Problem& problem, int query_rows, int key_rows, ScratchLayout& layout);

  // Also finds the states of the mask.
  MaskStates launch(const Queue& queue) const;

  TileList queries, keys;

 private:
  const Problem& problem_;
  int query_rows_, key_rows_;
  uint8_t* states_ = nullptr;
};

}  // namespace tk::attention
