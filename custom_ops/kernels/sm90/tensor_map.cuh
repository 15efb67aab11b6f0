// Descriptions of global memory for TMA, which reads what lies outside them as zeros and does not
// write it.
#pragma once

#include <cudaTypedefs.h>

#include "kernels/sm90/ptx.cuh"

namespace paddle_moe::sm90 {

// Found through the runtime, so that the library loads on a machine without the driver.
inline PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0));
#else
  Check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, 0));
#endif
  if (!function) throw std::runtime_error("paddle_moe: the Hopper kernels need a CUDA 12 driver");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// T is float or any 16-bit type.
template <typename T>
CUtensorMap EncodeMap(const void* data, const cuuint64_t (&sizes)[3],
                      const cuuint64_t (&strides)[2], cuuint32_t box_rows) {
  static const auto encode = FindEncoder();
  const cuuint32_t box[] = {kBoxRowBytes / sizeof(T), box_rows, 1}, steps[] = {1, 1, 1};
  const auto type =
      std::is_same_v<T, float> ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("paddle_moe: cuTensorMapEncodeTiled failed with CUDA driver error " +
                             std::to_string(status));
  }
  return map;
}

// `count` matrices, a box at a time at {column, row, matrix}.
template <typename T = uint16_t>
CUtensorMap MapMatrices(const void* data, uint64_t count, uint64_t rows, uint64_t columns,
                        uint32_t box_rows = kBox) {
  const uint64_t stride = columns * sizeof(T);
  return EncodeMap<T>(data, {columns, rows, count}, {stride, rows * stride}, box_rows);
}

// A matrix seen through a sliding window, read from {column, row in the window, its first row}.
// Both outer axes step by one row, so one map clips at any group's edge.
inline CUtensorMap MapWindows(const Rows& rows, uint64_t count, uint64_t window,
                              uint32_t box_rows) {
  const uint64_t columns = rows.width, stride = columns * kElementBytes;
  return EncodeMap<uint16_t>(rows.data, {columns, window, count + 1}, {stride, stride}, box_rows);
}

// Takes the place of an epilogue where TMA writes the output, which is one matrix for each group.
template <typename T>
struct TmaOutput {
  using Value = T;
  static constexpr int kParts = 1;

  CUtensorMap map;  // In boxes of kWarpRows rows.
};

// The same for one matrix that holds every group's rows.
template <typename T>
struct TmaRowOutput : TmaOutput<T> {
  Matrix<T> matrix;
};

}  // namespace paddle_moe::sm90
