// A buffer's statistics. They lie in its window and only kernels write them, so that a graph's
// replays count too, and the host never waits. Mirrored by `Counters` in hybrid_ep/_counters.py.
#pragma once

#include "tables.h"

namespace hybrid_ep {

using Counter = unsigned long long;

struct Counters {
  Counter calls;
  Counter rows_received;
  Counter network_bytes;
  Counter mover_ns;                     // in the movers
  Counter span_ns;                      // between nodes: in operations, from first to last step
  Counter wait_ns;                      // for any peer
  Counter rail_wait_ns;                 // of that, for the rail's first notes
  Counter waited_for_ns[kMaxNodeSize];  // and for each rank of the node
  Counter began;                        // when this operation did
  Counter stepped;                      // when the last mover or wait ended
};

}  // namespace hybrid_ep
