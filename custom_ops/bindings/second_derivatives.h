// We have no second derivatives, and Paddle would silently take them for zero.
#pragma once

namespace paddle_moe {

[[noreturn]] void RefuseSecondDerivative();

// For Paddle 3's static programs. Call it once Paddle has registered the operators.
void GuardStaticSecondDerivatives();

}  // namespace paddle_moe
