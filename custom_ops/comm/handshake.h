// Before rows travel, each rank tells all others what it is about to do, in a message whose size
// never varies. So ranks that disagree all raise the same error, and none is left waiting.
#pragma once

#include <string_view>
#include <vector>

#include "comm/transport.h"
#include "kernels/pipeline.h"

namespace paddle_moe {

struct Header {
  static constexpr int32_t kNone = -1;

  explicit Header(std::string_view what);
  Header() = default;

  // All ranks must agree on these.
  char step[48] = {};     // As an error names it.
  int32_t layer = kNone;  // Layers are numbered in the order in which they were built.
  int32_t call = kNone;   // In a backward pass, the forward call that it belongs to.
  int32_t width = kNone;
  DataType dtype = DataType::UNDEFINED;
  int32_t top_k = kNone;
  int32_t num_experts = kNone;
  int32_t d_hidden = kNone;
  int32_t in_fp8 = false;
  uint32_t placement = 0;  // A digest of the table.

  // These are the sender's own.
  int32_t serial = 0;  // Counts its headers. Rank 0's names the call.
  int32_t wants_gradient = false;
  int32_t wants_x_gradient = false;
  int32_t depth = 0;                  // Of its experts' backward graph.
  int32_t is_pipelined = false;       // A traced program's dispatch is not.
  int32_t is_phased = false;          // Its tokens need not all travel at once.
  Traffic traffic = {};               // To the receiver.
  int32_t cells[kCellsPerRank] = {};  // If it is pipelined, those tokens by cell.
};

// Of every expert's rank, and then every expert's local id.
inline uint32_t DigestOf(const std::vector<int>& placement) {
  return std::accumulate(placement.begin(), placement.end(), 0u,
                         [](uint32_t digest, int entry) { return digest * 1000003u + entry; });
}

struct Headers {
  std::vector<Header> sent, received;  // By peer.

  int32_t call() const { return received.front().serial; }
  int32_t Most(int32_t Header::* field) const;
  // Only some of the ranks are pipelined. Those then start again without, so all shake hands anew.
  bool AreMixed() const;
};

// The headers on the device, where a kernel may fill in their traffic before they leave.
class Handshake {
 public:
  Handshake(Transport& transport, const Header& own);
  Handshake(Transport& transport, const Tensor& headers)
      : transport_(transport), headers_(headers) {}

  const Tensor& headers() const { return headers_; }
  Traffic* first_traffic() const { return &Data<Header>(headers_)->traffic; }

  const Handshake& Start() const;
  // Waits for the device, and raises ValueError if the ranks disagree.
  Headers Finish() const;

 private:
  Transport& transport_;
  Tensor headers_;  // One for each peer, then one from each.
};

inline Headers ShakeHands(Transport& transport, const Header& own) {
  if (transport.size() == 1) return {{own}, {own}};
  return Handshake(transport, own).Start().Finish();
}

}  // namespace paddle_moe
