// The 16-bit types on the CPU, which only stores them. Both round to the nearest, and ties to even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace paddle_moe::cpu {

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Drops the lowest bits. A carry into the exponent is right too.
inline uint32_t RoundOff(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value)
      : bits(std::isnan(value) ? 0x7fff : RoundOff(BitCast<uint32_t>(value), 16)) {}
  operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  static constexpr int kDropped = 13;
  static constexpr uint32_t kSign = 0x8000, kInfinity = 0x7c00, kSmallestNormal = 0x400;
  static constexpr uint32_t kExponentGap = (127 - 15) << 23;
  static constexpr float kSmallest = 0x1p-24f, kOverflow = 65520;

  uint16_t bits;

  Float16(float value) : bits(Magnitude(std::abs(value)) | (std::signbit(value) ? kSign : 0)) {}

  operator float() const {
    const uint32_t size = bits & ~kSign;
    const uint32_t gap = size >= kInfinity ? 2 * kExponentGap : kExponentGap;
    const float value =
        size < kSmallestNormal ? size * kSmallest : BitCast<float>((size << kDropped) + gap);
    return bits & kSign ? -value : value;
  }

 private:
  static uint32_t Magnitude(float size) {
    if (std::isnan(size)) return 0x7fff;
    if (size >= kOverflow) return kInfinity;
    if (size < kSmallestNormal * kSmallest) return std::lrint(size / kSmallest);
    return RoundOff(BitCast<uint32_t>(size) - kExponentGap, kDropped);
  }
};

}  // namespace paddle_moe::cpu
