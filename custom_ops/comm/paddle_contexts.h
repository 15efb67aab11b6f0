// Paddle exports these two classes, but their headers need gloo's and NCCL's, which it does not
// ship. tools/check_nccl_declarations.py compares the second with its real header.
#pragma once

// Were it hidden, this library would get a registry of groups of its own, and an empty one.
#pragma GCC visibility push(default)
#include "paddle/phi/core/distributed/comm_context_manager.h"

struct CUstream_st;
typedef enum { ncclSum } ncclRedOp_t;

namespace phi::distributed {

class GlooCommContext final : public CommContext {
 public:
  void Send(const DenseTensor&, int peer, uint32_t tag);
  void Recv(DenseTensor*, int peer, uint32_t tag);
  void AllReduce(DenseTensor* sum, const DenseTensor& part, int operation, uint32_t tag);
};

class NCCLCommContext final : public CommContext {
 public:
  void GroupStart();
  void GroupEnd();
  void Send(const DenseTensor&, const int64_t& count, const int& peer, CUstream_st*);
  void Recv(DenseTensor*, const int64_t& count, const int& peer, CUstream_st*);
  void AllReduce(DenseTensor* sum, const DenseTensor& part, ncclRedOp_t, CUstream_st*);
};

}  // namespace phi::distributed
#pragma GCC visibility pop
