// Puts the FP8 kernel together for weight gradients. A step is one slab of each operand.
#include "kernels/portable/mma.cuh"
#include "kernels/sm90/fp8/kernel.cuh"
#include "kernels/sm90/fp8/slabs.cuh"

namespace paddle_moe {
namespace sm90 {

MOE_INLINE int32_t SlabOf(const Work& work, int step) {
  return FirstSlab(work.tile.group, work.begin) + step;
}

template <typename Scale>
CUtensorMap MapSlabs(const Slabs<Scale>& slabs, uint32_t box_rows) {
  return MapMatrices(slabs.values, slabs.count, slabs.width, kFp8Block / kElementBytes, box_rows);
}

struct LeftSlabLoader {
  static constexpr bool kKMajor = true, kGathers = false;
  CUtensorMap map;

  MOE_INLINE static int2 LookUp(const Work&, int, int) { return {}; }
  MOE_INLINE static int Distribute(int2, int) { return 0; }
  MOE_INLINE void Start(const Work& work, int step, uint32_t to, uint32_t barrier) const {
    TmaLoad(to, map, {0, work.tile.row, SlabOf(work, step)}, barrier);
  }
};

struct RightSlabLoader {
  static constexpr bool kKMajor = true;
  CUtensorMap map;

  MOE_INLINE int3 Box(const Work& work, int step, int box) const {
    return {0, work.tile.column + box * kBox, SlabOf(work, step)};
  }
};

// Every step brings a scale for each of the tile's rows and columns. The columns' are bfloat16,
// which `ldmatrix` deals out to the threads. Shared memory has only bytes left for the rows'.
struct SlabScales {
  static constexpr int kColumnsBytes = kWideTileN * sizeof(Bfloat16);
  static constexpr int kStageBytes = kColumnsBytes + kTileM;
  static_assert(kColumnsBytes == kWarpSize * kChunkBytes && kTileM == kWarpSize * kScalesPerWord);

  Matrix<const uint8_t> rows;
  Matrix<const uint16_t> columns;
  int32_t width;

  template <bool>
  MOE_INLINE void Copy(const Work& work, int step, int, int32_t, uint32_t to) const {
    const int32_t slab = SlabOf(work, step), column = work.tile.column + Lane() * kPackSize;
    CpAsync(to + Lane() * kChunkBytes, columns.At(slab, column), column < width);
    CpAsyncWord(to + kColumnsBytes + Lane() * kScalesPerWord,
                rows.At(slab, work.tile.row + Lane() * kScalesPerWord), true);
  }

  struct Stripe {
    float rows[2];
    uint4 columns[kStripeColumns / 32];  // A word for each octet of columns (see Wgmma).

    MOE_INLINE float ByColumn(float sum, int index) const {
      const uint32_t pair = reinterpret_cast<const uint32_t*>(columns)[index / 4];
      return __fmul_rn(sum, __uint_as_float(index % 2 ? pair & 0xffff0000 : pair << 16));
    }
  };

  class Reader {
   public:
    MOE_INLINE void Advance(int /*step*/, int warp, uint32_t staged) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows_[i] = LoadSharedByte(staged + kColumnsBytes + warp * kWarpRows + i * 8 + Lane() / 4);
      }
    }

    // All eight rows of each matrix are the same line, so a thread gets its own two columns of it.
    MOE_INLINE Stripe Of(int stripe, uint32_t staged) const {
      Stripe scales{{PowerOfTwo(rows_[0]), PowerOfTwo(rows_[1])}};
      const uint32_t line = staged + stripe * kColumnsBytes / kStripes + Lane() / 8 * kChunkBytes;
#pragma unroll
      for (int i = 0; i < kStripeColumns / 32; ++i) {
        scales.columns[i] =
            portable::Ldmatrix<false>(__cvta_shared_to_generic(line + 4 * i * kChunkBytes));
      }
      return scales;
    }

   private:
    uint32_t rows_[2];
  };
};

template <typename Value, bool kTransposed>
void LaunchWeightGradient(const WeightGradient& task, const Gpu& gpu) {
  using Scheduler = VarlenKScheduler<kFp8Block, kFp8OrderedGroups>;
  using G =
      Gemm<Bfloat16, Scheduler, LeftSlabLoader, RightSlabLoader, TmaOutput<Value>, kTransposed>;
  const auto left = InSlabs<uint8_t>(task.groups, task.tokens, gpu);
  const auto right = InSlabs<uint16_t>(task.groups, task.rows, gpu);
  const WithScales<G, SlabScales> gemm{
      {{MapSlabs(left, kTileM)},
       {MapSlabs(right, kBox)},
       TmaOutputOf<Value>(task),
       ProblemOf<G>(task.groups, left.width, right.width),
       Destination{right.width, kTransposed ? right.width : left.width}},
      {{left.scales, left.width}, {right.scales, right.width}, right.width}};
  LaunchGemm(gemm, int64_t{task.groups.count} * Scheduler::TilesPerGroup(gemm.problem), gpu);
}

}  // namespace sm90

using namespace sm90;

void Run(const Fp8WeightGradient& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return Run(static_cast<const WeightGradient&>(task), gpu);
  if (task.row_sums) Run(task.RowSumsAlone(), gpu);
  if (task.adds) {
    task.transposed ? LaunchWeightGradient<float, true>(task, gpu)
                    : LaunchWeightGradient<float, false>(task, gpu);
  } else {
    task.transposed ? LaunchWeightGradient<Bfloat16, true>(task, gpu)
                    : LaunchWeightGradient<Bfloat16, false>(task, gpu);
  }
}

}  // namespace paddle_moe
