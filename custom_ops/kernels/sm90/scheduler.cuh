// Which tile a ticket stands for. The groups' lengths are read on the device. Every producer warp
// has a scheduler of its own, and calls it with all its lanes and with rising tickets.
#pragma once

#include "kernels/sm90/ptx.cuh"
#include "kernels/sm90/tile.cuh"

namespace paddle_moe::sm90 {

struct Problem {
  Groups groups;
  int32_t left_width;
  int32_t columns;  // Of one part of the output.
  int32_t tile_columns;
  int32_t column_tiles;
  bool gathers;  // Gathered rows may go anywhere in a tile.
};

MOE_INLINE bool PartnerIsInColumn(unsigned place, unsigned height) {
  return ClusterRank() ? place > 0 : place + 1 < height;
}

// Ragged rows. Tiles are numbered column by column within a group, so that neighbours share
// weights.
class VarlenMScheduler {
 public:
  struct Table {};
  MOE_INLINE static void Prepare(const Problem&, Table&) {}

  MOE_INLINE VarlenMScheduler(const Problem& problem, const Table&) : problem_(problem) {
    Advance();
  }

  // Known only once a ticket past the work has been looked up.
  MOE_INLINE int TicketsWithWork() const { return CeilDiv(window_end_, kClusterSize); }

  MOE_INLINE Work WorkOf(int ticket) {
    const int index = ticket * kClusterSize + ClusterRank();
    while (index >= window_end_ && first_group_ + kWarpSize < problem_.groups.count) Advance();
    const int steps = CeilDiv(problem_.left_width, kTileK);
    if (index >= window_end_) {
      // A block keeps in step with its partner even when the last tile is the partner's.
      return {{0, 0, 0, 0, index - ClusterRank() < window_end_ ? steps : 0}};
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, index < tiles_end_)) - 1;
    const int begin = __shfl_sync(kAllLanes, begin_, lane);
    const int length = __shfl_sync(kAllLanes, length_, lane);
    const unsigned row_tiles = CeilDiv(length, kTileM), column_tiles = problem_.column_tiles;
    unsigned local = index - __shfl_sync(kAllLanes, tiles_end_, lane) + row_tiles * column_tiles;

    // A long group is cut into even bands, whose rows stay in L2 while the columns go by.
    unsigned first_tile = 0, height = row_tiles;
    if (row_tiles > kMaxBand) {
      const unsigned band = CeilDiv(CeilDiv(row_tiles, CeilDiv(row_tiles, kMaxBand)), 2) * 2;
      first_tile = local / (band * column_tiles) * band;
      local -= first_tile * column_tiles;
      height = min(band, row_tiles - first_tile);
    }
    // A group of 129 to 192 rows is split at row 96. That shortens the busiest warp's epilogue, and
    // takes no more products.
    const bool splits_evenly = problem_.gathers && length > kTileM && length <= kTileM + kBox;
    const int warp_rows = splits_evenly ? kWarpRows * 3 / 4 : kWarpRows;
    const int rows = kTileM / kWarpRows * warp_rows;
    // A column that starts in the middle of a pair runs upward. Two columns' short last tiles then
    // share a pair, which finishes early, and the full tiles all share their weights.
    const int place = local % height;
    const bool upward = (index - place) % kClusterSize;
    const int row = (first_tile + (upward ? height - 1 - place : place)) * rows;
    const Tile tile{first_group_ + lane,
                    begin + row,
                    min(rows, length - row),
                    static_cast<int>(local / height) * problem_.tile_columns,
                    steps,
                    warp_rows};
    return {tile, 0, 0, PartnerIsInColumn(place, height)};
  }

