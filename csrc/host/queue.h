// One buffer's launches: on which stream they go, and in which order across streams.
#pragma once

#include <optional>

#include "host/driver.h"
#include "kernels/plan.h"

namespace hybrid_ep {

class Queue {
 public:
  // Loads every kernel. The last two are the launcher's.
  Queue(int ordinal, int sms, bool early);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // An operation's launches lie between these two. It runs after the one before, on any stream.
  // `begin` returns whether the stream is being captured.
  bool begin(uint64_t stream);
  void end();

  // Whether every operation launched outside a graph has finished.
  bool idle() const;

  // Waits, for a moment at most, until so many words of news have arrived or `*stop != 0`; returns
  // whether either happened. Throws if the stream has faulted. `stop` is in pinned memory too.
  bool await(const HostCounts& news, int words, const int64_t* stop);

  Launcher launcher{};
  bool has_bulk = false;
  bool was_captured = false;
  bool recorded = false;  // the operation's event covers every launch so far

 private:
  cudaError_t record();

  // An event recorded during a capture means nothing outside that capture, so there are two.
  struct Last {
    cudaEvent_t event = nullptr;
    cudaStream_t stream = nullptr;
    unsigned long long capture = 0;
  };

  Context context_;
  std::optional<Context::Scope> scope_;
  Last eager_;
  Last captured_;
  Last* current_ = nullptr;
};

}  // namespace hybrid_ep
