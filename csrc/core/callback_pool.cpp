#include "core/callback_pool.h"

#include <pthread.h>

#include <thread>

namespace pgx {

constexpr std::chrono::seconds kLinger{10};

void CallbackPool::post(std::function<void()> callback) {
  std::lock_guard lock(mutex_);
  queue_.push_back(std::move(callback));
  if (queue_.size() > threads_ - busy_) {
    // Detached, because a callback may be the one that destroys the group.
    std::thread([self = shared_from_this()] { self->serve(); }).detach();
    ++threads_;
  } else {
    changed_.notify_all();
  }
}

void CallbackPool::close(Timeout grace) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, grace, [&] { return threads_ == 0; });
}

void CallbackPool::serve() {
  pthread_setname_np(pthread_self(), "pgx-callback");
  std::unique_lock lock(mutex_);
  while (changed_.wait_for(lock, kLinger, [&] { return closed_ || !queue_.empty(); }) &&
         !queue_.empty()) {
    auto callback = std::move(queue_.front());
    queue_.pop_front();
    ++busy_;
    lock.unlock();
    callback();
    callback = nullptr;  // see Note [Tasks and the GIL]
    lock.lock();
    --busy_;
  }
  --threads_;
  changed_.notify_all();
}

}  // namespace pgx
