// For experts that move between ranks: sending tokens to their copies, and the moving itself.
#include "kernels/copies.h"

#include "comm/transport.h"

namespace paddle_moe {
namespace {

// Also adds each expert's slots to "Load", in place.
struct Choose {
  static Shapes InferShapes(const Call& call) {
    RequireSlotCount("ids", call.shape("Ids"));
    return {call.shape("Ids")};
  }

  static Dtypes InferDtypes(const Call& call) {
    RequireIntegers("ids", call.dtype("Ids"));
    RequireDtype("the table of copies", call.dtype("Table"), DataType::INT32);
    RequireDtype("the experts' load", call.dtype("Load"), DataType::INT64);
    return {DataType::INT32};
  }

  static Tensors Run(const Call& call) {
    const Device device("the layer", call.tensor("Table"));
    const Shape shape = InferShapes(call)[0], table = call.shape("Table");
    const Tensor copies = device.Empty(shape, InferDtypes(call)[0]);
    if (copies.numel() == 0) return {copies};
    RequireRank("the table of copies", table, 2);
    RequireShape("the experts' load", call.shape("Load"), {table[0]});
    const Tensor ids = device.Input("ids", call.tensor("Ids"));
    const Tensor counts = device.Empty({table[0]}, DataType::INT32);
    const Slots slots = AsSlots(ids, table[0]);
    device.Launch(CountSlots{slots, AsIntegers(counts)});
    device.Launch(AddToLoad{Data<int32_t>(counts),
                            device.Read<int64_t>("the experts' load", call.tensor("Load")),
                            slots.num_experts});
    device.Launch(ChooseCopies{.slots = slots,
                               .top_k = shape.empty() ? 1 : static_cast<int32_t>(shape.back()),
                               .table = Data<int32_t>(call.tensor("Table")),
                               .table_width = static_cast<int32_t>(table[1]),
                               .rank = call.attribute<int>("rank"),
                               .copies = Data<int32_t>(copies),
                               .size = slots.size});
    return {copies};
  }
};

// Changes "X" in place, as a matrix with rows of "row_size" elements. A row that receives several
// others becomes their sum. Only the ranks that send or receive take part.
Tensors PullRows(const Call& call) {
  using List = std::vector<int>;
  const Tensor& x = call.tensor("X");
  const Connection connection(call, "the experts' tensor", x);
  const Device& device = connection.device();
  Transport& transport = connection.transport();
  const int64_t row_size = call.attribute<int64_t>("row_size");
  const int64_t row_bytes = row_size * phi::SizeOf(x.dtype());
  const auto row_at = [&](int row) {
    RequireBetween("a row", row, 0, x.numel() / row_size - 1);
    return Data<char>(x) + row * row_bytes;
  };
  const List &sent = call.attribute<List>("sent_rows"), &to = call.attribute<List>("receivers");
  const List &filled = call.attribute<List>("filled_rows"), &from = call.attribute<List>("senders");

  // A row that is filled may also be sent, so all arrive elsewhere first.
  const Tensor arrived = device.Empty({int64_t(filled.size()), row_size}, x.dtype());
  for (size_t i = 0; i < sent.size(); ++i) transport.Send(to[i], row_at(sent[i]), row_bytes);
  for (size_t i = 0; i < filled.size(); ++i) transport.ReceiveRows(from[i], arrived, i, 1);
  transport.Transfer();

  for (size_t first = 0, end = 0; first < filled.size(); first = end) {
    while (end < filled.size() && filled[end] == filled[first]) ++end;
    const char* parts = Data<char>(arrived) + first * row_bytes;
    if (const int32_t count = end - first; count == 1) {
      device.Launch(CopyBytes{parts, row_at(filled[first]), row_bytes});
    } else {
      device.Launch(
          AddUp{device.LayerType(x.dtype()), parts, count, row_at(filled[first]), row_size});
    }
  }
  for (const int row : call.attribute<List>("cleared_rows")) {
    device.Launch(ZeroBytes{row_at(row), row_bytes});
  }
  return {device.Empty({0}, DataType::INT32)};
}

const Operator kChoose =
    Describe<Choose>("choose_copies", {"Ids", "Table", "Load"}, {"rank: int"}, {"Copies"});
const Operator kPull{"pull_rows",
                     {"X"},
                     Joined({"row_size: int64_t", "sent_rows: std::vector<int>",
                             "receivers: std::vector<int>", "filled_rows: std::vector<int>",
                             "senders: std::vector<int>", "cleared_rows: std::vector<int>"},
                            kGroupAttributes),
                     {"Nothing"},
                     PullRows};
const bool kRegistered = Register<kChoose>() && Register<kPull>();

}  // namespace
}  // namespace paddle_moe
