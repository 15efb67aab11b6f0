#include "bindings/symbolic_shapes.h"

#include "bindings/operator.h"

#if __has_include("paddle/pir/include/dialect/shape/utils/shape_analysis.h")
// Were they hidden, this library would get type ids of its own.
#pragma GCC visibility push(default)
#include "paddle/pir/include/core/ir_context.h"
#include "paddle/pir/include/core/operation.h"

// Paddle exports these, but their headers need glog's, which it does not ship.
namespace pir {

class InferSymbolicShapeContext {
 public:
  void SetSymbolForValueByStaticShape(Value);
};

class InferSymbolicShapeInterface {
 public:
  struct Concept {
    bool (*infer)(Operation*, InferSymbolicShapeContext*);
  };
};

}  // namespace pir

IR_DECLARE_EXPLICIT_TYPE_ID(pir::InferSymbolicShapeInterface)
#pragma GCC visibility pop

namespace paddle_moe {
namespace {

using Interface = pir::InferSymbolicShapeInterface;

// What CINN does anyway, after its warning: each unknown size becomes a new symbol.
struct FromInferredShapes : Interface::Concept {
  FromInferredShapes() : Concept{Infer} {}

  static bool Infer(pir::Operation* op, pir::InferSymbolicShapeContext* context) {
    for (const pir::Value& result : op->results()) {
      if (result && result.type()) context->SetSymbolForValueByStaticShape(result);
    }
    return true;
  }
};

}  // namespace

void DeclareSymbolicShapes() {
  for (const Registration& registered : RegisteredOperators()) {
    const std::string name = "custom_op." + registered.FullName();
    pir::OpInfo info = pir::IrContext::Instance()->GetRegisteredOpInfo(name);
    if (!info || info.HasInterface<Interface>()) continue;
    info.AttachInterface(pir::InterfaceValue::Get<Interface, FromInferredShapes>());
  }
}

}  // namespace paddle_moe
#else
void paddle_moe::DeclareSymbolicShapes() {}  // Paddle 2.6 does not ask.
#endif
