// A buffer's statistics. They lie in its window and only kernels write them, so a graph's replays
// count too, and the host never waits. Mirrored in hybrid_ep/_core/counters.py.
#pragma once

#include "tables.h"

namespace hybrid_ep {

using Counter = unsigned long long;

struct Counters {
  Counter calls;
  Counter rows_received;
  Counter rows_dropped;
  Counter network_bytes;
  Counter mover_ns;                     // time in the movers
  Counter span_ns;                      // internode: time from first to last step of operations
  Counter wait_ns;                      // time waiting for any peer
  Counter rail_wait_ns;                 // of that, for the rail's opening handshake
  Counter waited_for_ns[kMaxNodeSize];  // of that, for each local rank
  Counter began;                        // when the current operation began
  Counter stepped;                      // when the last mover or wait ended
};

// A dispatch, or a combine's backward pass, and the time until the next call's rows can move. That
// is when the experts run, and when the ranks that have fewer rows wait for the others.
struct Sample {
  Counter number;        // of the dispatch, from 1; the same on every rank
  uint32_t rows;         // real ones that came here
  uint32_t routed_rows;  // and that would have, without balancing
  Counter forward;
  Counter waited_ns;  // `Counters::wait_ns` at its start
  Counter span_ns;    // 0 until the next call
  Counter wait_ns;    // of that
};

constexpr int kSamples = 512;

// Totals cannot show a hot rank that changes from call to call, so some calls are kept whole: all
// of the first kSamples, and from then on a random choice, which every rank makes alike.
struct History {
  Counter dispatches;
  // The host zeroes the rest when the statistics are reset.
  Counter since_reset;     // dispatches
  Counter first_at;        // when the first call was counted
  Counter last_at;         // and the last
  Counter last_waited_ns;  // `Counters::wait_ns` then
  Counter open;            // 1 + the index of the sample that the next call ends, or 0
  Sample samples[kSamples];
};

}  // namespace hybrid_ep
