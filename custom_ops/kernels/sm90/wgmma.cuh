// One warpgroup's asynchronous product of tiles in shared memory.
#pragma once

#include "kernels/sm90/ptx.cuh"

namespace paddle_moe::sm90 {

// Where a chunk lies within its row of a box.
MOE_INLINE uint32_t Swizzle(uint32_t row, uint32_t chunk) {
  return (chunk ^ row % kSwizzleRows) * kChunkBytes;
}

// Names a 16-deep slice of consecutive boxes. K-major boxes have the reduction along their rows.
template <bool kKMajor>
MOE_INLINE uint64_t Descriptor(uint32_t boxes, int slice) {
  constexpr uint64_t kToNextBox = kKMajor ? 1 : kBoxBytes >> 4;  // K-major ones do not use it.
  constexpr uint64_t kToNext8Rows = kSwizzleRows * kBoxRowBytes >> 4;
  constexpr uint64_t kSwizzle128 = 1;
  constexpr int kSliceBytes = kMmaK * (kKMajor ? kElementBytes : kBoxRowBytes);
  const uint32_t start = ((boxes & 0x3ffff) >> 4) + slice * (kSliceBytes >> 4);
  return kSwizzle128 << 62 | kToNext8Rows << 32 | (start + uint32_t{kToNextBox << 16});
}

MOE_INLINE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOE_INLINE void WgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
MOE_INLINE void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading the sums before the wait that precedes this.
template <int kCount>
MOE_INLINE void FenceAccumulators(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// clang-format off
#define MOE_NAMES_10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define MOE_NAMES_60 MOE_NAMES_10() MOE_NAMES_10(1) MOE_NAMES_10(2) MOE_NAMES_10(3) MOE_NAMES_10(4) MOE_NAMES_10(5)
#define MOE_NAMES_64 MOE_NAMES_60 "%60,%61,%62,%63"
#define MOE_NAMES_128 MOE_NAMES_60 MOE_NAMES_10(6) MOE_NAMES_10(7) MOE_NAMES_10(8) MOE_NAMES_10(9) \
    MOE_NAMES_10(10) MOE_NAMES_10(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define MOE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOE_SUMS_16(i) MOE_SUMS_4(i), MOE_SUMS_4(i + 4), MOE_SUMS_4(i + 8), MOE_SUMS_4(i + 12)
#define MOE_SUMS_64(i) MOE_SUMS_16(i), MOE_SUMS_16(i + 16), MOE_SUMS_16(i + 32), MOE_SUMS_16(i + 48)
#define MOE_SUMS_128(i) MOE_SUMS_64(i), MOE_SUMS_64(i + 64)
#define MOE_WGMMA(columns, type, count, a, b, add, a_transposed, b_transposed)                              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;\n"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." #type "." #type              \
               " {" MOE_NAMES_##count "}, %" #a ", %" #b ", add, 1, 1, %" #a_transposed ", %" #b_transposed "; }" \
               : MOE_SUMS_##count(0)                                                                \
               : "l"(left), "l"(right), "r"(int{accumulate}), "n"(int{!kLeftKMajor}), "n"(int{!kRightKMajor}))
// clang-format on

// sums (+)= left[64, 16] @ right[16, 2 * kCount]. Of each 8 columns, a thread has two neighbours
// in row lane / 4 and two in the row 8 below, within its warp's 16 rows.
template <typename T, bool kLeftKMajor, bool kRightKMajor, int kCount>
MOE_INLINE void Wgmma(float (&sums)[kCount], uint64_t left, uint64_t right, bool accumulate) {
  static_assert(sizeof(T) == kElementBytes && (kCount == 64 || kCount == 128));
  constexpr bool kHalf = std::is_same_v<T, __half>;
  if constexpr (kCount == 128 && kHalf) {
    MOE_WGMMA(256, f16, 128, 128, 129, 130, 131, 132);
  } else if constexpr (kCount == 128) {
    MOE_WGMMA(256, bf16, 128, 128, 129, 130, 131, 132);
  } else if constexpr (kHalf) {
    MOE_WGMMA(128, f16, 64, 64, 65, 66, 67, 68);
  } else {
    MOE_WGMMA(128, bf16, 64, 64, 65, 66, 67, 68);
  }
}

// The same for left[64, 32] @ right[32, 128] in E4M3, both K-major. It sums in about 14 bits.
MOE_INLINE void WgmmaFp8(float (&sums)[64], uint64_t left, uint64_t right, bool accumulate) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MOE_NAMES_64
      "}, %64, %65, add, 1, 1; }"
      : MOE_SUMS_64(0)
      : "l"(left), "l"(right), "r"(int{accumulate}));
}

}  // namespace paddle_moe::sm90