 private:
  // Moves on to the next 32 groups, one for each lane.
  MOE_INLINE void Advance() {
    first_group_ += kWarpSize;
    const Groups& groups = problem_.groups;
    begin_ = groups.Begin(min(first_group_ + Lane(), groups.count));
    length_ = groups.Begin(min(first_group_ + Lane() + 1, groups.count)) - begin_;
    tiles_end_ = window_end_ + LanePrefixSum(CeilDiv(length_, kTileM) * problem_.column_tiles);
    window_end_ = __shfl_sync(kAllLanes, tiles_end_, kWarpSize - 1);
  }

  const Problem& problem_;
  int first_group_ = -kWarpSize;
  int window_end_ = 0;
  int begin_ = 0, length_ = 0, tiles_end_ = 0;  // Of this lane's group.
};

// Ragged reduction. A tile takes as long as its group is, so the longest groups go first, and
// the blocks finish close together. Among more than `kMaxOrderedGroups`, that evens out by itself.
template <int kStepRows, int kMaxOrderedGroups>
class VarlenKScheduler {
 public:
  struct Table {
    int32_t offsets[kMaxOrderedGroups + 1];
    uint16_t by_length[kMaxOrderedGroups];
  };

  // Rounded up, since a pair must stay within one group to keep in step.
  MOE_HOST_DEVICE static unsigned TilesPerGroup(const Problem& problem) {
    const int tiles = CeilDiv(problem.left_width, kTileM) * problem.column_tiles;
    return CeilDiv(tiles, kClusterSize) * kClusterSize;
  }

  // By the whole block, a thread for each group. After a loop whose length differs between lanes,
  // the assembler would keep the rest of the kernel out of uniform registers.
  MOE_INLINE static void Prepare(const Problem& problem, Table& table) {
    static_assert(kMaxOrderedGroups <= kThreads);
    const int count = problem.groups.count, group = min(count - 1, static_cast<int>(threadIdx.x));
    if (count > kMaxOrderedGroups) return;
    const int begin = problem.groups.Begin(group), end = problem.groups.End(group);
    if (threadIdx.x == 0) table.offsets[0] = begin;
    if (threadIdx.x < count) table.offsets[group + 1] = end;
    __syncthreads();
    const int others = Uniform(threadIdx.x) < count ? count : 0;  // Warps with no group skip this.
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < others; ++other) {
      place += table.offsets[other + 1] - table.offsets[other] > end - begin - (other < group);
    }
    if (threadIdx.x < count) table.by_length[place] = group;
    __syncthreads();
  }

  MOE_INLINE VarlenKScheduler(const Problem& problem, const Table& table)
      : problem_(problem), table_(table) {}

  MOE_INLINE int TicketsWithWork() const {
    return problem_.groups.count * (TilesPerGroup(problem_) / kClusterSize);
  }

  MOE_INLINE Work WorkOf(unsigned ticket) const {
    const unsigned index = ticket * kClusterSize + ClusterRank();
    const unsigned row_tiles = CeilDiv(problem_.left_width, kTileM);
    const unsigned tiles = TilesPerGroup(problem_), place = index / tiles, local = index % tiles;
    const Groups& groups = problem_.groups;
    if (place >= groups.count) return {};

    const bool ordered = groups.count <= kMaxOrderedGroups;
    const int group = Uniform(ordered ? table_.by_length[place] : place);
    const auto offset = [&](int g) {
      return Uniform(ordered ? table_.offsets[g] : groups.Begin(g));
    };
    const int begin = offset(group), length = offset(group + 1) - begin;
    const int down = local % row_tiles, row = down * kTileM;
    const int column = local / row_tiles * problem_.tile_columns;
    const int rows = column < problem_.columns ? min(kTileM, problem_.left_width - row) : 0;
    const int steps = max(1, CeilDiv(length, kStepRows));  // An empty group takes a step of zeros.
    Tile tile{group, row, rows, column, steps};
    tile.sums_columns = down == (place + local / row_tiles) % row_tiles;  // Blocks take turns.
    return {tile, begin, length, PartnerIsInColumn(down, row_tiles)};
  }

 private:
  const Problem& problem_;
  const Table& table_;
};

}  // namespace paddle_moe::sm90
