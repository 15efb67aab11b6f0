#include "bindings/second_derivatives.h"

#include <utility>

#include "bindings/operator.h"

void paddle_moe::RefuseSecondDerivative() {
  PADDLE_THROW(phi::errors::Unimplemented("paddle_moe has no second derivatives"));
}

#if __has_include("paddle/pir/include/core/op_base.h")
// Were they hidden, this library would get type ids of its own.
#pragma GCC visibility push(default)
#include "paddle/fluid/pir/dialect/operator/interface/vjp.h"
#include "paddle/pir/include/core/builtin_attribute.h"
#include "paddle/pir/include/core/ir_context.h"
#pragma GCC visibility pop

namespace paddle_moe {
namespace {

using Interface = paddle::dialect::VjpInterface;
using Values = std::vector<std::vector<pir::Value>>;
using Flags = std::vector<std::vector<bool>>;

decltype(Interface::Concept::vjp_) paddles_own;  // One function serves every custom operator.

// Paddle marks a custom operator's gradients as constants, so a second pass would stop at them.
Values Differentiate(pir::Operation* op, const Values& inputs, const Values& outputs,
                     const Values& output_grads, const Flags& unwanted) {
  Values grads = paddles_own(op, inputs, outputs, output_grads, unwanted);
  for (size_t input = 0; input < grads.size(); ++input) {
    for (size_t i = 0; i < grads[input].size(); ++i) {
      if (!grads[input][i] || unwanted[input][i]) continue;
      grads[input][i].set_attribute("stop_gradient",
                                    pir::BoolAttribute::get(op->ir_context(), false));
    }
  }
  return grads;
}

Values Refuse(pir::Operation*, const Values&, const Values&, const Values&, const Flags&) {
  RefuseSecondDerivative();
}

Interface::Concept* InterfaceOf(const std::string& name) {
  const pir::OpInfo info = pir::IrContext::Instance()->GetRegisteredOpInfo("custom_op." + name);
  return info ? info.GetInterfaceImpl<Interface>() : nullptr;
}

}  // namespace

void GuardStaticSecondDerivatives() {
  for (const Registration& registered : RegisteredOperators()) {
    Interface::Concept* first = InterfaceOf(registered.FullName());
    Interface::Concept* second = InterfaceOf(registered.FullName() + "_grad");
    if (!first || !second || first->vjp_ == Differentiate) continue;
    paddles_own = std::exchange(first->vjp_, Differentiate);
    second->vjp_ = Refuse;
  }
}

}  // namespace paddle_moe
#else
void paddle_moe::GuardStaticSecondDerivatives() {}  // 2.6 runs the operator that refuses.
#endif
