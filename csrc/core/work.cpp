#include "core/work.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

namespace pgx {
namespace {

using Future = c10::ivalue::Future;

class JoinedWork final : public c10d::Work {
 public:
  JoinedWork(int rank, std::vector<c10::intrusive_ptr<c10d::Work>> works)
      : c10d::Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override {
    return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    for (const auto& work : works_) {
      if (auto error = work->exception()) {
        return error;
      }
    }
    return nullptr;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const auto& work : works_) {
      std::ranges::move(work->result(), std::back_inserter(all));
    }
    return all;
  }

  bool wait(Timeout timeout) override {
    for (const SharedTimeout shared(timeout); const auto& work : works_) {
      work->wait(shared.left());
    }
    return true;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    c10::List<c10::intrusive_ptr<Future>> futures(
        c10::FutureType::create(c10::ListType::ofTensors()));
    c10::Device device = c10::kCPU;
    for (const auto& work : works_) {
      const auto future = work->getFuture();
      device = future->devices().empty() ? device : future->devices()[0];
      futures.push_back(future);
    }
    auto joined = makeFuture(device);
    c10::collectAll(futures)->addCallback([joined, futures, device](Future& all) {
      if (all.hasError()) {
        return joined->setError(all.exception_ptr());
      }
      const c10::DeviceGuard guard(device);
      // NCCL's futures are complete from the start, and the caller's stream must not wait for them.
      c10::OptionalStreamGuard aside;
      if (!device.is_cpu()) {
        const c10::impl::VirtualGuardImpl api(device.type());
        aside.reset_stream(api.getStreamFromGlobalPool(device));
      }
      std::vector<at::Tensor> tensors;
      std::vector<Future::WeakStorage> storages;  // a future orders only where it has some
      for (const c10::intrusive_ptr<Future> future : futures) {
        future->wait();  // orders this stream, on which `joined` completes
        std::ranges::copy(future->storages(), std::back_inserter(storages));
        if (const c10::IValue value = future->value(); value.isTensorList()) {  // a barrier's isn't
          std::ranges::move(value.toTensorVector(), std::back_inserter(tensors));
        }
      }
      joined->markCompleted(tensors, std::move(storages));
    });
    return joined;
  }

 private:
  const std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

}  // namespace

c10::intrusive_ptr<Future> makeFuture(c10::Device device) {
  return c10::make_intrusive<Future>(c10::ListType::ofTensors(), device.is_cpu()
                                                                     ? std::vector<c10::Device>()
                                                                     : std::vector{device});
}

c10d::OpType opTypeOf(Kind kind) {
  using enum c10d::OpType;
  static constexpr c10d::OpType kTypes[] = {BARRIER,        BROADCAST, ALLREDUCE, _ALLREDUCE_SPARSE,
                                            REDUCE,         ALLGATHER, GATHER,    SCATTER,
                                            REDUCE_SCATTER, ALLTOALL,  SEND,      RECV};
  return kTypes[static_cast<size_t>(kind)];
}

// The callback pool settles the future, unless a waiter gets there first.
struct Work::Promise {
  void settle(const std::exception_ptr& error) {
    if (!claimed.exchange(true)) {
      const c10::OptionalDeviceGuard guard(device());  // see Note [Current device]
      error ? future->setError(error) : future->markCompleted(results);
    }
  }

  std::optional<c10::Device> device() const {
    return future->devices().empty() ? std::nullopt : std::optional(future->devices()[0]);
  }

  c10::intrusive_ptr<Future> future;
  std::vector<at::Tensor> results;
  std::atomic<bool> claimed{false};
};

Work::Work(int rank, const Request& request, std::shared_ptr<Task> task,
           std::shared_ptr<Driver> driver, std::shared_ptr<CallbackPool> callbacks)
    : c10d::Work(rank, opTypeOf(request.kind())),
      task_(std::move(task)),
      driver_(std::move(driver)),
      callbacks_(std::move(callbacks)),
      results_(request.results()),
      sequence_(request.sequence) {}

bool Work::isCompleted() {
  fork_.check();
  if (!task_->done()) {
    task_->onWanted();
    driver_->hurry(*task_);
    return false;
  }
  settleFuture();
  return true;
}

int Work::sourceRank() const {
  TORCH_CHECK(opType_ == c10d::OpType::RECV && task_->done(),
              "Only a completed receive has a source rank. Call wait() first.");
  return static_cast<const Message&>(*task_).envelope.peer;
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(task_->done(), "The operation has no result yet. Call wait() first.");
  if (auto error = task_->error()) {
    std::rethrow_exception(error);
  }
  return results_;
}

bool Work::wait(Timeout timeout) {
  fork_.check();
  if (!task_->done() && timeout == kNoTimeout) {
    task_->onWanted();
    driver_->drive(*task_);
  } else if (!task_->done()) {
    // A collective cannot be put down half done, so a caller who may give up does not drive.
    task_->onWanted();
    driver_->hurry(*task_);
    TORCH_CHECK_WITH(DistBackendError, task_->waitFor(timeout, driver_->health()),
                     "wait() timed out after ", timeout.count(),
                     " ms. The operation is still pending: wait for it again.");
  }
  settleFuture();
  if (auto error = task_->error()) {
    raiseToCaller(error);
  }
  synchronize();
  return true;
}

c10::intrusive_ptr<Future> Work::getFuture() {
  fork_.check();
  auto promise = std::make_shared<Promise>();
  promise->future = makeFuture(results_.empty() ? c10::kCPU : results_[0].device());
  promise->results = results_;
  {
    std::lock_guard lock(mutex_);
    if (promise_) {
      return promise_->future;
    }
    promise_ = promise;
  }
  // The task runs this itself, so it is alive then.
  const bool pending = task_->onFinish([promise, task = task_.get(), pool = callbacks_]() mutable {
    pool->post([promise = std::move(promise), error = task->error()] { promise->settle(error); });
  });
  if (pending) {
    task_->onWanted();
    driver_->hurry(*task_);
  } else {
    promise->settle(task_->error());
  }
  return promise->future;
}

// Whoever has seen the work complete must find its future complete too.
void Work::settleFuture() {
  std::unique_lock lock(mutex_);
  if (Promise* promise = promise_.get()) {
    lock.unlock();
    promise->settle(task_->error());
    const c10::OptionalDeviceGuard guard(promise->device());
    promise->future->wait();
  }
}

c10::intrusive_ptr<c10d::Work> joinWorks(int rank,
                                         std::vector<c10::intrusive_ptr<c10d::Work>> works) {
  return c10::make_intrusive<JoinedWork>(rank, std::move(works));
}

}  // namespace pgx
