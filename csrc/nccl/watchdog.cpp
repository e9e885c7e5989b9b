#include "nccl/watchdog.h"

#include <c10/core/DeviceGuard.h>
#include <signal.h>

#include <unordered_set>

#include "core/cuda_driver.h"
#include "nccl/poll.h"
#include "nccl/teardown.h"

namespace pgx::nccl {
namespace {

using namespace std::chrono_literals;

constexpr Timeout kInterval = 100ms;

// A question to CUDA can itself hang, behind a thread that waits for a hung kernel with the
// driver's lock held. This ends the process unless it is destroyed in time.
class Alarm {
 public:
  explicit Alarm(Timeout patience) {
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD;
    event.sigev_notify_function = [](sigval) {
      std::fputs(
          "pgx_nccl: an operation has timed out, and CUDA no longer answers the watchdog. Ending "
          "the process.\n",
          stderr);
      std::abort();
    };
    armed_ = timer_create(CLOCK_MONOTONIC, &event, &timer_) == 0;
    itimerspec when{};
    when.it_value.tv_sec = std::chrono::ceil<std::chrono::seconds>(patience).count();
    if (armed_) {
      timer_settime(timer_, 0, &when, nullptr);
    }
  }
  ~Alarm() {
    if (armed_) {
      timer_delete(timer_);
    }
  }

 private:
  timer_t timer_;
  bool armed_;
};

}  // namespace

void Watchdog::start(c10::Device device) {
  const std::lock_guard lock(mutex_);
  device_ = device;
  if (!stopped_) {
    thread_ = std::thread([this] { loop(); });
  }
}

void Watchdog::watch(std::shared_ptr<Communicator> communicator) {
  const std::lock_guard lock(mutex_);
  health_->check();  // under the lock, so that `abort` misses none
  communicators_.push_back(std::move(communicator));
}

void Watchdog::watch(std::shared_ptr<Flight> flight) {
  const std::lock_guard lock(mutex_);
  arrivals_.push_back(std::move(flight));
}

void Watchdog::forget(const std::shared_ptr<Communicator>& communicator) {
  const std::lock_guard lock(mutex_);
  std::erase(communicators_, communicator);
}

std::vector<std::shared_ptr<Communicator>> Watchdog::forgetAll() {
  const std::lock_guard lock(mutex_);
  return std::exchange(communicators_, {});
}

void Watchdog::loop() {
  pthread_setname_np(pthread_self(), "pgx-watchdog");
  std::unique_lock lock(mutex_);
  while (!stopping_.wait_for(lock, kInterval, [&] { return stopped_; })) {
    lock.unlock();
    sweep();
    lock.lock();
  }
}

bool Watchdog::sweep() {
  const std::lock_guard sweeping(sweepMutex_);
  Flights arrivals;
  {
    const std::lock_guard lock(mutex_);
    arrivals.reserve(arrivals_.size());
    arrivals.swap(arrivals_);
  }
  std::ranges::move(arrivals, std::back_inserter(flights_));
  std::optional<std::string> trouble;
  try {
    dropEnded();
    trouble = findTrouble();
  } catch (const std::exception& error) {
    trouble = c10::str("the watchdog of group \"", group_,
                       "\" met an error of the device: ", error.what());
  }
  if (trouble && !aborted_) {
    endsProcess_ ? endProcess(*trouble) : abort(*trouble);
  }
  for (const auto& flight : flights_) {
    if (flight->onHost() && Clock::now() > flight->deadline + kAbortGrace + 1s) {
      endProcess(flight->describe(group_) + ": timed out, and NCCL has not returned even though " +
                 "the communicator was aborted.");
    }
  }
  return flights_.empty();
}

void Watchdog::dropEnded() {
  if (flights_.empty()) {
    return;
  }
  const Alarm alarm(std::ranges::max(flights_, {}, &Flight::timeout)->timeout + 1s);
  const c10::DeviceGuard guard(*device_);
  const CaptureExemption exemption;
  // Whatever precedes an ended operation in its lane has ended too, and needs no question.
  std::unordered_set<const Lane*> passed;
  std::vector<at::Tensor> tensors;
  Flights left;
  for (auto it = flights_.rbegin(); it != flights_.rend(); ++it) {
    Flight& flight = **it;
    if (passed.contains(flight.lane)) {
      flight.end(*health_);
    }
    if (!flight.ended(*health_)) {
      left.push_back(*it);
      continue;
    }
    if (flight.succeeded()) {
      passed.insert(flight.lane);
    }
    std::ranges::move(flight.release(), std::back_inserter(tensors));
  }
  flights_.assign(left.rbegin(), left.rend());
  if (!tensors.empty()) {
    releaser_->post([tensors = std::move(tensors)] {});
  }
}

std::optional<std::string> Watchdog::findTrouble() {
  std::unique_lock lock(mutex_);
  const auto communicators = communicators_;
  lock.unlock();
  for (const auto& communicator : communicators) {
    if (const auto error = communicator->asyncError()) {
      const auto victim = std::ranges::find(flights_, communicator, &Flight::communicator);
      return (victim == flights_.end() ? c10::str("group \"", group_, '"')
                                       : (*victim)->describe(group_)) +
             ": " + *error;
    }
  }
  const auto now = Clock::now();
  for (const auto& flight : flights_) {
    if (now > flight->deadline) {
      const std::string last = flight->communicator->library().GetLastError(nullptr);
      return c10::str(
          flight->describe(group_), ": timed out after ", flight->timeout.count(),
          " ms. Check that the other ranks make the matching call",
          flight->isMessage() ? ", in a batch only if this one is," : " with the same options,",
          " or raise the group's timeout.", last.empty() ? "" : " NCCL's last message: ", last);
    }
  }
  return std::nullopt;
}

// Nothing is aborted first. That would let the kernels behind NCCL's run on what it left.
void Watchdog::endProcess(const std::string& reason) const {
  std::fprintf(stderr, "pgx_nccl: rank %d: %s\nEnding the process%s.\n", rank_, reason.c_str(),
               endsProcess_ ? ", so that nothing uses an incomplete result. For an exception "
                              "instead, set on_error=\"raise\" in the options"
                            : "");
  std::abort();
}

bool Watchdog::drain(Timeout grace) {
  const auto deadline = Clock::now() + grace;
  bool empty = false;
  pollUntil([&] { return (empty = sweep()) || health_->failed() || Clock::now() > deadline; },
            10ms);
  return empty;
}

void Watchdog::fail(const std::string& reason) {
  endsProcess_ ? health_->fail(reason) : abort(reason);
}

void Watchdog::abort(const std::string& reason) {
  health_->fail(reason);
  aborted_ = true;
  if (const auto communicators = forgetAll(); !communicators.empty()) {
    abortAll(communicators, *device_);
  }
}

void Watchdog::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  stopping_.notify_all();
  if (!thread.joinable()) {
    return;
  }
  thread.join();
  const auto deadline = Clock::now() + 1s;
  pollUntil([&] { return sweep() || Clock::now() > deadline; });
  const std::lock_guard sweeping(sweepMutex_);
  if (!flights_.empty()) {
    new auto(std::exchange(flights_, {}));
  }
  releaser_->close(1s);
}

}  // namespace pgx::nccl
