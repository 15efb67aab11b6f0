// The layer's exchange. `dispatch` takes each token once to every rank that holds one of its
// experts; `collect` brings the results home and adds them up. Counts come to the host once, in
// `dispatch`, and the other three passes reuse them.
#include "kernels/dispatch.h"

#include "bindings/inference.h"
#include "bindings/peers.h"

namespace paddle_moe {
namespace {

// One call's parcels: which tokens they are here, and how many go to and come from each rank.
class Trip {
 public:
  Trip(const Device& device, Peers& peers, const Tensor& ids, const Tensor& layout,
       const Tensor& parcel_counts)
      : device_(device), peers_(peers), ids_(ids), layout_(layout) {
    const Numbers counts = ReadIntegers(parcel_counts);
    sent_.assign(counts.begin(), counts.begin() + peers.size());
    received_.assign(counts.begin() + peers.size(), counts.end());
  }

  // Where each slot's parcel lies among those sent, then each parcel's token.
  static Shape LayoutShape(const Tensor& ids) { return {2, ids.numel()}; }
  static int32_t* SlotParcels(const Tensor& layout) { return Data<int32_t>(layout); }
  static int32_t* ParcelTokens(const Tensor& layout) {
    return SlotParcels(layout) + layout.dims()[1];
  }

  Tensor NewOutgoing(int64_t width, DataType dtype) const {
    return device_.Empty({Total(sent_), width}, dtype);
  }

  // A row for each parcel, from a row for each token.
  Tensor Pack(const Tensor& tokens) const {
    const Tensor rows = NewOutgoing(tokens.shape().back(), tokens.dtype());
    device_.SumRows(tokens, ParcelTokens(layout_), 1, rows);
    return rows;
  }

  // For each token, the sum of its parcels' rows.
  Tensor Unpack(const Tensor& rows) const {
    const Tensor tokens = device_.Empty(WithWidth(ids_.shape(), rows.shape()[1]), rows.dtype());
    device_.SumRows(rows, SlotParcels(layout_), ids_.shape().back(), tokens);
    return tokens;
  }

  // Experts that ignore their input leave it no gradient, but their peers still wait for one.
  Tensor OrZeros(const Tensor& grads, const Tensor& like) const {
    if (IsPresent(grads)) return grads;
    const Shape shape{Total(received_), like.shape().back()};
    return shape[0] > 0 ? paddle::full(shape, 0, like.dtype(), device_.place())
                        : device_.Empty(shape, like.dtype());
  }

  Tensors Out(const Tensors& parts) const { return Swap(parts, sent_, received_); }
  Tensors Home(const Tensors& parts) const { return Swap(parts, received_, sent_); }

 private:
  Tensors Swap(const Tensors& parts, const Numbers& leaving, const Numbers& arriving) const {
    Tensors arrivals;
    for (const Tensor& part : parts) {
      RequireShape("the rows to send", part.shape(), {Total(leaving), -1});
      arrivals.push_back(device_.Empty({Total(arriving), part.shape()[1]}, part.dtype()));
      peers_.SwapRows(part, leaving, arrivals.back(), arriving);
    }
    peers_.Transfer();
    return arrivals;
  }

