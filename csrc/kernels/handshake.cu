#include "device/handshake.cuh"

namespace hybrid_ep {
namespace {

__global__ void write_handshake_kernel(const __grid_constant__ HandshakeParams params) {
  wait_for_previous_kernel();
  write_handshakes(params, begin_handshake(params), /*slot=*/0, [](int, int*) {});
}

__global__ void check_handshake_kernel(const __grid_constant__ HandshakeParams params) {
  compare_handshakes(params, /*slot=*/0);
  end_check(params);
}

}  // namespace

void write_handshake(const HandshakeParams& params, const Launcher& launcher) {
  launcher.launch_early(write_handshake_kernel, params, 1, 32);
}

void check_handshake(const HandshakeParams& params, const Launcher& launcher) {
  launcher.launch(check_handshake_kernel, params, 1, 32);
}

void load_handshake(const Launcher& launcher) {
  for (auto kernel : {write_handshake_kernel, check_handshake_kernel}) launcher.load(kernel);
}

}  // namespace hybrid_ep
