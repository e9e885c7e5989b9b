// How a group fails, below the layer that knows torch's exceptions.
#pragma once

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/types.h"

namespace pgx {

// The ranks are out of step, or may be. The group cannot be used again.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Calls that do not fit together were refused, and the group still works.
struct Disagreement : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Remembers the first failure of a group. Every wait looks here, so one failure ends them all.
class Health {
 public:
  bool failed() const { return failed_.load(std::memory_order_acquire); }
  void fail(const std::string& reason);
  // Only once it has failed.
  const std::string& reason() const { return reason_; }
  void check() const {
    if (failed()) [[unlikely]] {
      refuse();
    }
  }

 private:
  [[noreturn]] void refuse() const;

  std::atomic<bool> failed_{false};
  std::once_flag first_;
  std::string reason_;
};

// Each takes ranks of the group; none means "any rank".
Failure timedOut(Timeout timeout, const std::vector<int>& missing);
Failure departed(const std::vector<int>& ranks);

}  // namespace pgx
