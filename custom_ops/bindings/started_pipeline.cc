#include "bindings/started_pipeline.h"

#include <map>
#include <mutex>

namespace paddle_moe {
namespace {

// A tensor's memory. Paddle 2.6 shows an operator only its address, so it is looked up by that.
struct Carrier : phi::Allocation {
  static inline std::mutex mutex;
  static inline auto& living = *new std::map<const void*, Carrier*>;  // It outlasts them all.

  explicit Carrier(std::unique_ptr<StartedPipeline> given)
      : phi::Allocation(&byte, 1, phi::CPUPlace()), started(std::move(given)) {
    const std::lock_guard lock(mutex);
    living[&byte] = this;
  }

  ~Carrier() override {
    const std::lock_guard lock(mutex);
    living.erase(&byte);
  }

  uint8_t byte = 0;
  std::unique_ptr<StartedPipeline> started;
};

}  // namespace

Tensor AsTensor(std::unique_ptr<StartedPipeline> started) {
  const phi::DenseTensorMeta meta(DataType::UINT8, phi::make_ddim({1}));
  const auto carrier = std::make_shared<Carrier>(std::move(started));
  return Tensor(std::make_shared<phi::DenseTensor>(carrier, meta));
}

std::unique_ptr<StartedPipeline> TakeStartedPipeline(const Tensor& tensor) {
  const std::lock_guard lock(Carrier::mutex);
  const auto found = Carrier::living.find(tensor.data());
  Require(found != Carrier::living.end() && found->second->started,
          "this dispatch has been finished already");
  return std::move(found->second->started);
}

}  // namespace paddle_moe
