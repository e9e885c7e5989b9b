#pragma once

#include <deque>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/health.h"
#include "core/history.h"
#include "core/operation.h"
#include "round_robin/footprint.h"

namespace pgx::round_robin {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using Tensors = std::vector<at::Tensor>;

constexpr const char* kBackendName = "pgx_round_robin";

// Whether the backend says so. Gloo never does.
bool hasFailed(c10d::Backend& backend);

// The backends that do the work, and the collectives that may still run on them. Handles share it
// with the group, which they may outlive.
class Children {
 public:
  // `lenders` are the groups that the backends belong to. Without them, they are owned.
  Children(std::vector<BackendPtr> backends,
           const std::vector<c10::intrusive_ptr<c10d::ProcessGroup>>& lenders,
           std::shared_ptr<History> history);

  size_t size() const { return size_; }
  bool includeGloo() const { return std::ranges::count(gloo_, true) != 0; }
  // Then they take batches, a wait only orders a stream, and a future is complete from the start.
  bool areNccl() const { return nccl_; }
  bool failed() const { return health_.failed(); }
  // Raises if the group has failed, or if that child was destroyed.
  BackendPtr get(size_t index) const;
  std::vector<BackendPtr> owned() const;
  // Ends the group, unless the call is a message and that child can go on: after a collective's
  // error the ranks may no longer take the same turns. Returns the error for the caller, which
  // for Gloo's is a DistBackendError in its place.
  std::exception_ptr onError(const std::exception_ptr& error, size_t index, const Label& label);
  void close(const std::string& reason, bool abort);

  void track(WorkPtr work, Footprint footprint);
  void forget(const c10d::Work* work);
  // Those that a call must follow. Without a footprint, all.
  std::vector<WorkPtr> unfinished(const Footprint* footprint);
  bool anyUnfinished() const { return tracked_ != 0; }

  const std::shared_ptr<History> history;

 private:
  struct Pending {
    WorkPtr work;
    Footprint footprint;
  };

  void dropAbandoned();

  const size_t size_;
  const bool nccl_;
  std::vector<bool> gloo_;  // by child
  std::vector<std::pair<std::string, const c10d::ProcessGroup*>> lenders_;
  Health health_;
  mutable std::mutex mutex_;  // never held while a child is called or a tensor is freed
  std::vector<BackendPtr> backends_;
  std::deque<Pending> pending_;
  std::atomic<size_t> tracked_{0};
};

}  // namespace pgx::round_robin