  const Device& device_;
  Peers& peers_;
  Tensor ids_, layout_;
  Numbers sent_, received_;
};

struct Plan {
  Tensor layout;
  Tensor parcel_counts;  // On the host: sent to each rank, then received from each.
  Tensor expert_counts;  // On the host: the slots that each of this rank's experts will get.
};

Plan PlanTrip(const Device& device, Peers& peers, const Owners& owners, const Tensor& ids) {
  const int64_t ranks = peers.size(), experts = owners.experts_per_rank;
  // All that the host must know lies together, for one copy. Of this rank, the offset of the
  // parcels for each rank and the slots of each expert; then the like from each peer.
  const int64_t own_size = ranks + 1 + ranks * experts, peer_size = 2 + experts;
  const Tensor sizes = device.Empty({own_size + ranks * peer_size}, DataType::INT32);
  int32_t *offsets = Data<int32_t>(sizes), *slot_counts = offsets + ranks + 1;

  const Tensor destinations = device.Empty({ids.numel()}, DataType::INT32);
  const Tensor layout = device.Empty(Trip::LayoutShape(ids), DataType::INT32);
  device.Launch(AddressParcels{owners, Data<int32_t>(destinations), owners.slots.size});
  device.Launch(SortSlots{.slots = AsSlots(destinations, ranks),
                          .top_k = owners.top_k,
                          .offsets = offsets,
                          .row_tokens = {Trip::ParcelTokens(layout)},
                          .slot_rows = Trip::SlotParcels(layout)});
  device.Launch(CountSlots{owners.slots, {slot_counts}});
  for (int peer = 0; peer < ranks; ++peer) {
    int32_t* from_peer = offsets + own_size + peer * peer_size;
    peers.Send(peer, offsets + peer, 2 * sizeof(int32_t));
    peers.Send(peer, slot_counts + peer * experts, experts * sizeof(int32_t));
    peers.Receive(peer, from_peer, 2 * sizeof(int32_t));
    peers.Receive(peer, from_peer + 2, experts * sizeof(int32_t));
  }
  peers.Transfer();

  const Numbers known = ReadIntegers(sizes);
  Numbers parcel_counts(2 * ranks), expert_counts(experts);
  for (int peer = 0; peer < ranks; ++peer) {
    const int64_t* from_peer = &known[own_size + peer * peer_size];
    parcel_counts[peer] = known[peer + 1] - known[peer];
    parcel_counts[ranks + peer] = from_peer[1] - from_peer[0];
    for (int64_t e = 0; e < experts; ++e) expert_counts[e] += from_peer[2 + e];
  }
  return {layout, HostTensor(parcel_counts), HostTensor(expert_counts)};
}

struct Dispatch {
  static Shapes InferShapes(const Shape& x, const Shape& scores, const Shape& ids,
                            int experts_per_rank, int /*group_id*/) {
    Require(!x.empty(), "x must have shape [..., d_model], got a scalar");
    RequireChoices(x, ids, scores);
    return {{-1, x.back()}, {-1, ids.back()}, {-1, ids.back()}, {experts_per_rank}, {2, -1}, {-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType scores, DataType ids) {
    RequireChoices(x, ids, scores);
    return {x, scores, DataType::INT32, DataType::INT64, DataType::INT32, DataType::INT64};
  }

  static Tensors Forward(const Tensor& x, const Tensor& scores, const Tensor& ids,
                         int experts_per_rank, int group_id) {
    InferShapes(x.shape(), scores.shape(), ids.shape(), experts_per_rank, group_id);
    InferDtypes(x.dtype(), scores.dtype(), ids.dtype());
    const Device device("x", OnGroupsDevice(x, group_id));
    device.LayerType(x.dtype());  // Raises on every rank, and not only on those with tokens.
    const Tensor tokens = device.Input("x", x), token_scores = device.Input("scores", scores);
    const Tensor choices = device.Input("ids", ids);
    Peers peers(device, group_id);
    const int32_t top_k = ids.shape().back();
    const Owners owners{AsSlots(choices, peers.size() * experts_per_rank), top_k, experts_per_rank};

    const Plan plan = PlanTrip(device, peers, owners, choices);
    const Trip trip(device, peers, choices, plan.layout, plan.parcel_counts);
    const Tensor labels = trip.NewOutgoing(top_k, DataType::INT32);
    device.Launch(LabelParcels{owners, Trip::SlotParcels(plan.layout), Data<int32_t>(labels),
                               owners.slots.size});
    const Tensors here = trip.Out({trip.Pack(tokens), trip.Pack(token_scores), labels});
    return {here[0], here[1], here[2], plan.expert_counts, plan.layout, plan.parcel_counts};
  }

  // A score's gradient is 0 in all of its token's parcels but one, so those too can be summed.
  static Tensors Backward(const Tensor& x, const Tensor& scores, const Tensor& ids,
                          const Tensor& layout, const Tensor& parcel_counts,
                          const Tensor& row_grads, const Tensor& score_grads,
                          int /*experts_per_rank*/, int group_id) {
    const Device device("x", OnGroupsDevice(x, group_id));
    Peers peers(device, group_id);
    const Trip trip(device, peers, ids, layout, parcel_counts);
    const Tensors grads =
        trip.Home({trip.OrZeros(row_grads, x), trip.OrZeros(score_grads, scores)});
    return {trip.Unpack(grads[0]), trip.Unpack(grads[1])};
  }
};

struct Collect {
  static Shapes InferShapes(const Shape& rows, const Shape& ids, const Shape& /*layout*/,
                            const Shape& /*parcel_counts*/, int /*group_id*/) {
    RequireRank("the experts' output", rows, 2);
    return {WithWidth(ids, rows[1])};
  }

  static Dtypes InferDtypes(DataType rows, DataType, DataType, DataType) { return {rows}; }

  static Tensors Forward(const Tensor& rows, const Tensor& ids, const Tensor& layout,
                         const Tensor& parcel_counts, int group_id) {
    const Device device("the experts' output", OnGroupsDevice(rows, group_id));
    Peers peers(device, group_id);
    const Trip trip(device, peers, ids, layout, parcel_counts);
    return {trip.Unpack(trip.Home({rows})[0])};
  }

  static Shapes InferGradShapes(const Shape&, const Shape&, const Shape&, const Shape& y_grad,
                                int) {
    return {{-1, y_grad.back()}};
  }

  static Dtypes InferGradDtypes(DataType, DataType, DataType, DataType y_grad) { return {y_grad}; }

  static Tensors Backward(const Tensor& ids, const Tensor& layout, const Tensor& parcel_counts,
                          const Tensor& y_grad, int group_id) {
    const Device device("the gradient of y", OnGroupsDevice(y_grad, group_id));
    RequireShape("the gradient of y", y_grad.shape(), WithWidth(ids.shape(), -1));
    Peers peers(device, group_id);
    const Trip trip(device, peers, ids, layout, parcel_counts);
    return trip.Out({trip.Pack(device.Input("the gradient of y", y_grad))});
  }
};

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_dispatch)
    .Inputs({"X", "Scores", "Ids"})
    .Attrs({"experts_per_rank: int", MOE_GROUP_ATTRIBUTES})
    .Outputs({"Rows", "RowScores", "RowIds", "ExpertCounts", "Layout", "ParcelCounts"})
    .MOE_SET_FUNCTIONS(Dispatch, /*num_outputs=*/6);

PD_BUILD_GRAD_OP(paddle_moe_dispatch)
    .Inputs({"X", "Scores", "Ids", "Layout", "ParcelCounts", paddle::Grad("Rows"),
             paddle::Grad("RowScores")})
    .Attrs({"experts_per_rank: int", MOE_GROUP_ATTRIBUTES})
    .Outputs({paddle::Grad("X"), paddle::Grad("Scores")})
    .SetKernelFn(PD_KERNEL(paddle_moe::Dispatch::Backward));

PD_BUILD_OP(paddle_moe_collect)
    .Inputs({"Rows", "Ids", "Layout", "ParcelCounts"})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({"Y"})
    .MOE_SET_FUNCTIONS(Collect, /*num_outputs=*/1);

PD_BUILD_GRAD_OP(paddle_moe_collect)
    .Inputs({"Ids", "Layout", "ParcelCounts", paddle::Grad("Y")})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({paddle::Grad("Rows")})
    .MOE_SET_GRAD_FUNCTIONS(Collect);
