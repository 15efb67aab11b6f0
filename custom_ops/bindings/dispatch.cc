// The dispatch of static programs, and of the user's own experts. It takes each token once to every
// rank that holds one of its experts. `start_dispatch` sorts the tokens and sends the counts off.
// `finish_dispatch` waits for the peers' counts, and sends the rows.
#include "bindings/dispatch.h"

namespace paddle_moe {
namespace {

using Table = std::vector<int>;

// Every expert's rank, then every expert's local id.
struct Placement {
  Placement(const Table& ranks, const Table& local_ids) : table(ranks) {
    table.insert(table.end(), local_ids.begin(), local_ids.end());
  }

  int32_t num_experts() const { return table.size() / 2; }

  Table table;
};

struct Started {
  SendLayout layout;
  Tensor destinations;  // [2, slots]
  Tensor headers;

  Destinations AsDestinations() const {
    return {Data<int32_t>(destinations), Data<int32_t>(destinations) + destinations.dims()[1]};
  }
};

void CheckShapes(const Call& call) {
  Require(!call.shape("X").empty(), "x must have shape [..., d_model], got a scalar");
  RequireChoices(call.shape("X"), call.shape("Ids"), call.shape("Scores"));
}

void CheckTypes(const Call& call) {
  RequireChoices(call.dtype("X"), call.dtype("Ids"), call.dtype("Scores"));
}

Started Start(const Connection& connection, const Call& call, const Placement& placement,
              Header header) {
  CheckShapes(call);
  CheckTypes(call);
  const Device& device = connection.device();
  const Tensor ids = device.Input("ids", call.tensor("Ids"));
  const int32_t num_ranks = connection.transport().size(), num_slots = ids.numel();
  header.width = call.shape("X").back(), header.dtype = call.dtype("X");
  header.top_k = ids.shape().back();
  header.num_experts = placement.num_experts(), header.placement = DigestOf(placement.table);
  const Handshake handshake(connection.transport(), header);
  const Started started{{device.Empty(SendLayout::ShapeFor(ids), DataType::INT32)},
                        device.Empty({2, num_slots}, DataType::INT32),
                        handshake.headers()};

  const Tensor table = device.Upload(placement.table);
  const Tensor send_ranks = device.Empty({num_slots}, DataType::INT32);
  const Tensor offsets = device.Empty({num_ranks + 1}, DataType::INT32);
  const Tensor slot_counts = device.Empty({num_ranks}, DataType::INT32);
  device.Launch(LookUpDestinations{
      .slots = AsSlots(ids, placement.num_experts()),
      .top_k = header.top_k,
      .placement = {Data<int32_t>(table), Data<int32_t>(table) + placement.num_experts()},
      .destinations = started.AsDestinations(),
      .send_ranks = Data<int32_t>(send_ranks),
      .size = num_slots});
  device.Launch(SortSlots{.slots = AsSlots(send_ranks, num_ranks),
                          .top_k = header.top_k,
                          .offsets = Data<int32_t>(offsets),
                          .row_tokens = {started.layout.row_tokens()},
                          .slot_rows = started.layout.slot_rows()});
  device.Launch(CountSlots{{{started.AsDestinations().ranks}, num_slots, num_ranks},
                           AsIntegers(slot_counts)});
  device.Launch(RecordTraffic{Data<int32_t>(offsets), Data<int32_t>(slot_counts),
                              handshake.first_traffic(), sizeof(Header), num_ranks});
  handshake.Start();
  return started;
}

struct Arrived {
  Tensor rows, scores, ids;
  int64_t num_slots = 0;  // Of those ids, the ones that name an expert here.
  Tensor token_counts;
  bool wants_gradient;  // Any rank does.
};

Arrived Finish(const Connection& connection, const Call& call, const Started& started) {
  const Device& device = connection.device();
  const Handshake handshake(connection.transport(), started.headers);
  Headers headers = handshake.Finish();
  if (headers.AreMixed()) headers = handshake.Start().Finish();
  device.LayerType(call.dtype("X"));  // Raises on every rank, and not only on those with tokens.
  const TokenCounts counts = TokenCounts::Of(headers);
  const AllToAll all_to_all(connection.transport(), call.shape("Ids"), started.layout, counts);
  const int32_t top_k = call.shape("Ids").back();
  const Tensor labels = all_to_all.NewOutgoing(top_k, DataType::INT32);
  device.Launch(LabelSentTokens{started.AsDestinations(), top_k, started.layout.slot_rows(),
                                Data<int32_t>(labels), int32_t(call.tensor("Ids").numel())});
  const Tensors here = all_to_all.ToExperts(
      {all_to_all.Permute(device.Input("x", call.tensor("X"))),
       all_to_all.Permute(device.Input("scores", call.tensor("Scores"))), labels});
  Arrived arrived{.rows = here[0],
                  .scores = here[1],
                  .ids = here[2],
                  .token_counts = counts.Encode(),
                  .wants_gradient = headers.Most(&Header::wants_gradient) != 0};
  for (const Header& header : headers.received) arrived.num_slots += header.traffic.slots;
  return arrived;
}

// A score's gradient is 0 on all of its token's ranks but one, so those too can be summed.
Tensors Backward(const Call& call) {
  const Connection connection(call, "x", call.tensor("X"));
  const AllToAll all_to_all = ResumeAllToAll(connection, call);
  all_to_all.RequireSameCall("the backward pass of the dispatch");
  const Tensors grads = all_to_all.FromExperts(
      {all_to_all.OrZeros(call.tensor("Rows@GRAD"), call.tensor("X")),
       all_to_all.OrZeros(call.tensor("RowScores@GRAD"), call.tensor("Scores"))});
  return {all_to_all.Unpermute(grads[0]), all_to_all.Unpermute(grads[1])};
}

// Of the rows, their scores and their ids, and then the given ones.
Shapes ArrivingShapes(const Call& call, const Shapes& more) {
  CheckShapes(call);
  const int64_t width = call.shape("X").back(), top_k = call.shape("Ids").back();
  Shapes shapes{{-1, width}, {-1, top_k}, {-1, top_k}};
  shapes.insert(shapes.end(), more.begin(), more.end());
  return shapes;
}

Dtypes ArrivingTypes(const Call& call, const Dtypes& more) {
  CheckTypes(call);
  Dtypes dtypes{call.dtype("X"), call.dtype("Scores"), DataType::INT32};
  dtypes.insert(dtypes.end(), more.begin(), more.end());
  return dtypes;
}

constexpr char kStep[] = "the forward pass";

struct StartDispatch {
  static Shapes InferShapes(const Call& call) {
    CheckShapes(call);
    return {{2, -1}, {2, -1}, {-1}};
  }

