#include "kernels/dispatch.h"

#include "kernels/cpu/items.h"

namespace paddle_moe {

void Run(const LookUpDestinations& task, Cpu) { cpu::RunItems(task); }
void Run(const RecordTraffic& task, Cpu) { cpu::RunItems(task); }
void Run(const LabelSentTokens& task, Cpu) { cpu::RunItems(task); }

}  // namespace paddle_moe
