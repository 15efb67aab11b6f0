// Starting weights: one stretch of an endless uniform sequence, on the device of `like`.
#include "bindings/device.h"
#include "bindings/inference.h"
#include "kernels/random.h"

namespace paddle_moe {
namespace {

struct Uniform {
  static Shapes InferShapes(const Shape& /*like*/, const std::vector<int>& shape, int64_t, int64_t,
                            float) {
    return {{shape.begin(), shape.end()}};
  }

  static Dtypes InferDtypes(DataType /*like*/) { return {DataType::FLOAT32}; }

  static Tensors Forward(const Tensor& like, const std::vector<int>& shape, int64_t seed,
                         int64_t first, float bound) {
    const Device device("like", like);
    const Tensor values = device.Empty({shape.begin(), shape.end()}, DataType::FLOAT32);
    device.Launch(FillUniform{seed, first, bound, Data<float>(values), values.numel()});
    return {values};
  }
};

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_uniform)
    .Inputs({"Like"})
    .Attrs({"shape: std::vector<int>", "seed: int64_t", "first: int64_t", "bound: float"})
    .Outputs({"Values"})
    .MOE_SET_FUNCTIONS(Uniform, /*num_outputs=*/1);
