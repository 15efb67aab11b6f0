// The portable GEMM's sizes, and what its code assumes about them.
#pragma once

#include "kernels/cuda/epilogues.cuh"

namespace paddle_moe::portable {

using namespace cuda;

constexpr int kThreads = 128;
constexpr int kTileSize = 128;  // A block's rows and columns of the output.
constexpr int kWarpTile = 64;   // A warp's.
static_assert(kTileSize == 2 * kWarpTile && kThreads == 4 * kWarpSize, "the warps form a square");
static_assert(kTileSize == kStripeColumns, "epilogues take a tile as one stripe");

// A warp multiplies its rows in strips, which then pass through shared memory to the epilogue.
constexpr int kStripRows = 16;
constexpr int kNumStrips = kWarpTile / kStripRows;
constexpr int kStripStride = kTileSize + 4;  // Padded against bank conflicts.
static_assert(kStripRows == 16, "a strip is the M of one mma.sync");

// Blocks go down this many row tiles before the next column, so that those running together find
// both operands in L2.
constexpr int kBand = 8;

// The steps of a product that are in shared memory at once. Hopper has room for deeper ones, and so
// meets fewer barriers; sm_75 has only 64 KiB.
struct Pipeline {
  int stages;
  int depth_bytes;

  MOE_HOST_DEVICE static constexpr Pipeline For(int major_version) {
    return major_version == 9 ? Pipeline{3, 128} : Pipeline{major_version < 8 ? 3 : 4, 64};
  }
};

#ifdef __CUDA_ARCH__
constexpr Pipeline kPipeline = Pipeline::For(__CUDA_ARCH__ / 100);
#else
constexpr Pipeline kPipeline = Pipeline::For(0);  // The host asks at run time.
#endif
constexpr int kStages = kPipeline.stages;
static_assert(kStages >= 2, "one stage fills while another is multiplied");

template <typename T>
constexpr int kTileK = kPipeline.depth_bytes / sizeof(T);

constexpr int kMmaKBytes = 32;
static_assert(kPipeline.depth_bytes % kMmaKBytes == 0);

template <typename T>
constexpr int kMmaK = kMmaKBytes / sizeof(T);

}  // namespace paddle_moe::portable
