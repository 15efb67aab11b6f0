// Turns a lane's codes of one strip into the tensor cores' left operand, two weights at a time.
// Each is what kernels/quantized.h defines, rounded to the 16-bit type T. With few rows it takes
// fewer instructions to multiply by the bare codes, and to scale the sums.
#pragma once

#include "kernels/cuda/pack.cuh"
#include "kernels/quantized.h"

namespace paddle_moe::cuda {

constexpr int kSliceDepth = 16;  // Of one tensor core instruction.
constexpr int kTileSlices = kCodeTile / kSliceDepth;

// Two 16-bit numbers in a register.
template <typename T>
struct Pair {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr int kMantissaBits = kIsHalf ? 10 : 7, kBias = kIsHalf ? 15 : 127;
  using Native = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  uint32_t bits;

  __device__ static constexpr uint32_t Twice(uint32_t half) { return half * 0x10001; }
  __device__ static constexpr uint32_t PowerOfTwo(int power) {
    return Twice((kBias + power) << kMantissaBits);
  }
  __device__ static Pair Of(float value) { return {RoundPair<T>(value, value)}; }
  __device__ static Pair Of(Native pair) { return {reinterpret_cast<const uint32_t&>(pair)}; }
  // From the bfloat16 in one half of a word.
  __device__ static Pair OfBfloat16(uint32_t word, int half) {
    if constexpr (kIsHalf) return Of(__uint_as_float(half ? word & 0xffff0000 : word << 16));
    return {__byte_perm(word, 0, half ? 0x3232 : 0x1010)};
  }

  __device__ Native native() const { return reinterpret_cast<const Native&>(bits); }
  __device__ Pair operator-(Pair other) const { return Of(__hsub2(native(), other.native())); }
  __device__ Pair operator*(Pair other) const { return Of(__hmul2(native(), other.native())); }
  __device__ Pair TimesPlus(Pair factor, Pair addend) const {
#if __CUDA_ARCH__ >= 800
    return Of(__hfma2(native(), factor.native(), addend.native()));
#else
    if constexpr (kIsHalf) return Of(__hfma2(native(), factor.native(), addend.native()));
    __trap();  // No kernel multiplies bfloat16 on these tensor cores.
#endif
  }
};

// (word & mask) ^ flips. The compiler would spend an instruction on each constant.
__device__ __forceinline__ uint32_t MaskAndFlip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

template <typename T, WeightFormat kFormat>
struct CodeStrip {
  static constexpr int kBits = CodeBits(kFormat);
  static constexpr int kVectors = kBits / 4;
  // The sums must be multiplied by this. It leaves room in a scale for a power of two.
  static constexpr float kSumFactor =
      kFormat == WeightFormat::kMxfp4 && !Pair<T>::kIsHalf ? 0x1p14 : 1;

  uint4 codes[kVectors];
  uint32_t scales;

  // Where this lane's part lies in a tile.
  __device__ static int VectorOffset(int strip, int vector) {
    return ((strip * kVectors + vector) * kWarpSize + Lane()) * sizeof(uint4);
  }
  __device__ static int ScalesOffset(int strip) { return ScaleOffset(kFormat, Lane() / 4, strip); }

  // 16 outputs by 16 inputs. The slice must be a constant.
  __device__ __forceinline__ uint4 Fragment(int slice) const {
    return {Weights(4 * slice).bits, Weights(4 * slice + 1).bits, Weights(4 * slice + 2).bits,
            Weights(4 * slice + 3).bits};
  }

  // Bare codes are exact. Small floats lie at the bottom of T's range, too small by a power of two;
  // in bfloat16 the rows must make up half of that, or the products would leave float32's range.
  static constexpr bool kIsFloat = kFormat == WeightFormat::kFp8 || kFormat == WeightFormat::kMxfp4;
  static constexpr int kRowPower = kIsFloat && !Pair<T>::kIsHalf ? 64 : 0;
  static constexpr int kBareSumPower =
      kIsFloat ? Pair<T>::kBias - (kBits == 8 ? 7 : 1) - kRowPower : 0;
  static constexpr int kSlicesPerScale = kFormat == WeightFormat::kMxfp4 ? 2 : kTileSlices;