  static Dtypes InferDtypes(const Call& call) {
    CheckTypes(call);
    return {DataType::INT32, DataType::INT32, DataType::UINT8};
  }

  static Tensors Run(const Call& call) {
    Header header(kStep);
    header.layer = call.attribute<int>("layer"), header.d_hidden = call.attribute<int>("d_hidden");
    header.wants_gradient = call.attribute<bool>("wants_gradient");
    const Placement placement(call.attribute<Table>("expert_ranks"),
                              call.attribute<Table>("local_ids"));
    const Started started = Start(Connection(call, "x", call.tensor("X")), call, placement, header);
    return {started.layout.tensor, started.destinations, started.headers};
  }
};

struct FinishDispatch {
  static Shapes InferShapes(const Call& call) { return ArrivingShapes(call, {{1}, {-1}, {1}}); }

  static Dtypes InferDtypes(const Call& call) {
    return ArrivingTypes(call, Dtypes(3, DataType::INT64));
  }

  static Tensors Run(const Call& call) {
    const Arrived arrived =
        Finish(Connection(call, "x", call.tensor("X")), call,
               {{call.tensor("Layout")}, call.tensor("Destinations"), call.tensor("Headers")});
    return {arrived.rows,         arrived.scores,
            arrived.ids,          HostTensor({arrived.num_slots}),
            arrived.token_counts, HostTensor({arrived.wants_gradient})};
  }
};

// Both steps at once, for experts that are spread evenly and in order. Only models that the first
// release exported use it, and they read no more of "ExpertCounts" than its sum.
struct EvenDispatch {
  static Shapes InferShapes(const Call& call) {
    return ArrivingShapes(call, {{call.attribute<int>("experts_per_rank")}, {2, -1}, {-1}});
  }

  static Dtypes InferDtypes(const Call& call) {
    return ArrivingTypes(call, {DataType::INT64, DataType::INT32, DataType::INT64});
  }

  static Tensors Run(const Call& call) {
    const Connection connection(call, "x", call.tensor("X"));
    const int per_rank = call.attribute<int>("experts_per_rank");
    Table ranks, local_ids;
    for (int expert = 0; expert < per_rank * connection.transport().size(); ++expert) {
      ranks.push_back(expert / per_rank), local_ids.push_back(expert % per_rank);
    }
    const Started started = Start(connection, call, {ranks, local_ids}, Header(kStep));
    const Arrived arrived = Finish(connection, call, started);
    Numbers counts(per_rank);
    counts.front() = arrived.num_slots;
    return {arrived.rows,       arrived.scores,        arrived.ids,
            HostTensor(counts), started.layout.tensor, arrived.token_counts};
  }
};

const Operator kStart =
    Describe<StartDispatch>("start_dispatch", {"X", "Scores", "Ids"},
                            Joined({"expert_ranks: std::vector<int>", "local_ids: std::vector<int>",
                                    "layer: int", "d_hidden: int", "wants_gradient: bool"},
                                   kGroupAttributes),
                            {"Layout", "Destinations", "Headers"});
// The last three outputs are on the host.
const Operator kFinish = Describe<FinishDispatch>(
    "finish_dispatch", {"X", "Scores", "Ids", "Layout", "Destinations", "Headers"},
    kGroupAttributes, {"Rows", "RowScores", "RowIds", "NumSlots", kTokenCounts, "WantsGradient"});
const Operator kEven = Describe<EvenDispatch>(
    "dispatch", {"X", "Scores", "Ids"}, Joined({"experts_per_rank: int"}, kGroupAttributes),
    {"Rows", "RowScores", "RowIds", "ExpertCounts", "Layout", kTokenCounts});
const GradientOperator kGradient{
    {"X", "Scores", "Ids", "Layout", kTokenCounts, paddle::Grad("Rows"), paddle::Grad("RowScores")},
    {"X", "Scores"},
    Backward};
const bool kRegistered =
    Register<kStart>() && Register<kFinish, &kGradient>() && Register<kEven, &kGradient>();

}  // namespace
}  // namespace paddle_moe
