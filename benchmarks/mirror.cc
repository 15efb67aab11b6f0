// A transport for one real rank, whose peers are its mirror images: each sends it what it sends
// them. The results are those of a layer in which every rank holds this rank's weights.
#include "comm/transport.h"
#include "paced_copy.h"

namespace {

using paddle_moe::Device;
using paddle_moe::Tensor;
using paddle_moe::Transport;

int num_ranks;
float gigabytes_per_second;

class Mirror : public Transport {
 public:
  explicit Mirror(const Device& device) : Transport(device, 0, num_ranks) {}

  void AllReduce(const Tensor&, const Tensor&) override {
    throw std::logic_error("the simulated link carries no sums");
  }

 private:
  void Exchange(const Messages& sends, const Messages& receives) override {
    PacedCopies all{.bytes_per_nanosecond = gigabytes_per_second};
    for (int peer = 0; peer < size(); ++peer) {
      for (size_t i = 0; i < sends[peer].size(); ++i) {
        if (all.count == all.kMost) Start(all, device().stream()), all.count = 0;
        const auto [from, bytes] = sends[peer][i];
        all.copies[all.count++] = {from, receives[peer].at(i).data, bytes};
      }
    }
    if (all.count > 0) Start(all, device().stream());
  }
};

}  // namespace

extern "C" void SetLink(int ranks, float speed) { num_ranks = ranks, gigabytes_per_second = speed; }
extern "C" Transport* OpenMirror(const Device& device) { return new Mirror(device); }
