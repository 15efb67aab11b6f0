#include "comm/handshake.h"

namespace paddle_moe {
namespace {

std::string Activity(const Header& header) {
  const std::string step = header.step;
  return header.layer == Header::kNone ? step : step + " of layer " + std::to_string(header.layer);
}

void RequireAgreement(const Header& first, const Header& other, int rank) {
  Require(Activity(first) == Activity(other),
          "the ranks of a group are out of step: its rank 0 is in ", Activity(first),
          ", and its rank ", rank, " in ", Activity(other),
          ". All must build their layers in one order, and make the same calls in the same order, "
          "forward and backward");
  Require(first.call == other.call, "rank 0 and rank ", rank, " of a group are in ",
          Activity(first), " for different calls of it");
  const auto require_same = [&](const char* name, auto field) {
    Require(first.*field == other.*field, "in ", Activity(first), ", ", name, " is ", first.*field,
            " on rank 0 of the group, but ", other.*field, " on rank ", rank);
  };
  require_same("num_experts", &Header::num_experts);
  require_same("the width of a row", &Header::width);
  require_same("d_hidden", &Header::d_hidden);
  require_same("top_k", &Header::top_k);
  require_same("the type", &Header::dtype);
  require_same("precision == 'fp8'", &Header::in_fp8);
  require_same("the digest of the experts' placement", &Header::placement);
}

}  // namespace

Header::Header(std::string_view what) {
  static std::atomic<uint32_t> count{0};
  what.copy(step, sizeof(step) - 1);
  serial = count++ & INT32_MAX;
}

int32_t Headers::Most(int32_t Header::* field) const {
  int32_t most = 0;
  for (const Header& header : received) most = std::max(most, header.*field);
  return most;
}

bool Headers::AreMixed() const {
  return std::any_of(received.begin(), received.end(), [&](const Header& header) {
    return header.is_pipelined != received.front().is_pipelined;
  });
}

Handshake::Handshake(Transport& transport, const Header& own)
    : Handshake(transport, transport.device().Upload(std::vector(2 * transport.size(), own))) {}

const Handshake& Handshake::Start() const {
  Header *outgoing = Data<Header>(headers_), *incoming = outgoing + transport_.size();
  for (int peer = 0; peer < transport_.size(); ++peer) {
    transport_.Send(peer, outgoing + peer, sizeof(Header));
    transport_.Receive(peer, incoming + peer, sizeof(Header));
  }
  transport_.Transfer();
  return *this;
}

Headers Handshake::Finish() const {
  const std::vector<Header> all = transport_.device().Download<Header>(headers_);
  const auto middle = all.begin() + transport_.size();
  Headers headers{{all.begin(), middle}, {middle, all.end()}};
  for (int rank = 1; rank < transport_.size(); ++rank) {
    RequireAgreement(headers.received[0], headers.received[rank], rank);
  }
  return headers;
}

}  // namespace paddle_moe
