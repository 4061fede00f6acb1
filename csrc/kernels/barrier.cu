#include "device/barrier.cuh"

namespace hybrid_ep {
namespace {

__global__ void meet_kernel(const BarrierParams p) {
  wait_for_previous_kernel();
  meet_node(p);
  // Only now, or the mover would hold its SMs while a rank is late.
  let_next_kernel_start();
}

__global__ void acquire_input_kernel(const BarrierParams p) {
  const Control& mine = own_control(p);
  const uint64_t epoch = mine.pulled;
  const auto has_pulled = [&](int peer) { return load_acquire(&mine.from[peer].pulled) >= epoch; };
  if (!mine.failed && await</*kTimed=*/true>(p, has_pulled)) return;
  // Passes on what lane 0 has written of the failure.
  __syncwarp();
  tell_peers(p, [&](Mailbox& box) {
    for (int word = 0; word < kRankWords; ++word) box.missing[word] = p.status->missing[word];
    // Orders the missing ranks before the flag.
    store_release(&box.invalidated, 1);
  });
  // Orders the flags before the caller's fill, so a peer that reads new data finds its flag set.
  __threadfence_system();
}

__global__ void leave_kernel(const BarrierParams p) { leave_group(p); }

}  // namespace

void meet(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch_early(meet_kernel, params, 1, 32);
}

void acquire_input(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(acquire_input_kernel, params, 1, 32);
}

void leave(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(leave_kernel, params, 1, 32);
}

void load_barrier(const Launcher& launcher) {
  for (auto kernel : {meet_kernel, acquire_input_kernel, leave_kernel}) launcher.load(kernel);
}

}  // namespace hybrid_ep
