#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "core/callback_pool.h"
#include "core/fork_guard.h"
#include "core/operation.h"

namespace pgx {

// The handle of a task. Whoever waits on it helps to drive it.
class Work final : public c10d::Work {
 public:
  Work(int rank, const Request& request, std::shared_ptr<Task> task, std::shared_ptr<Driver> driver,
       std::shared_ptr<CallbackPool> callbacks);

  bool isCompleted() override;
  bool isSuccess() const override { return !task_->error(); }
  std::exception_ptr exception() const override { return task_->error(); }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(Timeout timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  uint64_t getSequencenumber() const override { return sequence_; }

 private:
  struct Promise;
  void settleFuture();

  const std::shared_ptr<Task> task_;
  const std::shared_ptr<Driver> driver_;
  const std::shared_ptr<CallbackPool> callbacks_;
  const std::vector<at::Tensor> results_;
  const uint64_t sequence_;
  const ForkGuard fork_;
  std::shared_ptr<Promise> promise_;  // made on demand; guarded by mutex_
};

// Of a list of tensors on that device.
c10::intrusive_ptr<c10::ivalue::Future> makeFuture(c10::Device device);
c10d::OpType opTypeOf(Kind kind);

// One wait's timeout, for several handles in turn.
class SharedTimeout {
 public:
  explicit SharedTimeout(Timeout whole)
      : whole_(whole), start_(whole == kNoTimeout ? Clock::time_point() : Clock::now()) {}

  Timeout left() const {
    return whole_ == kNoTimeout
               ? kNoTimeout
               : std::max(whole_ - std::chrono::duration_cast<Timeout>(Clock::now() - start_),
                          Timeout(1));
  }

 private:
  const Timeout whole_;
  const Clock::time_point start_;
};

// One handle for all the calls of a coalescing block.
c10::intrusive_ptr<c10d::Work> joinWorks(int rank,
                                         std::vector<c10::intrusive_ptr<c10d::Work>> works);

}  // namespace pgx
