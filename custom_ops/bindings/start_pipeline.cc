// Dygraph's dispatch for fused experts. It sends the tokens off on the exchange's stream, and
// returns before they arrive. The `layer` operator does the rest, and the whole backward pass.
#include "bindings/fp8.h"
#include "bindings/started_pipeline.h"

namespace paddle_moe {
namespace {

Numbers CellSizes(const std::vector<Header>& headers, bool is_phased) {
  Numbers sizes;
  for (const Header& header : headers) {
    if (is_phased) sizes.insert(sizes.end(), std::begin(header.cells), std::end(header.cells));
    if (!is_phased) sizes.push_back(header.traffic.tokens);
  }
  return sizes;
}

class Dispatch {
 public:
  explicit Dispatch(const Call& call)
      : call_(call),
        device_("up_weight", call.tensor("ExpertRanks")),
        stream_(device_, call.tensor("ExpertRanks"), call.attribute<int>("group_id")),
        x_(device_.Input("x", call.tensor("X"))),
        scores_(device_.Input("scores", call.tensor("Scores"))),
        ids_(device_.Input("ids", call.tensor("Ids"))),
        tokens_(call.attribute<bool>("in_fp8")
                    ? CastTokens(device_, x_.dtype(), Data(x_),
                                 x_.numel() / std::max<int64_t>(1, x_.shape().back()),
                                 x_.shape().back())
                    : x_),
        num_ranks_(stream_.transport().size()),
        num_experts_(call.tensor("ExpertRanks").numel()),
        num_slots_(ids_.numel()),
        top_k_(ids_.shape().back()),
        layout_{device_.Empty(OutwardLayout::ShapeFor(num_slots_), DataType::INT32)},
        by_slot_(device_.Empty({3, num_slots_}, DataType::INT32)) {
    device_.Launch(LookUpDestinations{.slots = AsSlots(ids_, num_experts_),
                                      .top_k = top_k_,
                                      .placement = {Table("ExpertRanks"), Table("LocalIds")},
                                      .destinations = destinations(),
                                      .send_ranks = send_ranks(),
                                      .size = num_slots_});
  }

  // The rows are laid out while the host waits for the counts, so there is room for the most.
  Tensors WithCounts() {
    const Handshake handshake = SendCounts();
    const Tensor ids = LentIds(int64_t{num_slots_} / top_k_ * std::min(top_k_, num_ranks_));
    device_.Launch(LabelSentTokens{destinations(), top_k_, layout_.slot_rows(), Data<int32_t>(ids),
                                   num_slots_});
    const Tensor scores = ScatterTokens(ids.shape()[0]);

    const Headers headers = handshake.Finish();
    if (headers.AreMixed()) return Declined();
    device_.LayerType(x_.dtype());  // Raises on every rank, and not only on those with tokens.
    const bool is_phased = headers.Most(&Header::is_phased);
    Itinerary::Facts facts = Facts(is_phased);
    facts.call = headers.call(), facts.wants_x_gradient = headers.Most(&Header::wants_x_gradient);
    for (const Header& header : headers.received) facts.num_slots += header.traffic.slots;
    return Send({facts, CellSizes(headers.sent, is_phased), CellSizes(headers.received, is_phased)},
                ids, scores, headers.Most(&Header::wants_gradient));
  }

  // Nothing is known of the peers, so they are taken to want every gradient.
  Tensors WithFixedSizes(int32_t max_tokens) {
    Require(num_slots_ / top_k_ <= max_tokens, "x holds ", num_slots_ / top_k_,
            " tokens, but the exchange is limited to max_tokens = ", max_tokens);
    RequireSlotCount("the fixed-size exchange", {num_ranks_, max_tokens, top_k_});
    device_.LayerType(x_.dtype());
    const Tensor ids = LentIds(int64_t{num_ranks_} * max_tokens);
    device_.Launch(LayOutFixedRows{.destinations = destinations(),
                                   .send_ranks = send_ranks(),
                                   .num_slots = num_slots_,
                                   .top_k = top_k_,
                                   .max_tokens = max_tokens,
                                   .own_rank = stream_.transport().rank(),
                                   .slot_rows = layout_.slot_rows(),
                                   .own_rows = layout_.own_rows(),
                                   .ids = Data<int32_t>(ids),
                                   .size = static_cast<int32_t>(ids.numel())});
    Itinerary::Facts facts = Facts(/*is_phased=*/false);
    facts.call = call_.attribute<int>("call"), facts.num_slots = ids.numel();
    facts.is_fixed = facts.wants_x_gradient = true;
    const Numbers sizes(num_ranks_, max_tokens);
    return Send({facts, sizes, sizes}, ids, ScatterTokens(ids.shape()[0]), /*wants_gradient=*/true);
  }

