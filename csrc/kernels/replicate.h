// The mover of replicas. Its tokens are pieces of the experts, and it needs no table of them. A
// replica passes through the window of the rank that has borrowed it, so a window needs room for
// only its own slots, however many replicas this rank's experts have. The owner pushes the weights,
// and pulls the gradients.
#pragma once

#include "kernels/movers.h"

namespace hybrid_ep {

// The same on every rank, whatever its alignment, so that all cut the same chunks.
constexpr int kReplicaPieceBytes = 6144;
constexpr int kMaxListedExperts = 256;

// One pass: the same `bytes` of each expert.
struct ReplicateParams {
  Mover mover;
  Replicas replicas;
  int local_experts;
  int first_expert;  // of this rank's; the pass leaves all but `count` of them alone
  int count;
  Matrix slots;    // the caller's: [spare experts, bytes]
  Matrix windows;  // likewise, in local rank 0's window
  int64_t bytes;
  char* experts[kMaxListedExperts];  // [count][bytes]
};

// slots[s] = the expert that the slot has borrowed, or zeros.
void copy_replicas(const ReplicateParams& params, const Launcher& launcher);
// experts[e] += the sum of its replicas' slots, in fp32 and in the order of their rows.
void sum_replicas(const ReplicateParams& params, Type type, const Launcher& launcher);

void load_replicate(const Launcher& launcher);

}  // namespace hybrid_ep
