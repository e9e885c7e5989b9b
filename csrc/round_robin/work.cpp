#include "round_robin/work.h"

#include "core/work.h"

namespace pgx::round_robin {
namespace {

WorkPtr joinParts(const RoutedWork::Parts& parts) {
  if (parts.size() == 1) {
    return parts[0].second;
  }
  std::vector<WorkPtr> works;
  for (const auto& [index, work] : parts) {
    works.push_back(work);
  }
  return joinWorks(-1, std::move(works));
}

}  // namespace

RoutedWork::RoutedWork(Parts parts, std::shared_ptr<Children> children, const Label& label,
                       bool onCpu, std::unique_ptr<Ending> ending)
    : c10d::Work(-1, parts[0].second->retrieveOpType()),
      parts_(std::move(parts)),
      inner_(joinParts(parts_)),
      children_(std::move(children)),
      label_(label),
      onCpu_(onCpu),
      ending_(std::move(ending)) {}

void RoutedWork::finishOnStream(c10::Device device) {
  wait(kNoTimeout);
  ending_->finished.emplace(device);
}

bool RoutedWork::isCompleted() {
  if (!waited_ && !inner_->isCompleted()) {
    return false;
  }
  if (const std::exception_ptr error = inner_->exception()) {
    onError(error, failedChild(false));
  } else if (ending_ && ending_->finished && !ending_->finished->reached()) {
    return false;
  } else {
    finish();
  }
  return true;
}

bool RoutedWork::wait(std::chrono::milliseconds timeout) {
  auto part = parts_.begin();
  try {
    // Some of Gloo's handles write their result in every wait. On a GPU, each orders its stream.
    if (!waited_) {
      setWatched(true);
      for (const SharedTimeout shared(timeout); part != parts_.end(); ++part) {
        part->second->wait(shared.left());
      }
      waited_ = onCpu_;
    }
  } catch (const std::exception& thrown) {
    // Giving up is a c10::Error. Ctrl-C is none, nor is what Gloo throws without recording it.
    if (timeout == kNoTimeout || dynamic_cast<const c10::Error*>(&thrown) == nullptr) {
      std::rethrow_exception(onError(std::current_exception(), part->first));
    }
    // It may have given up on one part while another had failed.
    if (const std::exception_ptr failure = inner_->exception()) {
      std::rethrow_exception(onError(failure, failedChild(false)));
    }
    setWatched(false);
    throw;
  }
  finish();
  followEnding();
  c10d::Work::synchronize();
  return true;
}

void RoutedWork::synchronize() {
  const GilRelease unlocked;
  wait(kNoTimeout);
}

void RoutedWork::blockCurrentStream() {
  children_->areNccl() ? synchronize()
                       : c10d::Work::blockCurrentStream();  // that trusts the future
}

Tensors RoutedWork::result() {
  if (ending_) {
    return ending_->results;
  }
  const bool inCallbacks = waited_ && !inner_->isCompleted();  // Gloo's
  return inCallbacks ? inner_->getFuture()->value().toTensorVector() : inner_->result();
}

c10::intrusive_ptr<c10::ivalue::Future> RoutedWork::getFuture() {
  const auto future = inner_->getFuture();
  // This comes before the user's callbacks, which may start calls that must follow this one. They
  // could not wait for it: Gloo completes a handle only after the callbacks of its future.
  auto settle = [self = c10::intrusive_ptr<RoutedWork>::reclaim_copy(this)](
                    c10::ivalue::Future& done) -> std::exception_ptr {
    if (done.hasError()) {
      return self->onError(done.exception_ptr(), self->failedChild(true));
    }
    self->waited_ = self->onCpu_;
    // On a GPU the call may still run, as may those before a barrier, and later ones must follow.
    if (self->onCpu_) {
      self->finish();
    } else if (self->children_->areNccl()) {
      self->followEnding();
    } else {
      self->runEnding();
    }
    return nullptr;
  };
  if (onCpu_) {
    setWatched(true);
  }
  // The child's own future is complete when its work is. Only a call with an ending needs another.
  if (!ending_) {
    future->addCallback([settle](c10::ivalue::Future& done) { settle(done); });
    return future;
  }
  return future->then(
      [settle, results = ending_->results](c10::ivalue::Future& done) {
        if (const std::exception_ptr error = settle(done)) {
          std::rethrow_exception(error);
        }
        std::vector storages = done.storages();  // a future orders only where it has some
        for (const at::Tensor& result : results) {
          storages.push_back(result.storage().getWeakStorageImpl());
        }
        return std::tuple(c10::IValue(results), std::move(storages));
      },
      c10::ListType::ofTensors());
}

size_t RoutedWork::failedChild(bool inCallback) const {
  const auto culprit = std::ranges::find_if(parts_, [&](const auto& part) {
    return inCallback ? parts_.size() > 1 && part.second->getFuture()->hasError()
                      : part.second->exception() != nullptr;
  });
  return (culprit == parts_.end() ? parts_[0] : *culprit).first;
}

std::exception_ptr RoutedWork::onError(const std::exception_ptr& error, size_t child) {
  const GilRelease unlocked;
  const std::exception_ptr explained = children_->onError(error, child, label_);
  children_->forget(this);
  return explained;
}

void RoutedWork::runEnding() {
  if (!ending_) {
    return;
  }
  const GilRelease unlocked;
  // Dropped at once, since a barrier's holds the calls before it.
  std::call_once(finished_, [&] {
    if (const auto finish = std::exchange(ending_->finish, nullptr)) {
      finish();
    }
  });
}

void RoutedWork::followEnding() const {
  if (ending_ && ending_->finished) {
    ending_->finished->precedeCurrentStream();
  }
}

void RoutedWork::finish() {
  runEnding();
  children_->history->log.end(label_.line, Logbook::State::Done);
  children_->forget(this);
}

}  // namespace pgx::round_robin
