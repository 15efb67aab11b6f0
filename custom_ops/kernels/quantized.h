// Quantised weights: how they are stored, and what they are worth. State dicts and exported models
// hold these bytes, so none of this can ever change.
//
// A matrix is cut into tiles of 64 outputs by 64 inputs, stored as [experts, output tiles, input
// tiles, bytes of a tile]. A tile is its codes and then its scales. A weight is a code times a
// scale.
//
// The codes lie in the order in which every tensor core from sm_75 on takes its left operand, so a
// warp expands them where they land. A strip is 16 outputs. Of each strip, lane 4 * g + t has
// outputs g and g + 8, and of every 8 inputs, 2 * t and 2 * t + 1.
#pragma once

#include <cstring>

#include "kernels/task.h"

namespace paddle_moe {

enum class WeightFormat {
  kPlain,  // Not quantised.
  kFp8,    // E4M3, and a float32 scale for each strip of a tile.
  kInt8,   // Two's complement, and a bfloat16 scale for each output of a tile.
  kInt4,   // Likewise.
  kMxfp4,  // E2M1, and an E8M0 scale for each output and 32 inputs.
};

constexpr int kCodeTile = 64;
constexpr int kStripOutputs = 16;
constexpr int kTileStrips = kCodeTile / kStripOutputs;

MOE_HOST_DEVICE constexpr int CodeBits(WeightFormat format) {
  return format == WeightFormat::kInt4 || format == WeightFormat::kMxfp4 ? 4 : 8;
}

MOE_HOST_DEVICE constexpr int CodeBytes(WeightFormat format) {
  return kCodeTile * kCodeTile * CodeBits(format) / 8;
}

// Scales come in 32-bit words, [g, strip]. FP8 has the same for every g, and stores it once.
MOE_HOST_DEVICE constexpr int ScaleOffset(WeightFormat format, int g, int strip) {
  return CodeBytes(format) + 4 * ((format == WeightFormat::kFp8 ? 0 : g * kTileStrips) + strip);
}

MOE_HOST_DEVICE constexpr int TileBytes(WeightFormat format) {
  return ScaleOffset(format, 7, kTileStrips);
}

// One expert's tiles after another's.
struct QuantizedMatrices {
  const void* data;
  WeightFormat format;
  int32_t inputs;
  int32_t outputs;

  MOE_HOST_DEVICE int32_t InputTiles() const { return static_cast<uint32_t>(inputs) / kCodeTile; }
  MOE_HOST_DEVICE int32_t OutputTiles() const { return static_cast<uint32_t>(outputs) / kCodeTile; }

  // The first of the tiles that make these 64 outputs. The others follow it.
  MOE_HOST_DEVICE const uint8_t* Tiles(int64_t expert, int output_tile) const {
    const int64_t before = (expert * OutputTiles() + output_tile) * InputTiles();
    return static_cast<const uint8_t*>(data) + before * TileBytes(format);
  }
};

MOE_HOST_DEVICE float FloatOfBits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A sign, an exponent and a mantissa, with subnormal numbers and with no infinity or NaN.
template <int kExponentBits, int kMantissaBits>
MOE_HOST_DEVICE float SmallFloat(uint32_t code) {
  constexpr int kSignBit = kExponentBits + kMantissaBits, kBias = (1 << (kExponentBits - 1)) - 1;
  const uint32_t size = code % (1 << kSignBit);
  const float value = size >> kMantissaBits
                          ? FloatOfBits((size << (23 - kMantissaBits)) + ((127 - kBias) << 23))
                          : size * (1.0f / (1 << (kBias - 1 + kMantissaBits)));
  return code >> kSignBit ? -value : value;
}

// The definition of each format: the weight that joins an input and an output of a tile.
template <WeightFormat kFormat, typename Real = float>
MOE_HOST_DEVICE Real WeightOf(const uint8_t* tile, uint32_t output, uint32_t input) {
  constexpr int kBits = CodeBits(kFormat), kPairs = 16 / kBits;  // In a word.
  const uint32_t strip = output / 16, lower = output / 8 % 2, g = output % 8;
  const uint32_t lane = 4 * g + input / 2 % 4, pair = input / 8 * 2 + lower;
  // A lane's words come in fours. Each has its pairs' first codes in its low half.
  const uint32_t word = pair / kPairs, vector = strip * (kBits / 4) + word / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(tile);
  const uint32_t shift = input % 2 * 16 + pair % kPairs * kBits;
  const uint32_t code = (words[(vector * 32 + lane) * 4 + word % 4] >> shift) % (1 << kBits);
  const uint32_t scales = words[ScaleOffset(kFormat, g, strip) / 4];

  if constexpr (kFormat == WeightFormat::kFp8) {
    return Real{SmallFloat<4, 3>(code)} * FloatOfBits(scales);
  } else if constexpr (kFormat == WeightFormat::kMxfp4) {
    const uint32_t power = scales >> (lower * 16 + input / 32 * 8) & 0xff;
    return SmallFloat<2, 1>(code) * FloatOfBits(power << 23);
  } else {
    constexpr int kSign = 1 << (kBits - 1);
    return (static_cast<int>(code ^ kSign) - kSign) * FloatOfBits(scales >> (lower * 16) << 16);
  }
}

template <WeightFormat kFormat>
struct FormatConstant {
  static constexpr WeightFormat value = kFormat;
};

// Calls `body` with a quantised format as a constant.
template <typename Body>
void WithFormat(WeightFormat format, Body body) {
  switch (format) {
    case WeightFormat::kFp8: return body(FormatConstant<WeightFormat::kFp8>{});
    case WeightFormat::kInt8: return body(FormatConstant<WeightFormat::kInt8>{});
    case WeightFormat::kInt4: return body(FormatConstant<WeightFormat::kInt4>{});
    case WeightFormat::kMxfp4: return body(FormatConstant<WeightFormat::kMxfp4>{});
    case WeightFormat::kPlain: return;
  }
}

// Writes out the matrices of the groups that have rows.
struct ExpandWeights {
  DType dtype;
  Groups groups;
  QuantizedMatrices matrices;
  void* output;  // [groups, inputs, outputs]
};

void Run(const ExpandWeights&, const Gpu&);

}  // namespace paddle_moe
