// One warpgroup's asynchronous product of a left operand in registers and a tile in shared memory.
#pragma once

#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

constexpr int kMostRightRows = 144;

// The operands are numbered alike for every width. A narrow product names only the first sums.
// clang-format off
#define MOE_FIRST_16 MOE_NAMES_10() "%10,%11,%12,%13,%14,%15"
#define MOE_FIRST_32 MOE_NAMES_10() MOE_NAMES_10(1) MOE_NAMES_10(2) "%30,%31"
#define MOE_FIRST_48 MOE_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define MOE_FIRST_64 MOE_FIRST_48 ",%48,%49," MOE_NAMES_10(5) "%60,%61,%62,%63"
#define MOE_FIRST_72 MOE_FIRST_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MOE_REGISTER_WGMMA(rows, count, type)                                                   \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %77, 0;\n"                                   \
               "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." #type "." #type             \
               " {" MOE_FIRST_##count "}, {%72, %73, %74, %75}, %76, add, 1, 1, 0; }"           \
               : MOE_SUMS_64(0), MOE_SUMS_4(64), MOE_SUMS_4(68)                                    \
               : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right), "r"(int{accumulate}))
#define MOE_REGISTER_WGMMA_IF(rows, count)                                                      \
  if constexpr (kRows == rows && std::is_same_v<T, __half>) MOE_REGISTER_WGMMA(rows, count, f16); \
  else if constexpr (kRows == rows) MOE_REGISTER_WGMMA(rows, count, bf16)
// clang-format on

// sums (+)= left[64, 16] @ right[kRows, 16]^T, where `right` is K-major.
template <typename T, int kRows>
MOE_INLINE void RegisterWgmma(float (&sums)[kMostRightRows / 2], uint4 left, uint64_t right,
                              bool accumulate) {
  MOE_REGISTER_WGMMA_IF(32, 16);
  MOE_REGISTER_WGMMA_IF(64, 32);
  MOE_REGISTER_WGMMA_IF(96, 48);
  MOE_REGISTER_WGMMA_IF(128, 64);
  MOE_REGISTER_WGMMA_IF(144, 72);
}

// Calls `body` with the fewest rows that the product above takes and that cover `rows`.
template <typename Body>
MOE_INLINE void WithRightRows(int rows, Body body) {
  if (rows <= 32) return body(std::integral_constant<int, 32>{});
  if (rows <= 64) return body(std::integral_constant<int, 64>{});
  if (rows <= 96) return body(std::integral_constant<int, 96>{});
  if (rows <= 128) return body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, kMostRightRows>{});
}

}  // namespace paddle_moe::sm90