 private:
  const int32_t* Table(const char* name) const { return Data<int32_t>(call_.tensor(name)); }
  int32_t* send_ranks() const { return Data<int32_t>(by_slot_); }
  Destinations destinations() const {
    return {send_ranks() + num_slots_, send_ranks() + 2 * int64_t{num_slots_}};
  }

  Tensor Lent(int64_t rows, const Tensor& like) {
    return started_->tokens.loan.Add(device_.Empty({rows, like.shape().back()}, like.dtype()));
  }
  Tensor LentIds(int64_t rows) {
    return started_->tokens.loan.Add(device_.Empty({rows, top_k_}, DataType::INT32));
  }

  Header OwnHeader() const {
    Header header("the forward pass");
    header.layer = call_.attribute<int>("layer");
    header.placement = call_.attribute<int64_t>("digest");
    header.width = x_.shape().back(), header.d_hidden = call_.attribute<int>("d_hidden");
    header.dtype = x_.dtype(), header.top_k = top_k_, header.num_experts = num_experts_;
    header.in_fp8 = call_.attribute<bool>("in_fp8");
    header.is_pipelined = true, header.is_phased = call_.attribute<bool>("is_phased");
    header.wants_gradient = call_.attribute<bool>("wants_gradient");
    header.wants_x_gradient = call_.attribute<bool>("wants_x_gradient");
    return header;
  }

  Handshake SendCounts() {
    const Header header = OwnHeader();
    const Tensor headers =
        started_->tokens.loan.Add(device_.Upload(std::vector(2 * num_ranks_, header)));
    const int32_t num_cells = num_ranks_ * kCellsPerRank;
    const Tensor room = device_.Empty({num_cells + 1 + num_ranks_ + num_slots_}, DataType::INT32);
    int32_t *offsets = Data<int32_t>(room), *slot_counts = offsets + num_cells + 1;
    device_.Launch(AssignCells{.slots = AsSlots(ids_, num_experts_),
                               .top_k = top_k_,
                               .expert_phases = header.is_phased ? Table("Phases") : nullptr,
                               .ranks = destinations().ranks,
                               .cells = send_ranks(),
                               .size = num_slots_});
    device_.Launch(SortSlots{.slots = {{send_ranks()}, num_slots_, num_cells},
                             .top_k = top_k_,
                             .offsets = offsets,
                             .row_tokens = {slot_counts + num_ranks_},  // Not needed.
                             .slot_rows = layout_.slot_rows()});
    device_.Launch(CountSlots{{{destinations().ranks}, num_slots_, num_ranks_}, {slot_counts}});
    device_.Launch(RecordCells{.cell_offsets = offsets,
                               .slot_counts = slot_counts,
                               .first_traffic = &Data<Header>(headers)->traffic,
                               .first_cells = Data<Header>(headers)->cells,
                               .message_words = sizeof(Header) / sizeof(int32_t),
                               .own_rank = stream_.transport().rank(),
                               .own_rows = layout_.own_rows(),
                               .size = num_cells});
    stream_.Follow();
    return Handshake(stream_.transport(), headers).Start();
  }

  // Lays out the peers' rows of x, and returns every rank's rows of the scores.
  Tensor ScatterTokens(int64_t max_rows) {
    const Tensor scores = Lent(max_rows, scores_);
    ScatterRows of_scores = layout_.Scatter(Data(scores_), RowBytes(scores_), top_k_);
    of_scores.own_rows = nullptr, of_scores.others = Data(scores);
    device_.Launch(of_scores);
    ScatterRows of_x = layout_.Scatter(Data(tokens_), RowBytes(tokens_), top_k_);
    of_x.others = Data(started_->tokens.at_home = Lent(max_rows, tokens_));
    device_.Launch(of_x);
    return scores;
  }

