// Dygraph's operator for the experts, which also runs the router if it is given that one's weight.
// Paddle spends tens of microseconds on each operator that it starts, and a kernel of its own on
// adding up x's two gradients. Given the outputs of `start_pipeline`, it finishes that exchange.
#include "bindings/experts.h"
#include "bindings/fp8.h"
#include "bindings/main_grad.h"
#include "bindings/record.h"
#include "bindings/router.h"
#include "bindings/spread_pass.h"

namespace paddle_moe {
namespace {

// The router, on a device of its own since each part chooses its kernels.
struct OwnRouter {
  explicit OwnRouter(const Call& call)
      : device(RouterDevice(call)), pass(ReadRouter(device, call)) {}

  // Its ids and scores come later, from the record.
  Batch Tokens() const {
    const int32_t num_slots = pass.gating().NumSlots();
    return {pass.x(), {}, nullptr, pass.gating().top_k, num_slots, num_slots};
  }

  const Device device;
  const RouterPass pass;
};

// The operator's checked arguments.
struct Layer {
  explicit Layer(const Call& call)
      : device(ExpertDevice(call)),
        router(call.Has(kRouter.weight) ? std::make_optional<OwnRouter>(call) : std::nullopt),
        spread(call.Has("Rows") ? std::make_unique<SpreadPass>(device, call) : nullptr),
        weights(WithFp8(device, call, ReadExpertWeights(device, call))),
        batch(router   ? router->Tokens()
              : spread ? spread->Arrivals()
                       : ReadBatch(device, call)),
        record(router ? &router->pass.gating() : nullptr, weights, batch,
               call.attribute<bool>("keep_pre_activation")) {}

  ExpertPass Experts(void* memory) const {
    Batch routed = batch;
    if (router) {
      const Decision decision = record.DecisionIn(memory);
      routed.ids = {decision.ids, /*is_wide=*/true}, routed.scores = decision.scores;
    }
    return {device, weights, routed, record.KeptIn(memory)};
  }

  const Device device;
  const std::optional<OwnRouter> router;
  const std::unique_ptr<SpreadPass> spread;
  const ExpertWeights weights;
  const Batch batch;
  const Record record;
};

// The weights' `main_grad`s, for as long as a backward pass adds to them.
class OpenMainGrads {
 public:
  explicit OpenMainGrads(const Call& call) {
    const auto& keys = call.attribute<std::vector<int64_t>>("main_grads");
    for (size_t i = 0; i < keys.size(); ++i) {
      void* sum = keys[i] ? main_grads.open(keys[i]) : nullptr;
      if (sum) open_.push_back({call.differentiated()[i], keys[i], sum});
    }
  }

  // Of the wanted gradients, those that the operator must return.
  Names NotAdded(Names wanted) const {
    for (const Entry& entry : open_)
      wanted.erase(std::find(wanted.begin(), wanted.end(), entry.name));
    return wanted;
  }

  ProductGrads GradsOf(const Gradients& returned, const ProductNames& names) const {
    ProductGrads grads = paddle_moe::GradsOf(returned, names);
    for (const Entry& entry : open_) {
      if (entry.name == names.weight) grads.weight = entry.sum, grads.adds_to_weight = true;
    }
    return grads;
  }

  void Close() const {
    for (const Entry& entry : open_) main_grads.close(entry.key);
  }

 private:
  struct Entry {
    std::string_view name;
    int64_t key;
    void* sum;
  };
  std::vector<Entry> open_;
};

Tensors Forward(const Call& call) {
  const Layer layer(call);
  const Tensor record = layer.device.Empty({layer.record.bytes()}, DataType::UINT8);
  void* memory = Data(record);
  const ExpertPass experts = layer.Experts(memory);
  const Shape shape = call.shape("X");
  if (layer.router) {
    const Tensor y = layer.device.Empty(shape, layer.weights.dtype);
    layer.router->device.OfferAsScratch(y);
    const SortSlots sort = experts.Sorting();
    layer.router->pass.Forward(layer.record.NewDecisionIn(memory), &sort);
    experts.ForwardOnceSorted(Data(y));
    return {y, record};
  }
  return {layer.spread ? layer.spread->Forward(experts, shape) : experts.Forward(shape), record};
}

Tensors Backward(const Call& call) {
  const Layer layer(call);
  const Device& device = layer.device;
  void* memory = device.Read("what the forward pass kept", call.tensor("Record"));
  PutBackFp8(device, call, layer.weights);
  const void* y_grad = ReadOutputGradient(device, call);
  const OpenMainGrads sums(call);
  const Gradients grads(device, call, sums.NotAdded(call.attribute<Names>("wanted_grads")));
  ExpertGrads of_experts{sums.GradsOf(grads, kUp), sums.GradsOf(grads, kDown), grads.Of("X"),
                         grads.Of("Scores")};
  const ProductGrads of_router = GradsOf(grads, kRouter);

  if (layer.spread) {
    layer.spread->Backward(layer.Experts(memory), y_grad, of_experts);
  } else if (layer.router && (of_experts.x || of_router.weight || of_router.bias)) {
    const Tensor score_grads = device.Empty({layer.batch.num_slots}, Widened(layer.weights.dtype));
    of_experts.scores = Data(score_grads);
    layer.Experts(memory).Backward(y_grad, of_experts, [&] {
      const Tensor x_grad = device.EmptyIf(of_experts.x, call.shape("X"), layer.weights.dtype);
      layer.router->pass.Backward(layer.record.DecisionIn(memory), of_experts.scores, {},
                                  {of_router, Data(x_grad)});
      return x_grad;
    });
  } else {
    layer.Experts(memory).Backward(y_grad, of_experts);
  }
  sums.Close();
  return grads.tensors();
}

// The operands have the names of the router's and the experts' operators' inputs. Stored are
// "operands", "passing", "wanted_grads", "main_grads" (a key or 0 for each operand),
// "fp8_gradients", and the experts operator's "activation", "keep_pre_activation" and "portable".
const Operator kLayer{"layer",
                      {kOperands, kPassing},
                      {kStored, "settings: std::vector<float>"},
                      {"Y", "Record"},
                      Forward};
const GradientOperator kGradient{{kOperands, "Record", paddle::Grad("Y")}, {kOperands}, Backward};
const bool kRegistered = Register<kLayer, &kGradient>();

}  // namespace
}  // namespace paddle_moe
