#pragma once

#include "round_robin/children.h"

namespace pgx::round_robin {

// The handle of a call on one child or several. It tells the group how the call ended.
class RoutedWork final : public c10d::Work {
 public:
  using Parts = c10::SmallVector<std::pair<size_t, WorkPtr>, 2>;  // each child and its handle

  // What a call that was cut up or copied needs at its end.
  struct Ending {
    Tensors results;
    std::function<void()> finish;
  };

  RoutedWork(Parts parts, std::shared_ptr<Children> children, const Label& label, bool onCpu,
             std::unique_ptr<Ending> ending = nullptr);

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
  std::exception_ptr onError(const std::exception_ptr& error, bool inCallback = false);
  void finish();
  void setWatched(bool watched) { children_->history->log.setWatched(label_.line, watched); }

  const Parts parts_;
  const WorkPtr inner_;
  const std::shared_ptr<Children> children_;
  const Label label_;
  const bool onCpu_;
  const std::unique_ptr<Ending> ending_;
  std::atomic<bool> waited_{false};
  std::once_flag finished_;
};

}  // namespace pgx::round_robin
