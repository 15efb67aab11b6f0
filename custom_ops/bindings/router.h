// What the router operator shares with the layer operator.
#pragma once

#include "bindings/router_pass.h"
#include "bindings/router_settings.h"

namespace paddle_moe {

RouterSettings SettingsOf(const Call& call);

// Where the router runs, and with which grouped GEMM.
Device RouterDevice(const Call& call);

// Checks "X", the router's operands and its optional inputs. The losses' weights are multiplied by
// `loss_factor`.
RouterPass ReadRouter(const Device& device, const Call& call, float loss_factor = 1);

}  // namespace paddle_moe
