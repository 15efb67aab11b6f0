// How a finished tile leaves a consumer's registers.
//
// `Expect` names a tile as its product begins. `Accept` takes its sums, which frees the
// accumulators. The drain then sends the tile on in batches, while the tensor cores work on the
// next one. Each round of
//   inputs = FetchNext();  Advance();  Keep(inputs);
// finishes one batch, while the reads for the one after are in flight.
#pragma once

#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

struct Destination {
  int32_t columns;         // Of one part, before any transposition.
  int32_t rows_per_group;  // In the output; 0 where a tile's rows are already the output's.
};

// Of a 16-bit tile's two stripes, one goes to the warp's staging in shared memory, and the other
// waits its turn in registers.
template <typename T>
struct HeldStripe {
  static constexpr int kSums = kStripeColumns / 2;
  static constexpr int kSquares = kStripeColumns / kWarpRows;
  uint32_t pairs[kSums / 2] = {};

  MOE_INLINE void Round(const float* sums) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) pairs[i] = RoundPair<T>(sums[2 * i], sums[2 * i + 1]);
  }

  // `address(square)` is that of this lane's 16 bytes of the given 16 x 16 square.
  template <bool kTransposed, typename Address>
  MOE_INLINE void Store(Address address) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) Stmatrix<kTransposed>(address(i), pairs + 4 * i);
  }
};

}  // namespace paddle_moe::sm90
