// Python hears of Ctrl-C only when its main thread runs, which it cannot while it waits for a
// device that is waiting for a peer. So the signal is also counted where the barrier can see it.
#pragma once

#include <cstdint>

namespace hybrid_ep {

// From now on SIGINT adds one to `*counter`, and then goes to the handler that it had.
// A handler that is set later replaces both; if the first is put back, this may be called again.
void count_interrupts(uint64_t* counter);

}  // namespace hybrid_ep
