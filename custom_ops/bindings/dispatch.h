// What the dispatch operators share with the combine operator.
#pragma once

#include "comm/all_to_all.h"

namespace paddle_moe {

// The name that exported models know `TokenCounts` by.
constexpr char kTokenCounts[] = "ParcelCounts";

// The all-to-all of an earlier dispatch, from its "Ids", "Layout" and token counts.
inline AllToAll ResumeAllToAll(const Connection& connection, const Call& call) {
  return {connection.transport(),
          call.shape("Ids"),
          {call.tensor("Layout")},
          TokenCounts::Decode(call.tensor(kTokenCounts))};
}

}  // namespace paddle_moe
