#pragma once

#include <thread>

#include "core/types.h"

namespace pgx::nccl {

// Calls `done` until it returns true. Each pause adds an eighth to the wait so far, at most
// `longest`.
template <typename Done>
void pollUntil(Done done, Clock::duration longest = std::chrono::milliseconds(1)) {
  // The kernel would stretch a shorter sleep to about this.
  constexpr std::chrono::microseconds kShortestSleep{50};
  for (const auto start = Clock::now(); !done();) {
    const auto pause = std::min((Clock::now() - start) / 8, longest);
    pause < kShortestSleep ? std::this_thread::yield() : std::this_thread::sleep_for(pause);
  }
}

}  // namespace pgx::nccl