  Itinerary::Facts Facts(bool is_phased) const {
    const auto& first_experts = call_.attribute<std::vector<int>>("first_experts");
    Itinerary::Facts facts = {};
    facts.group_id = call_.attribute<int>("group_id"), facts.rank = stream_.transport().rank();
    facts.layer = call_.attribute<int>("layer");
    facts.num_phases = is_phased ? kMaxPhases : 1;
    for (size_t phase = 1; phase <= kMaxPhases; ++phase) {
      const bool is_listed = is_phased && phase < first_experts.size();
      facts.first_experts[phase] = is_listed ? first_experts[phase] : first_experts.back();
    }
    return facts;
  }

  static Tensors Declined() {
    return {HostTensor({}), HostTensor({}), HostTensor({}),
            HostTensor({}), HostTensor({}), HostTensor({})};
  }

  Tensors Send(const Itinerary& itinerary, const Tensor& ids, const Tensor& scores,
               bool wants_gradient) {
    Departure& tokens = started_->tokens;
    const int64_t count = itinerary.received.total();
    const Tensor row_ids = started_->ids = LentIds(count);
    const Tensor rows = tokens.at_experts = Lent(count, tokens_);
    started_->scores = Lent(count, scores_);
    QueueRows(stream_.transport(), itinerary.sent, ids, itinerary.received, row_ids);
    QueueRows(stream_.transport(), itinerary.sent, scores, itinerary.received, started_->scores);
    stream_.Follow();
    started_->choices_arrived = stream_.Transfer();
    tokens.Start(stream_, itinerary);

    ScatterRows own = layout_.Scatter(Data(tokens_), RowBytes(tokens_), top_k_);
    own.own = tokens.OwnRowsAtExperts(itinerary);
    device_.Launch(own);
    return {rows,
            row_ids,
            layout_.tensor,
            itinerary.Encode(),
            HostTensor({KeepStartedPipeline(std::move(started_))}),
            HostTensor({wants_gradient})};
  }

  const Call& call_;
  const Device device_;
  const ExchangeStream stream_;
  const Tensor x_, scores_, ids_;
  const Tensor tokens_;  // x, as it travels.
  const int32_t num_ranks_, num_experts_, num_slots_, top_k_;
  const OutwardLayout layout_;
  const Tensor by_slot_;
  std::unique_ptr<StartedPipeline> started_ = std::make_unique<StartedPipeline>();
};

Tensors Start(const Call& call) {
  Require(!call.shape("X").empty(), "x must have shape [..., d_model], got a scalar");
  RequireChoices(call.shape("X"), call.shape("Ids"), call.shape("Scores"));
  RequireChoices(call.dtype("X"), call.dtype("Ids"), call.dtype("Scores"));
  RequireSize("the number of phases", call.attribute<std::vector<int>>("first_experts").size() - 1,
              kMaxPhases);
  const int max_tokens = call.attribute<int>("max_tokens");
  return max_tokens > 0 ? Dispatch(call).WithFixedSizes(max_tokens) : Dispatch(call).WithCounts();
}

// The last three inputs have an entry for each expert. "first_experts" holds this rank's first in
// each phase, and then their number. The last three outputs are on the host. All are empty if a
// peer's dispatch is not pipelined.
const Operator kStart{
    "start_pipeline",
    {"X", "Scores", "Ids", "ExpertRanks", "LocalIds", "Phases"},
    Joined({"layer: int", "call: int", "digest: int64_t", "d_hidden: int", "max_tokens: int",
            "is_phased: bool", "first_experts: std::vector<int>", "wants_gradient: bool",
            "wants_x_gradient: bool", "in_fp8: bool"},
           kGroupAttributes),
    {"Rows", "RowIds", "Layout", "Itinerary", "Transfers", "WantsGradient"},
    Start};
const bool kRegistered = Register<kStart>();

}  // namespace

}  // namespace paddle_moe
