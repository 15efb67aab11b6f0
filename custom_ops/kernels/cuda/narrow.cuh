// What the kernels of LoRA's narrow products share.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/narrow.h"
#include "kernels/portable/mma.cuh"

namespace paddle_moe::narrow {

using namespace cuda;
using portable::Ldmatrix;
using portable::Side;

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize, kStages = 3;
constexpr int kFragment = 16;

// 16 x 16 of a product, in one warp's registers.
template <typename T>
struct Square {
  float4 halves[2] = {};

  __device__ void Add(uint4 left, uint4 right) {
    portable::Mma<T>(halves[0], left, {right.x, right.y});
    portable::Mma<T>(halves[1], left, {right.z, right.w});
  }

  __device__ void Store(float* corner, int64_t stride) const {
    float* to = corner + Lane() / 4 * stride + Lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<float2*>(to + 8 * i) = {halves[i].x, halves[i].y};
      *reinterpret_cast<float2*>(to + 8 * i + 8 * stride) = {halves[i].z, halves[i].w};
    }
  }
};

// Part of a row-major matrix, in shared memory.
template <typename T, int kHeight, int kWidth>
struct Box {
  static constexpr int kStride = kWidth + kPackSize;  // Padded against bank conflicts.
  static constexpr int kLanes = kWidth / kPackSize, kRowsPerPass = kThreads / kLanes;
  static_assert(kThreads % kLanes == 0 && kHeight % kRowsPerPass == 0);

  alignas(32) T at[kHeight][kStride];

  // 16 of `outer` by 16 of the reduction, which runs along the rows if `kKMajor`.
  template <Side kSide, bool kKMajor>
  __device__ uint4 Fragment(int outer, int depth) const {
    const int low = Lane() / 8 % 2 * 8, high = Lane() / 16 * 8, line = Lane() % 8;
    outer += kSide == Side::kLeft ? low : high, depth += kSide == Side::kLeft ? high : low;
    return Ldmatrix<!kKMajor>(kKMajor ? &at[outer + line][depth] : &at[depth + line][outer]);
  }

  // What lies from row `end` on, or past the matrix's width, is zero.
  __device__ void Fill(Rows matrix, int32_t first_row, int32_t end, int32_t first_column) {
    Fill(matrix, first_column,
         [&](int row) { return row < end - first_row ? matrix.Source(first_row + row) : -1; });
  }

  // `source_of(row)` names a row of the matrix, or -1 for zeros.
  template <typename SourceOf>
  __device__ void Fill(Rows matrix, int32_t first_column, SourceOf source_of) {
    const int row = threadIdx.x / kLanes, column = threadIdx.x % kLanes * kPackSize;
    int32_t sources[kHeight / kRowsPerPass];
#pragma unroll
    for (int i = 0; i < kHeight / kRowsPerPass; ++i) sources[i] = source_of(row + i * kRowsPerPass);
#pragma unroll
    for (int i = 0; i < kHeight / kRowsPerPass; ++i) {
      T* to = &at[row + i * kRowsPerPass][column];
      if (sources[i] < 0 || first_column + column >= matrix.width) {
        *reinterpret_cast<uint4*>(to) = {};
        continue;
      }
      const T* from = static_cast<const T*>(matrix.data) + int64_t{sources[i]} * matrix.width;
      __pipeline_memcpy_async(to, from + first_column + column, sizeof(uint4));
    }
  }
};

// Each group has room for one partial chunk of rows, so numbering them needs no table.
template <int kRows>
struct Chunks {
  Groups groups;

  int count() const { return groups.max_rows / kRows + groups.count; }
  __device__ int FirstOf(int group) const { return groups.Begin(group) / kRows + group; }
  __device__ int InUseOf(int group) const {
    return CeilDiv(groups.End(group) - groups.Begin(group), kRows);
  }

  struct Chunk {
    int32_t group, begin, end;  // It is empty if it is not in use.
  };

  __device__ Chunk operator[](int chunk) const {
    int group = 0;
    for (int end = groups.count; end - group > 1;) {
      const int middle = (group + end) / 2;
      (FirstOf(middle) <= chunk ? group : end) = middle;
    }
    const int place = chunk - FirstOf(group);
    if (place < 0 || place >= InUseOf(group)) return {};
    const int32_t begin = groups.Begin(group) + place * kRows;
    return {group, begin, begin + min(kRows, groups.End(group) - begin)};
  }
};

inline bool HasKernel(DType dtype, Groups groups, int32_t wide, int32_t rank, const Gpu& gpu) {
  return gpu.backend == GemmBackend::kAuto && groups.max_rows > 0 &&
         UsesWgmma(CurrentDevice(), dtype, {wide, rank});
}

template <typename Body>
void WithHalf(DType dtype, Body body) {
  dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace paddle_moe::narrow
