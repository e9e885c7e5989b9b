#include "core/health.h"

namespace pgx {
namespace {

std::string list(const std::vector<int>& ranks) {
  if (ranks.empty()) {
    return "any rank";
  }
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (size_t i = 0; i < ranks.size(); ++i) {
    text.append(i == 0 ? " " : ", ").append(std::to_string(ranks[i]));
  }
  return text;
}

}  // namespace

void Health::fail(const std::string& reason) {
  std::call_once(first_, [&] {
    reason_ = reason;
    failed_.store(true, std::memory_order_release);
  });
}

void Health::refuse() const {
  throw Failure("the group can no longer be used: " + reason_);
}

Failure timedOut(Timeout timeout, const std::vector<int>& missing) {
  return Failure("timed out after " + std::to_string(timeout.count()) + " ms waiting for " +
                 list(missing) +
                 " of the group. Check that the other ranks make the matching call, or raise the "
                 "group's timeout.");
}

Failure departed(const std::vector<int>& ranks) {
  return Failure(list(ranks) +
                 " of the group exited, failed or destroyed the group without making the matching "
                 "call. Look there for the first error.");
}

}  // namespace pgx
