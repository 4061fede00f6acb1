// A buffer's statistics. They lie in its window and only kernels write them, so a graph's replays
// count too, and the host never waits. Mirrored by `Counters` in hybrid_ep/_core/status.py.
#pragma once

#include "tables.h"

namespace hybrid_ep {

using Counter = unsigned long long;

struct Counters {
  Counter calls;
  Counter rows_received;
  Counter network_bytes;
  Counter mover_ns;                     // time in the movers
  Counter span_ns;                      // internode: time from first to last step of operations
  Counter wait_ns;                      // time waiting for any peer
  Counter rail_wait_ns;                 // of that, for the rail's opening handshake
  Counter waited_for_ns[kMaxNodeSize];  // of that, for each local rank
  Counter began;                        // when the current operation began
  Counter stepped;                      // when the last mover or wait ended
};

}  // namespace hybrid_ep
