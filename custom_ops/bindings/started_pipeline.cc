#include "bindings/started_pipeline.h"

#include <map>
#include <mutex>

namespace paddle_moe {
namespace {

std::mutex mutex;
// Never freed, since the device is gone by then.
auto& waiting = *new std::map<int64_t, std::unique_ptr<StartedPipeline>>;

}  // namespace

int64_t KeepStartedPipeline(std::unique_ptr<StartedPipeline> started) {
  static int64_t last_key = 0;
  const std::lock_guard lock(mutex);
  waiting[++last_key] = std::move(started);
  return last_key;
}

std::unique_ptr<StartedPipeline> TakeStartedPipeline(int64_t key) {
  const std::lock_guard lock(mutex);
  auto entry = waiting.extract(key);
  return entry ? std::move(entry.mapped()) : nullptr;
}

}  // namespace paddle_moe
