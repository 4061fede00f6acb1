// One buffer's launches: on which stream they go, and in which order across streams.
#pragma once

#include <optional>

#include "host/driver.h"

namespace hybrid_ep {

class LaunchContext {
 public:
  // Loads every kernel.
  LaunchContext(int device, int sms);
  ~LaunchContext();
  LaunchContext(const LaunchContext&) = delete;
  LaunchContext& operator=(const LaunchContext&) = delete;

  // An operation's launches lie between these two. It runs after the one before, on any stream.
  void begin(uintptr_t stream);
  void end();

  // For the operation's next launch.
  const Launcher& launcher() {
    recorded_ = false;
    return launcher_;
  }
  // Records the operation's event now, so that `end` need not if no launch follows.
  void record();
  // Throws if a kernel on the operation's stream has faulted.
  void check_stream() const;

  bool is_capturing(uintptr_t stream) const;
  bool was_captured() const { return was_captured_; }
  // Whether every operation launched outside a graph has finished.
  bool idle() const;

  // Whether the movers use TMA where rows allow it. It stays false on a GPU that has none.
  bool tma() const { return launcher_.tma; }
  void set_tma(bool tma) { launcher_.tma = tma && launcher_.is_hopper; }

 private:
  // An event recorded during a capture means nothing outside that capture, so there are two.
  struct Last {
    cudaEvent_t event = nullptr;
    cudaStream_t stream = nullptr;
    unsigned long long capture = 0;
  };

  Context context_;
  std::optional<Context::Scope> scope_;
  Launcher launcher_{};
  Last eager_;
  Last captured_;
  Last* current_ = nullptr;
  bool was_captured_ = false;
  bool recorded_ = false;  // the operation's event covers every launch so far
};

}  // namespace hybrid_ep
