// A weight gradient's operands in FP8. The tensor cores read only along the sum, so each 128 rows
// of a group become a *slab*: their transpose, with a scale for each column. Zeros fill a group's
// last.
#pragma once

#include "kernels/sm90/fp8/cast.cuh"
#include "kernels/sm90/ptx.cuh"

namespace paddle_moe::sm90 {

// This leaves each group room for a slab more than it fills, so no sum over the groups is needed.
MOE_HOST_DEVICE int32_t FirstSlab(int32_t group, int32_t first_row) {
  return static_cast<uint32_t>(first_row) / kFp8Block + group;
}

// `Scale` is a byte for the exponent field alone, or a uint16_t for the bits of a bfloat16.
template <typename Scale>
struct Slabs {
  int32_t count, width;
  uint8_t* values;  // [count, width, 128]
  Scale* scales;    // [count, width]
};

// A thread has 16 rows of 8 columns, and 8 neighbouring lanes have all the rows.
constexpr int kSlabThreadRows = 16, kSlabRowLanes = kFp8Block / kSlabThreadRows;
constexpr int kSlabThreads = 128, kSlabBlockColumns = kSlabThreads / kSlabRowLanes * kPackSize;
static_assert(kSlabBlockColumns == kFp8Block, "a width is a whole number of thread blocks");

MOE_INLINE int32_t GroupOfSlab(const Groups& groups, int32_t slab) {
  int32_t low = 0, high = groups.count;
  while (high - low > 1) {
    const int32_t middle = (low + high) / 2;
    (FirstSlab(middle, groups.Begin(middle)) <= slab ? low : high) = middle;
  }
  return low;
}

template <typename Scale>
__global__ void __launch_bounds__(kSlabThreads)
    CastToSlabs(Groups groups, Rows rows, Slabs<Scale> slabs) {
  PdlTriggerThenWait();
  const int32_t slab = blockIdx.x, group = GroupOfSlab(groups, slab), begin = groups.Begin(group);
  const int32_t skipped = (slab - FirstSlab(group, begin)) * kFp8Block;
  const int32_t remaining = groups.End(group) - begin - skipped;
  if (skipped != 0 && remaining <= 0) return;  // An empty group does get one slab.

  const int first = threadIdx.x % kSlabRowLanes * kSlabThreadRows;
  const int32_t column = blockIdx.y * kSlabBlockColumns + threadIdx.x / kSlabRowLanes * kPackSize;
  const Matrix<const Bfloat16> input(rows.data, rows.width);
  int32_t sources[kSlabThreadRows];
#pragma unroll
  for (int i = 0; i < kSlabThreadRows; ++i) {
    sources[i] = first + i < remaining ? rows.Source(begin + skipped + first + i) : -1;
  }
  Pack<Bfloat16> packs[kSlabThreadRows];
#pragma unroll
  for (int i = 0; i < kSlabThreadRows; ++i) {
    packs[i] = Extent<true>{sources[i] >= 0}.Load(input.At(sources[i], column));
  }

#pragma unroll
  for (int pair = 0; pair < kPackSize / 2; ++pair) {
    const auto of_row = [&](int i) {
      return reinterpret_cast<const __nv_bfloat162*>(packs[i].vectors)[pair];
    };
    __nv_bfloat162 largest = __habs2(of_row(0));
#pragma unroll
    for (int i = 1; i < kSlabThreadRows; ++i) largest = __hmax2_nan(largest, __habs2(of_row(i)));
    const uint2 scales = ScalesOfPair<kSlabRowLanes>(largest);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t scale = half ? scales.y : scales.x;
      Floats divided[2];
#pragma unroll
      for (int i = 0; i < kSlabThreadRows; ++i) {
        const float value = half ? __high2float(of_row(i)) : __low2float(of_row(i));
        divided[i / kPackSize].at[i % kPackSize] = value * PowerOfTwo(InverseOf(scale));
      }
      const int64_t line = int64_t{slab} * slabs.width + column + 2 * pair + half;
      const uint2 low = RoundToFp8(divided[0]), high = RoundToFp8(divided[1]);
      *reinterpret_cast<uint4*>(slabs.values + line * kFp8Block + first) = {low.x, low.y, high.x,
                                                                            high.y};
      if (first == 0) slabs.scales[line] = sizeof(Scale) == 1 ? scale : scale << 7;
    }
  }
}

// Thread blocks that run together have the same columns, so a token's stay in L2 for its next row.
template <typename Scale>
Slabs<Scale> InSlabs(Groups groups, Rows rows, const Gpu& gpu) {
  const int32_t count = FirstSlab(groups.count, groups.max_rows);
  const int64_t lines = int64_t{count} * rows.width;
  uint8_t* room = gpu.Scratch<uint8_t>(lines * (kFp8Block + sizeof(Scale)));
  const Slabs<Scale> slabs{count, rows.width, room,
                           reinterpret_cast<Scale*>(room + lines * kFp8Block)};
  Launch(CastToSlabs<Scale>, {dim3(count, rows.width / kSlabBlockColumns), kSlabThreads}, gpu,
         groups, rows, slabs);
  return slabs;
}

}  // namespace paddle_moe::sm90
