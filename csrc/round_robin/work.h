#pragma once

#include "round_robin/children.h"

namespace pgx::round_robin {

// The handle of a call on one child or several. It tells the group how the call ended.
class RoutedWork final : public c10d::Work {
 public:
  using Indices = c10::SmallVector<size_t, 4>;

  // What a call that was cut up or copied needs at its end.
  struct Ending {
    Tensors results;
    std::function<void()> finish;
  };

  RoutedWork(WorkPtr inner, std::shared_ptr<Children> children, Indices indices, bool onCpu,
             std::unique_ptr<Ending> ending = nullptr)
      : c10d::Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        children_(std::move(children)),
        indices_(std::move(indices)),
        onCpu_(onCpu),
        ending_(std::move(ending)) {}

  bool isCompleted() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  Tensors result() override { return ending_ ? ending_->results : inner_->result(); }

  bool isSuccess() const override { return !inner_->exception(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  void abort() override { inner_->abort(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }

 private:
  void onError(const std::exception_ptr& error);
  void finish();

  const WorkPtr inner_;
  const std::shared_ptr<Children> children_;
  const Indices indices_;
  const bool onCpu_;
  const std::unique_ptr<Ending> ending_;
  std::atomic<bool> waited_{false};
  std::once_flag finished_;
};

}  // namespace pgx::round_robin
