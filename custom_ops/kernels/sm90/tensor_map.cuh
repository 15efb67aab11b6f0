// Descriptions of global memory for the copy engine (TMA), which reads what lies outside as zeros.
#pragma once

#include <cudaTypedefs.h>

#include "kernels/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

constexpr uint64_t kElementBytes = 2;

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

inline CUtensorMap EncodeMap(uintptr_t data, const cuuint64_t (&sizes)[3],
                             const cuuint64_t (&strides)[2], cuuint32_t box_rows) {
  static const auto encode = FindEncoder();
  const cuuint32_t box[] = {kBox, box_rows, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, reinterpret_cast<void*>(data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("paddle_moe: cuTensorMapEncodeTiled failed with CUDA driver error " +
                             std::to_string(status));
  }
  return map;
}

// `count` matrices, read a box at a time from {column, row, matrix}.
inline CUtensorMap MapMatrices(const void* data, uint64_t count, uint64_t rows, uint64_t columns) {
  const uint64_t stride = columns * kElementBytes;
  return EncodeMap(reinterpret_cast<uintptr_t>(data), {columns, rows, count},
                   {stride, rows * stride}, kBox);
}

// One matrix, read `kRows` rows at a time, of which only the first few may count. Both of its outer
// axes step by one row. The inner one ends after kRows, so starting that late clips the rest.
template <int kRows>
struct ClippedRows {
  static CUtensorMap Map(const Rows& rows, uint64_t num_rows) {
    const uint64_t width = rows.width, stride = width * kElementBytes;
    return EncodeMap(reinterpret_cast<uintptr_t>(rows.data) - kRows * stride,
                     {width, kRows, num_rows + 1}, {stride, stride}, kRows);
  }

  MOE_INLINE static int3 At(int column, int first_row, int count) {
    return {column, kRows - count, first_row + count};
  }
};

}  // namespace paddle_moe::sm90
