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

void count_interrupts(uint64_t address) {
  if (count || sigaction(SIGINT, nullptr, &previous)) return;
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) return;
  count = reinterpret_cast<uint64_t*>(address);
  owner = getpid();
  struct sigaction ours = previous;
  ours.sa_sigaction = on_interrupt;
  ours.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &ours, nullptr);
}

}  // namespace hybrid_ep
