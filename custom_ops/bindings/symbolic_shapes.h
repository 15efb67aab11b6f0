// CINN asks each operator for its results' symbolic shapes, and logs a warning for each that cannot
// say. Paddle gives a custom operator no way to, so this adds one afterwards.
#pragma once

namespace paddle_moe {

// Call it once Paddle has registered the operators.
void DeclareSymbolicShapes();

}  // namespace paddle_moe