  __device__ __forceinline__ uint4 BareFragment(int slice) const {
    return {Codes(4 * slice).bits, Codes(4 * slice + 1).bits, Codes(4 * slice + 2).bits,
            Codes(4 * slice + 3).bits};
  }

  // Of the lane's upper or lower output.
  __device__ __forceinline__ float Scale(int slice, int lower) const {
    if constexpr (kFormat == WeightFormat::kFp8) return __uint_as_float(scales);
    if constexpr (!kIsFloat) return __uint_as_float(lower ? scales & 0xffff0000 : scales << 16);
    return __uint_as_float(__byte_perm(scales, 0, 0x4440 + 2 * lower + slice / 2) << 23);
  }

 private:
  using P = Pair<T>;
  static constexpr int kPairsInWord = 16 / kBits;

  __device__ __forceinline__ P Codes(int pair) const {
    const uint32_t word = reinterpret_cast<const uint32_t*>(codes)[pair / kPairsInWord];
    const int shift = pair % kPairsInWord * kBits;
    if constexpr (kFormat == WeightFormat::kFp8)
      return E4m3(word, shift / 8);
    else if constexpr (kFormat == WeightFormat::kMxfp4)
      return E2m1(word >> (shift / 8 * 8), shift % 8);
    else
      return Integers(word >> shift);
  }

  __device__ __forceinline__ P Weights(int pair) const {
    const P bare = Codes(pair);
    const int lower = pair % 2;
    if constexpr (kFormat == WeightFormat::kFp8) {
      // The scale comes in two terms: rounding it would push a whole block's weights the same way.
      const float scale = __uint_as_float(scales) * __uint_as_float((127 + P::kBias - 7) << 23);
      const P high = P::Of(scale), low = P::Of(scale - float(high.native().x));
      return bare.TimesPlus(high, bare * low);
    } else if constexpr (kFormat == WeightFormat::kMxfp4) {
      const P scale = P::OfBfloat16((scales >> (pair / 8 * 8) & P::Twice(0xff)) << 7, lower);
      if constexpr (P::kIsHalf) return bare * P{P::PowerOfTwo(14)} * scale;
      return bare * (scale * P{P::PowerOfTwo(P::kBias - 15)});
    } else {
      return bare * P::OfBfloat16(scales, lower);
    }
  }

  // From the low bits of each half. In a number whose last place is worth 1, they count as such.
  __device__ __forceinline__ static P Integers(uint32_t word) {
    constexpr uint32_t kBase = P::PowerOfTwo(P::kMantissaBits), kSign = P::Twice(1 << (kBits - 1));
    if constexpr (kBits <= P::kMantissaBits) {
      return P{MaskAndFlip(word, P::Twice((1 << kBits) - 1), kBase | kSign)} - P{kBase | kSign};
    } else {  // The sign falls into the exponent, where it doubles the 128 that is taken away.
      return P{MaskAndFlip(word, P::Twice(0x7f), kBase)} - P{MaskAndFlip(word, kSign, kBase)};
    }
  }

  // A small float's exponent and mantissa, put where T has its own, are too small by a power of
  // two. That holds for subnormal numbers too.
  __device__ __forceinline__ static P E2m1(uint32_t word, int at) {
    constexpr int kSizeAt = P::kMantissaBits - 1, kSignAt = 12;
    const uint32_t codes = word & P::Twice(0xf << at);
    const uint32_t size = codes << (kSizeAt - at), sign = codes << (kSignAt - at);
    // In bfloat16 the two copies do not overlap, so one multiplication makes both.
    const uint32_t both = P::kIsHalf ? size | sign : size + sign;
    return {both & P::Twice(0x8000 | 7 << kSizeAt)};
  }

  // From one byte of each half.
  __device__ __forceinline__ static P E4m3(uint32_t word, int byte) {
    constexpr int kSizeAt = P::kMantissaBits - 3;
    uint32_t extended;  // Each by its sign.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(byte ? 0xb391 : 0xa280));
    return {extended << kSizeAt & P::Twice(0x8000 | 0x7f << kSizeAt)};
  }
};

}  // namespace paddle_moe::cuda
