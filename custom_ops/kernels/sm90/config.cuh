// The Hopper GEMM's sizes, and what its code assumes about them.
#pragma once

#include "kernels/cuda/epilogues.cuh"

#define MOE_INLINE __device__ __forceinline__

namespace paddle_moe::sm90 {

using namespace cuda;

// Operands lie in shared memory as boxes, which are what one TMA load moves: 64 rows of 64
// elements, with the 16-byte chunks of each row swizzled.
constexpr int kElementBytes = 2;
constexpr int kBox = 64;
constexpr int kBoxRowBytes = kBox * kElementBytes;
constexpr int kBoxBytes = kBox * kBoxRowBytes;
constexpr int kChunkBytes = 16;
constexpr int kSwizzleRows = 8;  // The pattern repeats after these.
constexpr int kSwizzleAlignment = kSwizzleRows * kBoxRowBytes;
static_assert(kBoxRowBytes == 128, "tensor maps and wgmma descriptors name the 128-byte swizzle");
static_assert(kChunkBytes == kPackSize * kElementBytes, "a chunk is one pack");

// A block is one producer warpgroup and two consumer warpgroups. Blocks work in pairs, step for
// step, so that one multicast can bring the right operand to both.
constexpr int kWarpgroupWarps = 4;
constexpr int kConsumers = 2;
constexpr int kProducerWarps = kWarpgroupWarps;
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarpSize;
constexpr int kClusterSize = 2;
static_assert(kClusterSize == 2, "a block has one partner, whose rank differs in one bit");

// A tile of the output, and one step of its reduction. Each drain chooses one of the two widths.
constexpr int kTileM = kConsumers * kBox;
constexpr int kWideTileN = 256;
constexpr int kNarrowTileN = 128;
constexpr int kTileK = kBox;
constexpr int kWarpRows = kTileM / kConsumerWarps;
constexpr int kMmaK = 16;
static_assert(kBox == 64 && kWarpRows == 16, "wgmma takes 64 rows, and gives each warp 16");
static_assert(kWideTileN == 2 * kStripeColumns, "one stripe is staged while the other is held");
static_assert(kTileK % kMmaK == 0);

// Shared memory: the ring of stages, and a staging area for each consumer warp's results.
constexpr int kRingBytes = 192 * 1024;
constexpr int kWarpStagingBytes = kWarpRows * kStripeColumns * kElementBytes;
constexpr int kMaxSharedBytes = 227 * 1024;
static_assert(kRingBytes % kSwizzleAlignment == 0 && kWarpStagingBytes % kSwizzleAlignment == 0);

// Registers for each thread. The producer gives some of its own to the consumers. A ragged
// reduction has the busier producer, and only ever a light epilogue.
constexpr int kRegistersAtLaunch = 168;
constexpr int kVarlenMProducerRegisters = 56;
constexpr int kVarlenKProducerRegisters = 72;
constexpr int kFp8ProducerRegisters = 40;  // Its consumers hold partial sums as well.
static_assert(kRegistersAtLaunch == 64 * 1024 / kThreads / 8 * 8, "a block takes the whole file");

constexpr int ConsumerRegisters(int producer_registers) {
  return kRegistersAtLaunch + (kRegistersAtLaunch - producer_registers) / kConsumers;
}

// The order of tiles.
constexpr unsigned kMaxBand = 24;  // Row tiles whose operand stays in L2.
// So many groups can be sorted by length in the shared memory that is left.
constexpr int kOrderedGroups = 384, kFp8OrderedGroups = 32;

// The producer looks ahead in runs of this many steps, which outlast a read of global memory.
constexpr int kRunSteps = 4;
constexpr int kMailboxSlots = 8;        // For tickets that some producer warp has yet to read.
constexpr int kTicketCounters = 65536;  // One for each stream, and for each stream of a capture.

}  // namespace paddle_moe::sm90
