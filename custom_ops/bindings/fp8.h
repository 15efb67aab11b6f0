// Where the FP8 operands of the experts' products lie, and how tokens get into that form.
#pragma once

#include "bindings/weights.h"
#include "kernels/fp8.h"

namespace paddle_moe {

// The operand of the `layer` operator that `cast_weights` makes.
constexpr const char* kFp8Weights = "Fp8Weights";

// Both products' copies in one run of memory. Those for the backward pass come last, and may be
// left out.
class Fp8Weights {
 public:
  struct Copies {
    Fp8Matrix forward, backward;
    uint64_t* fingerprints;
    void* samples;
  };

  // With no memory, only the sizes mean anything.
  Fp8Weights(const ExpertWeights& weights, void* memory);

  int64_t Bytes(bool with_backward) const { return with_backward ? bytes_ : forward_bytes_; }

  Copies up, down;

 private:
  int64_t forward_bytes_, bytes_;
};

// Adds the call's copies, if it has any.
ExpertWeights WithFp8(const Device& device, const Call& call, ExpertWeights weights);

// A later call may have cast other weights into the same copies. If there was one, a backward pass
// looks for changes as thoroughly as that did.
void PutBackFp8(const Device& device, const Call& call, const ExpertWeights& weights);

// Rows that one product leaves for the next.
int64_t Fp8RowsBytes(int64_t rows, int32_t width);
Fp8Matrix Fp8RowsAt(void* memory, int64_t rows, int32_t width);

// Tokens, or their gradients. Each has its scales behind it, so that it can travel as one row.
Fp8Matrix Fp8TokensAt(const void* memory, int64_t count, int32_t width);
Tensor CastTokens(const Device& device, DataType dtype, const void* tokens, int64_t count,
                  int32_t width);

}  // namespace paddle_moe
