#include "comm/transport.h"

namespace paddle_moe {

void Transport::Send(int peer, const void* data, int64_t bytes) {
  if (bytes > 0) sends_[peer].push_back({const_cast<void*>(data), bytes});
  if (peer != rank_) bytes_sent += bytes;
}

void Transport::Receive(int peer, void* data, int64_t bytes) {
  if (bytes > 0) receives_[peer].push_back({data, bytes});
}

void Transport::SendRows(int peer, const Tensor& rows, int64_t first, int64_t count) {
  Send(peer, Data<char>(rows) + first * RowBytes(rows), count * RowBytes(rows));
}

void Transport::ReceiveRows(int peer, const Tensor& rows, int64_t first, int64_t count) {
  Receive(peer, Data<char>(rows) + first * RowBytes(rows), count * RowBytes(rows));
}

void Transport::AllToAll(const Tensor& from, const Numbers& sent, const Tensor& to,
                         const Numbers& received) {
  int64_t first_sent = 0, first_received = 0;
  for (int peer = 0; peer < size_; ++peer) {
    SendRows(peer, from, first_sent, sent[peer]);
    ReceiveRows(peer, to, first_received, received[peer]);
    first_sent += sent[peer], first_received += received[peer];
  }
}

bool Transport::IsQueueEmpty() const {
  for (int peer = 0; peer < size_; ++peer) {
    if (!sends_[peer].empty() || !receives_[peer].empty()) return false;
  }
  return true;
}

void Transport::Transfer() {
  for (size_t i = 0; i < sends_[rank_].size(); ++i) {
    const Message& own = sends_[rank_][i];
    device_.Launch(CopyBytes{own.data, receives_[rank_][i].data, own.bytes});
  }
  sends_[rank_].clear();
  receives_[rank_].clear();
  Exchange(sends_, receives_);
  sends_.assign(size_, {});
  receives_.assign(size_, {});
}

std::vector<Numbers> Transport::AllGather(const Numbers& mine) {
  if (size_ == 1) return {mine};
  const int64_t count = mine.size();
  const Tensor part = device_.Upload(mine), table = device_.Empty({size_, count}, DataType::INT64);
  for (int peer = 0; peer < size_; ++peer) {
    Send(peer, Data(part), Bytes(part));
    ReceiveRows(peer, table, peer, 1);
  }
  Transfer();
  const Numbers all = device_.Download<int64_t>(table);
  std::vector<Numbers> rows;
  for (auto row = all.begin(); row != all.end(); row += count) rows.emplace_back(row, row + count);
  return rows;
}

}  // namespace paddle_moe
