#include "mpi/collective_queue.h"

namespace pgx::mpi {

bool CollectiveQueue::tryRunNow(c10::function_ref<void()> run) {
  std::unique_lock lock(mutex_);
  if (busy_ || !jobs_.empty()) {
    return false;
  }
  busy_ = true;
  lock.unlock();
  run();
  release(lock);
  if (!jobs_.empty()) {
    helper_.wake();
  }
  return true;
}

void CollectiveQueue::push(std::shared_ptr<Job> job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(job);
  const bool closed = closed_;
  lock.unlock();
  closed ? drive(*job) : helper_.nudge();
}

void CollectiveQueue::drive(Task& task) {
  std::unique_lock lock(mutex_);
  while (!task.done()) {
    if (busy_) {
      released_.wait(lock);
    } else {
      runFront(lock, Waiter::Caller);
    }
  }
  if (!jobs_.empty()) {
    helper_.nudge();
  }
}

void CollectiveQueue::awaitIdle(Timeout grace) {
  std::unique_lock lock(mutex_);
  if (!jobs_.empty()) {
    helper_.wake();
  }
  released_.wait_for(lock, grace, [&] { return !busy_ && jobs_.empty(); });
}

void CollectiveQueue::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  while (busy_ || !jobs_.empty()) {
    busy_ ? released_.wait(lock) : runFront(lock, Waiter::Caller);
  }
  lock.unlock();
  helper_.stop();
}

void CollectiveQueue::serve() {
  std::unique_lock lock(mutex_);
  while (!busy_ && !jobs_.empty()) {
    runFront(lock, Waiter::Helper);
  }
}

void CollectiveQueue::runFront(std::unique_lock<std::mutex>& lock, Waiter waiter) {
  std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  busy_ = true;
  lock.unlock();
  job->finish(job->run(waiter));
  job.reset();  // see Note [Tasks and the GIL]
  release(lock);
}

void CollectiveQueue::release(std::unique_lock<std::mutex>& lock) {
  lock.lock();
  busy_ = false;
  released_.notify_all();
}

}  // namespace pgx::mpi
