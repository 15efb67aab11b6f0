// The drain that adds weight gradients to float32 sums, by TMA reductions from the staging. L2 does
// the adding, so no thread waits for a read. Each element gets one addend, so results repeat.
#pragma once

#include "kernels/sm90/drain.cuh"
#include "kernels/sm90/tensor_map.cuh"

namespace paddle_moe::sm90 {

// A tile leaves in four pieces, each of which fills the staging. Two go at once, and two wait in
// registers for rounds of the next tile. A warp sends two boxes of a piece, side by side in the
// output. If the tile is transposed, all four warps of the warpgroup have written to them.
template <bool kTransposed>
class TmaAddDrain {
  static constexpr int kBoxColumns = kBoxRowBytes / sizeof(float);
  static constexpr int kWarpBoxBytes = kWarpRows * kBoxRowBytes;
  static constexpr int kPieceColumns = 2 * kBoxColumns;
  static constexpr int kPieceSums = kPieceColumns / 2;
  static constexpr int kPieces = kWideTileN / kPieceColumns;
  static constexpr int kHeldPieces = 2, kFirstHeld = kPieces - kHeldPieces;
  static_assert(kWarpStagingBytes == 2 * kWarpBoxBytes);
  static_assert(kPieceColumns == kBox, "a warpgroup's piece is square, so its transpose fits too");

 public:
  static constexpr int kTileN = kWideTileN;
  static constexpr int kRounds = 1 + kHeldPieces;  // In the first, the staging is still being read.
  struct Inputs {};

  MOE_INLINE TmaAddDrain(const TmaOutput<float>& output, const Destination&, uint32_t staging,
                         int warp)
      : map_(output.map), staging_(staging + warp * kWarpStagingBytes), warp_(warp) {}

  // The staging must outlive the copies.
  MOE_INLINE ~TmaAddDrain() { TmaStoreWait(); }

  MOE_INLINE void Expect(const Tile& tile) {
    const int row = tile.row + FirstRow();
    next_origin_ = kTransposed ? int3{row, tile.column + Member() * kWarpRows, tile.group}
                               : int3{tile.column, row, tile.group};
  }

  MOE_INLINE bool IsBusy() const { return rounds_left_ > 0; }

  MOE_INLINE void Accept(const float (&sums)[kTileN / 2], const Tile& tile) {
    origin_ = next_origin_;
    rounds_left_ = FirstRow() < tile.rows ? kRounds : 0;
    if (IsBusy()) {
#pragma unroll
      for (int piece = 0; piece < kFirstHeld; ++piece) Send(piece, sums + piece * kPieceSums);
    }
#pragma unroll
    for (int i = 0; i < kHeldPieces * kPieceSums; ++i) held_[i] = sums[kFirstHeld * kPieceSums + i];
  }

  MOE_INLINE Inputs FetchNext() const { return {}; }
  MOE_INLINE void Advance() {
    --rounds_left_;
#pragma unroll
    for (int i = 0; i < kHeldPieces; ++i) {  // Registers can only be named by constants.
      if (rounds_left_ == kHeldPieces - 1 - i) Send(kFirstHeld + i, held_ + i * kPieceSums);
    }
  }
  MOE_INLINE void Keep(Inputs) {}

 private:
  MOE_INLINE int Member() const { return warp_ % kWarpgroupWarps; }

  // Of the tile's rows that this warp sends.
  MOE_INLINE int FirstRow() const { return (kTransposed ? warp_ - Member() : warp_) * kWarpRows; }

  MOE_INLINE void Sync() const {
    kTransposed ? SyncWarpgroup(1 + warp_ / kWarpgroupWarps) : __syncwarp();
  }

  // Pieces are counted on into the next tile.
  MOE_INLINE int3 BoxAt(int piece, int box) const {
    int3 at = piece < kPieces ? origin_ : next_origin_;
    (kTransposed ? at.y : at.x) += piece % kPieces * kPieceColumns;
    at.x += box * kBoxColumns;
    return at;
  }

  MOE_INLINE static uint32_t OffsetInBox(int row, int column) {
    return row * kBoxRowBytes + Swizzle(row, column / 4) + column % 4 * sizeof(float);
  }

  // Sum i lies in octet i / 4 of the columns, in the upper or lower 8 rows (see Wgmma). The swizzle
  // is an exclusive or, so the same operation moves an address along its row.
  MOE_INLINE void Stage(const float* sums) const {
    // Neighbouring rows would meet in the same banks, so odd rows swap octets that are two apart.
    const bool swaps = Lane() / 4 % 2;
    const uint32_t first = staging_ + OffsetInBox(Lane() / 4, Lane() % 4 * 2 + 16 * swaps);
#pragma unroll
    for (int i = 0; i < kPieceSums; i += 2) {
      const int octet = i / 4, lower = i / 2 % 2, other = i ^ 8;
      const uint32_t to = (first ^ octet % 4 * 2 * kChunkBytes) + octet / 4 * kWarpBoxBytes +
                          lower * 8 * kBoxRowBytes;
      StoreShared(to, float2{swaps ? sums[other] : sums[i], swaps ? sums[other + 1] : sums[i + 1]});
    }
  }

  // Every 16 columns become the rows of one warp's boxes.
  MOE_INLINE void StageTransposed(const float* sums) const {
    const uint32_t first = staging_ - Member() * kWarpStagingBytes + Member() / 2 * kWarpBoxBytes +
                           OffsetInBox(Lane() % 4 * 2, Member() % 2 * kWarpRows + Lane() / 4);
#pragma unroll
    for (int i = 0; i < kPieceSums; ++i) {
      const int octet = i / 4, lower = i / 2 % 2, odd = i % 2;
      const uint32_t to = (first ^ (2 * lower + odd) * kChunkBytes) +
                          octet / 2 * kWarpStagingBytes + (octet % 2 * 8 + odd) * kBoxRowBytes;
      StoreShared(to, sums[i]);
    }
  }

  MOE_INLINE void Send(int piece, const float* sums) {
    // A reduction that misses L2 is slow. Fetching further ahead than one piece is slower too.
    if (ElectOneLane()) {
      TmaPrefetch(map_, BoxAt(piece + 1, 0));
      TmaPrefetch(map_, BoxAt(piece + 1, 1));
    }
    TmaStoreWait();
    Sync();
    kTransposed ? StageTransposed(sums) : Stage(sums);
    FenceAsyncProxy();
    Sync();
    if (ElectOneLane()) {
      TmaReduceAdd(map_, BoxAt(piece, 0), staging_);
      TmaReduceAdd(map_, BoxAt(piece, 1), staging_ + kWarpBoxBytes);
      TmaStoreCommit();
    }
  }

  const CUtensorMap& map_;
  uint32_t staging_;
  int warp_;  // Among both consumers' eight.
  float held_[kHeldPieces * kPieceSums] = {};
  int rounds_left_ = 0;
  // This warp's first box of the tile that is leaving, and of the tile that is being made.
  int3 origin_ = {}, next_origin_ = {};
};

}  // namespace paddle_moe::sm90
