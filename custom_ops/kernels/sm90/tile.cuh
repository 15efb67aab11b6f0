// One tile's description, which is all that the scheduler tells the loaders and the drains.
#pragma once

#include "kernels/sm90/config.cuh"

namespace paddle_moe::sm90 {

// What the consumers need to know.
struct alignas(16) Tile {
  int32_t group;
  int32_t row;
  int32_t rows;
  int32_t column;
  int32_t steps;                  // 0 ends the schedule.
  int32_t warp_rows = kWarpRows;  // How many of each warp's rows are in use.
  int32_t sums_columns = false;   // One tile of each column does.
};
static_assert(sizeof(Tile) == 2 * sizeof(uint4), "consumers read it with two loads");

// What the producer needs to know.
struct Work {
  Tile tile;
  int32_t begin;  // Of the group's rows, where those are the reduction.
  int32_t length;
  bool paired;  // The cluster's other block has the same right operand.

  // The steps end with the group, so the first may start before it, at a negative row.
  MOE_INLINE int RowOfStep(int step) const {
    return length - kTileK - (tile.steps - 1 - step) * kTileK;
  }
};

}  // namespace paddle_moe::sm90
