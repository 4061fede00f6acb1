#include "host/interrupts.h"

#include <signal.h>
#include <unistd.h>

namespace hybrid_ep {
namespace {

uint64_t* count;
pid_t owner;
struct sigaction previous;

void on_interrupt(int number, siginfo_t* info, void* context) {
  // A forked child does not have the pinned memory.
  if (getpid() == owner) __atomic_fetch_add(count, 1, __ATOMIC_RELEASE);
  if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(number, info, context);
  previous.sa_handler(number);
}

}  // namespace

void count_interrupts(uint64_t* counter) {
  struct sigaction now;
  if (sigaction(SIGINT, nullptr, &now)) return;
  if (now.sa_handler == SIG_DFL || now.sa_handler == SIG_IGN) return;
  // Any other is ours, or may call ours.
  if (count && now.sa_handler != previous.sa_handler) return;
  previous = now;
  count = counter;
  owner = getpid();
  struct sigaction ours = previous;
  ours.sa_sigaction = on_interrupt;
  ours.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &ours, nullptr);
}

}  // namespace hybrid_ep
