// How each operand gets into shared memory, one 64-deep step at a time.
//
// A left loader fills two boxes, one for each consumer. It is either gathered, by all the
// producer's threads, or started on the copy engine by one. A right loader says where each of its
// boxes comes from. `kDeep` boxes have the reduction along their rows.
#pragma once

#include "kernels/sm90/schedule.cuh"
#include "kernels/sm90/tensor_map.cuh"

namespace paddle_moe::sm90 {

constexpr int kProducerWarps = 4;

// Left: a tile's rows, which lie together.
struct RowLoader {
  static constexpr bool kDeep = true, kGathers = false;
  CUtensorMap map;

  RowLoader(const Rows& rows, int32_t count) : map(ClippedRows<kTileRows>::Map(rows, count)) {}

  MOE_INLINE void Start(const Work& work, int step, uint32_t to, uint32_t barrier) const {
    const int3 at = ClippedRows<kTileRows>::At(step * kStepDepth, work.tile.row, work.tile.rows);
    CopyBox(to, map, at, barrier);
  }
};

// Left: rows picked through an index, which the copy engine cannot do. They are the tile's rows if
// `kIsDeep`, and otherwise its reduction. Each lane looks up one of its warp's rows.
template <bool kIsDeep>
struct RowGatherer {
  static constexpr bool kDeep = kIsDeep, kGathers = true;
  static constexpr int kWarpRows = (kDeep ? kTileRows : kStepDepth) / kProducerWarps;
  static constexpr int kChunksPerRow = (kDeep ? kStepDepth : kTileRows) / kPackSize;
  static constexpr int kRowsPerPass = kWarpSize / kChunksPerRow;
  Rows rows;

  RowGatherer(const Rows& source, int32_t /*count*/) : rows(source) {}

  // -1 past the group's end.
  MOE_INLINE int32_t LookUp(const Work& work, int step, int warp) const {
    const int row = warp * kWarpRows + Lane() % kWarpRows + (kDeep ? 0 : step * kStepDepth);
    if (row >= (kDeep ? work.tile.rows : work.length)) return -1;
    return rows.Source((kDeep ? work.tile.row : work.begin) + row);
  }

  MOE_INLINE void Gather(const Work& work, int step, int warp, int32_t source, uint32_t to) const {
    const int chunk = Lane() % kChunksPerRow;
    const int column = (kDeep ? step * kStepDepth : work.tile.row) + chunk * kPackSize;
    const char* from = static_cast<const char*>(rows.data) + column * kElementBytes;
    const uint32_t stride = rows.width * kElementBytes;
    to += warp * kWarpRows * kBoxRowBytes + chunk / 8 * kBoxBytes;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kRowsPerPass) {
      const int row = first + Lane() / kChunksPerRow;
      const int32_t token = __shfl_sync(kAllLanes, source, row);
      CopyVector(to + row * kBoxRowBytes + Swizzle(row, chunk % 8),
                 from + uint64_t{static_cast<uint32_t>(token)} * stride,
                 token >= 0 && column < rows.width);
    }
  }
};

// Right: the group's weights. With two parts, gate and up boxes take turns, so that each stripe of
// the product holds matching columns of both.
template <bool kTransposed, int kParts>
struct WeightLoader {
  static constexpr bool kDeep = kTransposed;
  CUtensorMap map;
  int32_t part_width;

  WeightLoader(const Weights& weights, int32_t count, int32_t depth)
      : map(kTransposed ? MapMatrices(weights.data, count, weights.width, depth)
                        : MapMatrices(weights.data, count, depth, weights.width)),
        part_width(weights.width / kParts) {}

  MOE_INLINE int3 Box(const Work& work, int step, int box) const {
    const int column = work.tile.column + box / kParts * kBox + box % kParts * part_width;
    const int depth = step * kStepDepth, group = work.tile.group;
    return kTransposed ? int3{depth, column, group} : int3{column, depth, group};
  }
};

// Right: the group's own rows, as the reduction. Other groups' rows may hold NaN, so are clipped.
struct GroupLoader {
  static constexpr bool kDeep = false;
  CUtensorMap map;

  GroupLoader(const Rows& rows, int32_t count) : map(ClippedRows<kStepDepth>::Map(rows, count)) {}

  MOE_INLINE int3 Box(const Work& work, int step, int box) const {
    const int done = step * kStepDepth;
    return ClippedRows<kStepDepth>::At(work.tile.column + box * kBox, work.begin + done,
                                       min(kStepDepth, work.length - done));
  }
};

}  // namespace paddle_moe::sm90
