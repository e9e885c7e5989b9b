#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "core/types.h"

namespace pgx {

// Threads that complete futures, and so run users' callbacks.
//
// A callback may start a collective and wait for its future, as DDP's PowerSGD hook does. So it
// must not run on a thread that moves data, and no callback may queue behind another: the pool
// grows whenever all its threads are busy. A thread that finds no work for a while ends.
class CallbackPool : public std::enable_shared_from_this<CallbackPool> {
 public:
  void post(std::function<void()> callback);
  // Ends the threads, and waits at most `grace` for those still inside a callback.
  void close(Timeout grace);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  size_t threads_ = 0;
  size_t busy_ = 0;
  bool closed_ = false;
};

}  // namespace pgx
