// Starting weights: one stretch of an endless uniform sequence, on the device of "Like".
#include "bindings/device.h"
#include "bindings/operator.h"
#include "kernels/random.h"

namespace paddle_moe {
namespace {

Shapes InferShapes(const Call& call) {
  const auto& shape = call.attribute<std::vector<int>>("shape");
  return {{shape.begin(), shape.end()}};
}

Dtypes InferDtypes(const Call&) { return {DataType::FLOAT32}; }

Tensors Forward(const Call& call) {
  const Device device("like", call.tensor("Like"));
  const Tensor values = device.Empty(InferShapes(call)[0], DataType::FLOAT32);
  device.Launch(FillUniform{call.attribute<int64_t>("seed"), call.attribute<int64_t>("first"),
                            call.attribute<float>("bound"), Data<float>(values), values.numel()});
  return {values};
}

const Operator kUniform{
    "uniform",
    {"Like"},
    {"shape: std::vector<int>", "seed: int64_t", "first: int64_t", "bound: float"},
    {"Values"},
    Forward,
    InferShapes,
    InferDtypes};
const bool kRegistered = Register<kUniform>();

}  // namespace
}  // namespace paddle_moe
