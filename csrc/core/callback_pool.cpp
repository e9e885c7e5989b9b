#include "core/callback_pool.h"

#include <pthread.h>

#include <system_error>
#include <thread>

namespace pgx {

constexpr std::chrono::seconds kLinger{10};

void CallbackPool::post(std::function<void()> callback, size_t index) {
  const std::lock_guard lock(mutex_);
  Level& level = levels_[std::min(index, kLevels - 1)];
  level.queue.push_back(std::move(callback));
  level.filled.notify_one();
  if (level.queue.size() <= level.threads - level.busy || level.threads == kThreadsPerLevel) {
    return;
  }
  try {
    // Detached, because a callback may be the one that destroys the group.
    std::thread([self = shared_from_this(), &level] { self->serve(level); }).detach();
    ++level.threads;
  } catch (const std::system_error&) {
    if (level.threads == 0) {  // otherwise those that exist get to it
      throw;
    }
  }
}

void CallbackPool::close(Timeout grace) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  for (Level& level : levels_) {
    level.filled.notify_all();
  }
  ended_.wait_for(lock, grace, [&] {
    return std::ranges::all_of(levels_, [](const Level& level) { return level.threads == 0; });
  });
}

void CallbackPool::serve(Level& level) {
  pthread_setname_np(pthread_self(), "pgx-callback");
  std::unique_lock lock(mutex_);
  while (level.filled.wait_for(lock, kLinger, [&] { return closed_ || !level.queue.empty(); }) &&
         !level.queue.empty()) {
    auto callback = std::move(level.queue.front());
    level.queue.pop_front();
    ++level.busy;
    lock.unlock();
    callback();
    callback = nullptr;  // see Note [Tasks and the GIL]
    lock.lock();
    --level.busy;
  }
  --level.threads;
  ended_.notify_all();
}

}  // namespace pgx
