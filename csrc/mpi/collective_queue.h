#pragma once

#include <deque>
#include <memory>

#include "core/helper_thread.h"
#include "core/transport.h"

namespace pgx::mpi {

// Runs a group's collectives one at a time, in the order of the calls. The thread that runs one is
// its caller, a thread that waits for it or for a later one, or else the helper.
class CollectiveQueue final : public Driver {
 public:
  struct Job : Task {
    // Returns the error, if any.
    virtual std::exception_ptr run(Waiter waiter) = 0;
  };

  CollectiveQueue() : helper_("pgx-collective", [this] { serve(); }) {}

  // Calls `run`, which must not throw, if nothing is queued or running. Returns whether it did.
  bool tryRunNow(c10::function_ref<void()> run);
  void push(std::shared_ptr<Job> job);
  void drive(Task& task) override;
  void hurry(Task&) override { helper_.wake(); }
  // Waits until the queue is empty, at most `grace`.
  void awaitIdle(Timeout grace);
  // Later jobs run inside `push`.
  void close();

 private:
  void serve();
  void runFront(std::unique_lock<std::mutex>& lock, Waiter waiter);
  void release(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable released_;
  std::deque<std::shared_ptr<Job>> jobs_;
  bool busy_ = false;
  bool closed_ = false;
  HelperThread helper_;
};

}  // namespace pgx::mpi
