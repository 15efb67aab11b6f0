// How each operand gets into shared memory, one 64-deep step at a time.
//
// A left loader fills two boxes, one for each consumer. It is either gathered, by all the
// producer's threads, or loaded by TMA. A right loader says where each of its boxes comes from.
// An operand is K-major if the reduction runs along its rows, and otherwise MN-major.
#pragma once

#include <algorithm>

#include "kernels/sm90/tensor_map.cuh"
#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

// Left: a tile's rows, which lie together.
struct RowLoader {
  static constexpr bool kKMajor = true, kGathers = false;
  int32_t window;
  CUtensorMap map;

  RowLoader(const Rows& rows, int32_t count)
      : window(std::min(count, kTileM)), map(MapWindows(rows, count, window, kTileM)) {}

  MOE_INLINE static int2 LookUp(const Work&, int, int) { return {}; }
  MOE_INLINE static int Distribute(int2, int) { return 0; }

  // The window ends with the tile's rows if it can. Those after it are not stored either way, but
  // zeros cost less power.
  MOE_INLINE void Start(const Work& work, int step, uint32_t to, uint32_t barrier) const {
    const int first = max(0, work.tile.row + work.tile.rows - window);
    TmaLoad(to, map, {step * kTileK, work.tile.row - first, first}, barrier);
  }
};

// Left: rows picked through an index, which TMA cannot do. They are the tile's rows if
// `kIsKMajor`, and otherwise its reduction.
//
// An index that is read behind the copies arrives behind them, so indices are looked up a whole
// run of steps ahead, one or two by each lane. Eight lanes then copy each row of a box.
template <bool kIsKMajor>
struct RowGatherer {
  static constexpr bool kKMajor = kIsKMajor, kGathers = true;
  static constexpr int kRows = kKMajor ? kTileM : kTileK;
  static constexpr int kRowsPerWarp = kRows / kProducerWarps, kRowsPerPass = kWarpSize / 8;
  static constexpr int kPasses = kRowsPerWarp / kRowsPerPass;
  static_assert(kProducerWarps == 4 && kBoxRowBytes == 8 * kChunkBytes, "as RowOf deals them out");
  static_assert(kKMajor || kRunSteps == 2 * kWarpSize / kRowsPerWarp, "two indices for each lane");

  // One thread's rows in one step; -1 outside the group.
  struct Sources {
    int32_t of[kPasses];
  };

  Rows rows;
  Matrix<const uint16_t> matrix;

  RowGatherer(const Rows& source, int32_t /*count*/)
      : rows(source), matrix(rows.data, rows.width) {}

  // A thread's rows are 8 apart, which gives them all the same swizzle.
  MOE_INLINE static int RowOf(int warp, int pass, int lane_group) {
    return warp / 2 * (kRows / 2) + pass * 8 + warp % 2 * kRowsPerPass + lane_group;
  }

  // The one whose index this lane looks up.
  MOE_INLINE static int OwnRow(int warp) {
    return RowOf(warp, Lane() / kRowsPerPass % kPasses, Lane() % kRowsPerPass);
  }

  // For the run that starts at `step`.
  MOE_INLINE int2 LookUp(const Work& work, int step, int warp) const {
    const int mine = OwnRow(warp);
    if constexpr (kKMajor) {
      const Tile& tile = work.tile;
      const int within = mine % kWarpRows, row = mine / kWarpRows * tile.warp_rows + within;
      return {within < tile.warp_rows && row < tile.rows ? rows.Source(tile.row + row) : -1};
    }
    const auto of_step = [&](int wanted) {
      const int row = work.RowOfStep(wanted) + mine;
      return wanted < work.tile.steps && row >= 0 ? rows.Source(work.begin + row) : -1;
    };
    step += Lane() / kRowsPerWarp;
    return {of_step(step), of_step(step + 2)};
  }

  MOE_INLINE static Sources Distribute(int2 looked_up, int step) {
    const int32_t mine = step & 2 ? looked_up.y : looked_up.x;
    const int first_lane = (step & 1) * kRowsPerWarp + Lane() / 8;
    Sources sources;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources.of[pass] = __shfl_sync(kAllLanes, mine, first_lane + pass * kRowsPerPass);
    }
    return sources;
  }

  MOE_INLINE void Gather(const Work& work, int step, int warp, const Sources& sources,
                         uint32_t to) const {
    const int row = RowOf(warp, 0, Lane() / 8), chunk = Lane() % 8;
    const int column = (kKMajor ? step * kTileK : work.tile.row) + chunk * kPackSize;
    to += row * kBoxRowBytes + Swizzle(row, chunk);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* from = matrix.At(sources.of[pass], column);
#pragma unroll
      for (int box = 0; box < kTileM / kRows; ++box) {
        CpAsync(to + pass * 8 * kBoxRowBytes + box * kBoxBytes, from + box * kBox,
                sources.of[pass] >= 0 && column + box * kBox < rows.width);
      }
    }
  }
};

// Right: the group's weights. With two parts, gate and up boxes take turns, so that each stripe of
// the product holds matching columns of both.
template <bool kTransposed, int kParts>
struct WeightLoader {
  static constexpr bool kKMajor = kTransposed;
  CUtensorMap map;
  int32_t part_width;

  WeightLoader(const Weights& weights, int32_t count, int32_t depth)
      : map(kTransposed ? MapMatrices(weights.data, count, weights.width, depth)
                        : MapMatrices(weights.data, count, depth, weights.width)),
        part_width(weights.width / kParts) {}

  MOE_INLINE int3 Box(const Work& work, int step, int box) const {
    const int column = work.tile.column + box / kParts * kBox + box % kParts * part_width;
    const int depth = step * kTileK, group = work.tile.group;
    return kTransposed ? int3{depth, column, group} : int3{column, depth, group};
  }
};

// Right: the group's own rows, as the reduction. Other groups' rows may hold NaN, so are clipped.
struct GroupLoader {
  static constexpr bool kKMajor = false;
  CUtensorMap map;

  GroupLoader(const Rows& rows, int32_t count) : map(MapWindows(rows, count, count, kTileK)) {}

  MOE_INLINE int3 Box(const Work& work, int step, int box) const {
    return {work.tile.column + box * kBox, work.RowOfStep(step), work.begin};
  }
};

}  // namespace paddle_moe::sm90
