#include "kernels/common/integer.h"
#include "kernels/common/tensor_map.cuh"

namespace tk {

void encode_tensor_map(CUtensorMap& map, void* data, DType dtype, int64_t columns,
                       const MapDimension (&outer)[3], int box_rows, int box_planes) {
  const int element_bytes = size_of(dtype);
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(columns)}, byte_strides[3];
  for (int dim = 0; dim < 3; ++dim) {
    const auto [size, stride] = outer[dim];
    sizes[dim + 1] = stride == 0 ? 1 : size;
    byte_strides[dim] = stride == 0 ? kVectorBytes : stride * element_bytes;
  }
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kCacheLineBytes / element_bytes),
                            static_cast<cuuint32_t>(box_rows), static_cast<cuuint32_t>(box_planes),
                            1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  check(driver().encode_tensor_map(&map, type, 4, data, sizes, byte_strides, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor for TMA");
}

}  // namespace tk
