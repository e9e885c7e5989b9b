#include "round_robin/work.h"

namespace pgx::round_robin {

bool RoutedWork::isCompleted() {
  if (!inner_->isCompleted()) {
    return false;
  }
  const std::exception_ptr error = inner_->exception();
  error ? onError(error) : finish();
  children_->forget(this);
  return true;
}

bool RoutedWork::wait(std::chrono::milliseconds timeout) {
  try {
    // Some of Gloo's handles write their result in every wait. On a GPU, each orders its stream.
    if (!waited_) {
      inner_->wait(timeout);
      waited_ = onCpu_;
    }
  } catch (...) {
    // A wait that only gave up leaves the call pending.
    if (timeout == kNoTimeout || inner_->isCompleted()) {
      onError(std::current_exception());
      children_->forget(this);
    }
    throw;
  }
  finish();
  children_->forget(this);
  c10d::Work::synchronize();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> RoutedWork::getFuture() {
  const auto future = inner_->getFuture();
  // The child's own future is complete when its work is. Only a call with an ending needs another.
  if (!ending_) {
    future->addCallback([children = children_, indices = indices_](c10::ivalue::Future& done) {
      if (done.hasError()) {
        children->onError(done.exception_ptr(), {indices.data(), indices.size()});
      }
    });
    return future;
  }
  return future->then(
      [self = c10::intrusive_ptr<RoutedWork>::reclaim_copy(this)](c10::ivalue::Future& done) {
        if (done.hasError()) {
          self->onError(done.exception_ptr());
          std::rethrow_exception(done.exception_ptr());
        }
        self->finish();
        return c10::IValue(self->ending_->results);
      },
      c10::ListType::ofTensors());
}

void RoutedWork::onError(const std::exception_ptr& error) {
  children_->onError(error, {indices_.data(), indices_.size()});
}

void RoutedWork::finish() {
  if (ending_ && ending_->finish) {
    std::call_once(finished_, ending_->finish);
  }
}

}  // namespace pgx::round_robin
