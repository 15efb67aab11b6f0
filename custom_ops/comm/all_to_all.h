// One call's all-to-all: which tokens leave this rank, and how many go to and come from each rank.
// The counts reach the host once, in the dispatch, and the other three transfers reuse them.
#pragma once

#include "comm/handshake.h"

namespace paddle_moe {

// On the device: each slot's row among the sent tokens, then each such row's token.
struct SendLayout {
  Tensor tensor;

  static Shape ShapeFor(const Tensor& ids) { return {2, ids.numel()}; }
  int32_t* slot_rows() const { return Data<int32_t>(tensor); }
  int32_t* row_tokens() const { return slot_rows() + tensor.dims()[1]; }
};

// On the host.
struct TokenCounts {
  int32_t layer, call;
  Numbers sent, received;  // By peer.

  static TokenCounts Of(const Headers& headers) {
    TokenCounts counts{headers.sent.front().layer, headers.call()};
    for (const Header& header : headers.sent) counts.sent.push_back(header.traffic.tokens);
    for (const Header& header : headers.received) counts.received.push_back(header.traffic.tokens);
    return counts;
  }

  Tensor Encode() const {
    Numbers numbers{layer, call};
    numbers.insert(numbers.end(), sent.begin(), sent.end());
    numbers.insert(numbers.end(), received.begin(), received.end());
    return HostTensor(numbers);
  }

  static TokenCounts Decode(const Tensor& tensor) {
    const Numbers numbers = ReadIntegers(tensor);
    const auto first = numbers.begin() + 2, middle = first + (numbers.end() - first) / 2;
    return {int32_t(numbers[0]), int32_t(numbers[1]), {first, middle}, {middle, numbers.end()}};
  }
};

class AllToAll {
 public:
  AllToAll(Transport& transport, const Shape& ids, const SendLayout& layout,
           const TokenCounts& counts)
      : transport_(transport), ids_(ids), layout_(layout), counts_(counts) {}

  // Paddle orders a backward pass by the shape of each rank's own graph, so ranks may differ there.
  void RequireSameCall(const char* step) const {
    Header header(step);
    header.layer = counts_.layer, header.call = counts_.call;
    ShakeHands(transport_, header);
  }

  Tensor NewOutgoing(int64_t width, DataType dtype) const {
    return device().Empty({Total(counts_.sent), width}, dtype);
  }

  // A row for each sent token, from a row for each token.
  Tensor Permute(const Tensor& tokens) const {
    const Tensor rows = NewOutgoing(tokens.shape().back(), tokens.dtype());
    device().SumRows(tokens, layout_.row_tokens(), 1, rows);
    return rows;
  }

  // For each token, the sum of its rows.
  Tensor Unpermute(const Tensor& rows) const {
    const Tensor tokens = device().Empty(WithWidth(ids_, rows.shape()[1]), rows.dtype());
    device().SumRows(rows, layout_.slot_rows(), ids_.back(), tokens);
    return tokens;
  }

  // Experts that ignore their input leave it no gradient, but their peers still wait for one.
  Tensor OrZeros(const Tensor& grads, const Tensor& like) const {
    if (IsPresent(grads)) return grads;
    return device().Zeros({Total(counts_.received), like.shape().back()}, like.dtype());
  }

  Tensors ToExperts(const Tensors& parts) const {
    return Move(parts, counts_.sent, counts_.received);
  }
  Tensors FromExperts(const Tensors& parts) const {
    return Move(parts, counts_.received, counts_.sent);
  }

 private:
  const Device& device() const { return transport_.device(); }

  Tensors Move(const Tensors& parts, const Numbers& leaving, const Numbers& arriving) const {
    Tensors arrivals;
    for (const Tensor& part : parts) {
      RequireShape("the rows to send", part.shape(), {Total(leaving), -1});
      arrivals.push_back(device().Empty({Total(arriving), part.shape()[1]}, part.dtype()));
      transport_.AllToAll(part, leaving, arrivals.back(), arriving);
    }
    transport_.Transfer();
    return arrivals;
  }

  Transport& transport_;
  Shape ids_;
  SendLayout layout_;
  TokenCounts counts_;
};

}  // namespace paddle_moe
