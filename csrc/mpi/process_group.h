#pragma once

#include "core/backend.h"
#include "core/callback_pool.h"
#include "core/fork_guard.h"
#include "mpi/collective_queue.h"
#include "mpi/messenger.h"
#include "shm/segment.h"

namespace pgx::mpi {

struct Engine;

class ProcessGroupMPIX : public Backend {
 public:
  static constexpr const char* kName = "pgx_mpi";

  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options(kName) {}
    // An override from torch 2.14 on.
    virtual c10::intrusive_ptr<c10d::Backend::Options> clone() const {
      return c10::make_intrusive<Options>(*this);
    }

    bool sharedMemory = true;
    std::optional<bool> comparesCalls;  // unset leaves it to TORCH_DISTRIBUTED_DEBUG
    size_t maxPart = 0;                 // for tests; see shm::Layout
  };

  // How the ranks reach each other. torch_pgx/_mpi/connect.py makes them agree on it.
  struct Wiring {
    int rank;
    int size;
    bool crowded;
    std::shared_ptr<shm::Segment> segment;  // of this host's ranks, if they share memory
    std::vector<int> mpiRanks;              // empty for a group that needs no MPI
    int mpiTag;
    std::vector<int> hostOf;  // as for Placement; empty for a group on one host
  };

  ProcessGroupMPIX(const Wiring& wiring, c10::intrusive_ptr<Options> options);
  ~ProcessGroupMPIX() override;

  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override { return options_; }
  void setTimeout(Timeout timeout) override;
  // Lets queued collectives finish. Sends and receives that nobody waited for end with an error.
  void shutdown() override;
  void abort() override;
  void close(Timeout grace, const std::string& reason) override;

  bool usesSharedMemory() const { return usesSharedMemory_; }
  bool usesMpi() const;
  bool failed() const;

 private:
  class CollectiveJob;
  class TensorMessage;

  WorkPtr start(const Request& request) override;

  const c10::intrusive_ptr<Options> options_;
  const bool usesSharedMemory_;
  const ForkGuard fork_;
  const std::shared_ptr<Engine> engine_;
  const std::shared_ptr<CollectiveQueue> queue_;
  const std::shared_ptr<CallbackPool> callbacks_ = std::make_shared<CallbackPool>();
  std::shared_ptr<Messenger> messenger_;
  std::atomic<bool> closed_{false};
};

}  // namespace pgx::mpi
