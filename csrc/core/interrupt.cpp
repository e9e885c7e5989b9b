#include "core/interrupt.h"

#include <atomic>
#include <csignal>

namespace pgx {
namespace {

std::atomic<uint64_t> interrupts{0};
std::atomic<void (*)(int)> pythonsHandler{nullptr};

}  // namespace

void countInterrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto current = action.sa_handler;
  // Any handler but the first may have been put in front of this one, and would call it back.
  if ((action.sa_flags & SA_SIGINFO) || current == SIG_DFL || current == SIG_IGN ||
      (pythonsHandler != nullptr && current != pythonsHandler)) {
    return;
  }
  pythonsHandler = current;
  action.sa_handler = [](int signal) {
    pythonsHandler.load()(signal);
    ++interrupts;
  };
  sigaction(SIGINT, &action, nullptr);
}

uint64_t interruptCount() {
  return interrupts;
}

void raiseToCaller(const std::exception_ptr& error) {
  interpreter.raiseIfInterrupted();
  std::rethrow_exception(error);
}

}  // namespace pgx
