// Rounding packs of bfloat16 to E4M3, as kernels/fp8.h defines it.
#pragma once

#include <cuda_fp8.h>

#include "kernels/fp8.h"
#include "kernels/sm90/config.cuh"

namespace paddle_moe::sm90 {

using Bfloat16 = __nv_bfloat16;
constexpr int kLanesPerBlock = kFp8Block / kPackSize;

// Of the even elements and of the odd ones. A NaN counts as the largest.
MOE_INLINE __nv_bfloat162 LargestPair(const Pack<Bfloat16>& pack) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(pack.vectors);
  return __hmax2_nan(__hmax2_nan(__habs2(pairs[0]), __habs2(pairs[1])),
                     __hmax2_nan(__habs2(pairs[2]), __habs2(pairs[3])));
}

// For each half of a pair of magnitudes, over each run of `kLanes` lanes. The whole warp must call
// it.
template <int kLanes>
MOE_INLINE uint2 ScalesOfPair(__nv_bfloat162 both) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    both = __hmax2_nan(both, __shfl_xor_sync(kAllLanes, both, step));
  }
  const uint32_t bits = reinterpret_cast<const uint32_t&>(both);
  return {ScaleFor(bits << 16), ScaleFor(bits & 0xffff0000)};
}

// The same for two packs at once.
template <int kLanes>
MOE_INLINE uint2 ScalesFor(__nv_bfloat162 first, __nv_bfloat162 second) {
  return ScalesOfPair<kLanes>(
      __hmax2_nan(__lows2bfloat162(first, second), __highs2bfloat162(first, second)));
}

MOE_INLINE float PowerOfTwo(uint32_t exponent_field) {
  return __uint_as_float(exponent_field << 23);
}

MOE_INLINE Floats Divide(const Pack<Bfloat16>& pack, uint32_t scale) {
  const float inverse = PowerOfTwo(InverseOf(scale));
  Floats floats = Widen(pack);
#pragma unroll
  for (float& value : floats.at) value *= inverse;
  return floats;
}

MOE_INLINE uint2 RoundToFp8(const Floats& floats) {
  const float* at = floats.at;
  return {__nv_fp8x4_e4m3(float4{at[0], at[1], at[2], at[3]}).__x,
          __nv_fp8x4_e4m3(float4{at[4], at[5], at[6], at[7]}).__x};
}

MOE_INLINE float4 WidenFp8(uint32_t word) {
  __nv_fp8x4_e4m3 four;
  four.__x = word;
  return static_cast<float4>(four);
}

// Writes rows with a scale for each 1 x 128, which 16 neighbouring lanes hold.
struct Fp8Writer {
  Matrix<uint8_t> values, scales;

  explicit Fp8Writer(const Fp8Matrix& matrix)
      : values(matrix.values, matrix.pitch), scales(matrix.scales, matrix.scale_pitch) {}

  // Packs go in twos, which share their shuffles. The whole warp must call it.
  template <int kCount>
  MOE_INLINE void Store(const Site<true> (&sites)[kCount],
                        const Pack<Bfloat16> (&packs)[kCount]) const {
    static_assert(kCount % 2 == 0);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint2 two = ScalesFor<kLanesPerBlock>(LargestPair(packs[i]), LargestPair(packs[i + 1]));
      Store(sites[i], packs[i], two.x);
      Store(sites[i + 1], packs[i + 1], two.y);
    }
  }

 private:
  MOE_INLINE void Store(const Site<true>& site, const Pack<Bfloat16>& pack, uint32_t scale) const {
    const uint2 rounded = RoundToFp8(Divide(pack, scale));
    asm volatile(
        "{ .reg .pred p, first; setp.gt.s32 p, %5, 0; setp.eq.and.b32 first, %6, 0, p;\n"
        "@p st.global.v2.b32 [%0], {%1, %2};\n"
        "@first st.global.b8 [%3], %4; }" ::"l"(values.At(site.row, site.column)),
        "r"(rounded.x), "r"(rounded.y),
        "l"(scales.At(site.row, static_cast<uint32_t>(site.column) / kFp8Block)), "r"(scale),
        "r"(site.count), "r"(Lane() % kLanesPerBlock));
  }
};

}  // namespace paddle_moe::sm90
