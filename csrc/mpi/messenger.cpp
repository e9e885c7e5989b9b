#include "mpi/messenger.h"

#include "core/spin.h"
#include "shm/kernels.h"

namespace pgx::mpi {
namespace {

bool addressedTo(const Envelope& envelope, const Message& receive) {
  const Envelope& wanted = receive.envelope;
  return wanted.tag == envelope.tag && (wanted.peer == kAnySource || wanted.peer == envelope.peer);
}

std::string describe(const Envelope& envelope) {
  return std::to_string(envelope.bytes) + " bytes of " + dtypeName(envelope.dtype);
}

void startClock(Task& task) {
  auto& message = static_cast<Message&>(task);
  message.interrupts = interruptCount();
  auto unset = Clock::time_point::max();
  message.deadline.compare_exchange_strong(unset, Clock::now() + message.timeout);
}

}  // namespace

Messenger::Messenger(std::unique_ptr<Link> link, std::shared_ptr<Health> health, int rank, int size,
                     bool crowded)
    : health_(std::move(health)),
      rank_(rank),
      size_(size),
      crowded_(crowded),
      link_(std::move(link)),
      helper_("pgx-message",
              [this] { driveUntil([&] { return idle_ || callers_ > 0; }, Waiter::Helper); }) {}

void Messenger::post(const std::shared_ptr<Message>& message) {
  locked([&] {
    pending_.emplace(message.get(), message);
    health_->check();
    message->linked = message->sending;
    message->sending ? link_->offer(*message) : postReceive(*message);
    link_->poll(*this);
  });
  if (!idle_) {
    helper_.nudge();
  }
}

void Messenger::hurry(Task& task) {
  startClock(task);
  helper_.wake();
}

void Messenger::drive(Task& task) {
  startClock(task);
  ++callers_;
  driveUntil([&] { return task.done(); }, Waiter::Caller);
  if (--callers_ == 0 && !idle_) {
    helper_.nudge();
  }
}

void Messenger::close() {
  locked([&] { health_->check(); });
  helper_.stop();
  while (callers_ > 0) {
    std::this_thread::yield();
  }
  std::lock_guard lock(mutex_);
  link_.reset();
  unexpected_.clear();
}

void Messenger::locked(c10::function_ref<void()> action) {
  Ended ended;
  {
    std::lock_guard lock(mutex_);
    try {
      action();
    } catch (const std::exception& error) {
      // The link still points at these messages, so it is never polled again.
      health_->fail(error.what());
      unmatched_.clear();
      while (!pending_.empty()) {
        end(*pending_.begin()->first, std::current_exception());
      }
    }
    idle_ = pending_.empty() && (health_->failed() || !link_->lingers());
    ended.swap(ended_);
  }
  if (ended.empty()) {
    return;
  }
  for (const auto& [message, error] : ended) {
    message->finish(error);
  }
  std::lock_guard lock(mutex_);
  if (link_) {
    link_->wake();
  }
}

void Messenger::driveUntil(c10::function_ref<bool()> done, Waiter waiter) {
  const auto advanced = [&] {
    bool moved = false;
    locked([&] {
      health_->check();
      moved = link_->poll(*this);
    });
    return moved || done();
  };
  for (bool active = true; !done();) {
    if (health_->failed()) {
      // The link may be gone. Whichever thread took the message from `pending_` will finish it.
      locked([&] { health_->check(); });
      std::this_thread::yield();
      continue;
    }
    active = (active && spin(advanced, waiter, crowded_)) || link_->sleep(advanced);
    if (!active) {
      health_->heedInterrupt();
    }
    locked([&] { checkPending(); });
  }
}

void Messenger::postReceive(Message& receive) {
  const auto arrival = std::ranges::find_if(
      unexpected_, [&](const Arrival& other) { return addressedTo(other.envelope, receive); });
  if (arrival == unexpected_.end()) {
    unmatched_.push_back(&receive);
  } else if (deliver(arrival->envelope, arrival->data, receive)) {
    unexpected_.erase(arrival);
  }
}

void Messenger::arrived(const Envelope& envelope, Bytes data) {
  for (auto it = unmatched_.begin(); it != unmatched_.end();) {
    Message& receive = **it;
    if (!addressedTo(envelope, receive)) {
      ++it;
      continue;
    }
    it = unmatched_.erase(it);
    if (deliver(envelope, data, receive)) {
      return;
    }
  }
  unexpected_.push_back({envelope, {data.begin(), data.end()}});
}

// Refuses a receive that does not fit. The message is then kept for a corrected one.
bool Messenger::deliver(const Envelope& envelope, Bytes data, Message& receive) {
  if (envelope.bytes != receive.envelope.bytes || envelope.dtype != receive.envelope.dtype) {
    end(receive, std::make_exception_ptr(Disagreement(
                     "rank " + std::to_string(envelope.peer) + " sent " + describe(envelope) +
                     ", but `tensor` has " + describe(receive.envelope) +
                     ". The message is kept: receive it into a tensor that fits.")));
    return false;
  }
  receive.envelope.peer = envelope.peer;
  if (envelope.eager) {
    shm::copyBytes(receive.data.data(), data.data(), data.size());
    completed(receive);
  } else {
    receive.linked = true;
    link_->accept(envelope, receive);
  }
  return true;
}

void Messenger::checkPending() {
  const auto now = Clock::now();
  if (now < nextCheck_) {
    return;
  }
  nextCheck_ = now + kCheckInterval;
  health_->check();
  std::vector<std::pair<Message*, std::vector<int>>> orphans;
  for (const auto& [message, owner] : pending_) {
    if (message->deadline.load() != Clock::time_point::max() &&
        message->interrupts != interruptCount()) {
      throw Failure(kInterrupted);
    }
    if (now >= message->deadline.load()) {
      const int peer = message->envelope.peer;
      throw timedOut(message->timeout, peer == kAnySource ? std::vector<int>() : std::vector{peer});
    }
    if (auto lost = lostPeers(*message); !lost.empty()) {
      orphans.emplace_back(message, std::move(lost));
    }
  }
  // What a peer sent before it left still counts.
  if (orphans.empty() || link_->poll(*this)) {
    return;
  }
  for (const auto& [message, lost] : orphans) {
    // A receive that nothing has matched can be withdrawn without harm to the rest.
    if (unmatched_.remove(message) == 0) {
      throw departed(lost);
    }
    end(*message, std::make_exception_ptr(departed(lost)));
  }
}

// All the peers that could complete the message, if none of them is left.
std::vector<int> Messenger::lostPeers(const Message& message) {
  const int wanted = message.envelope.peer;
  std::vector<int> lost;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && (wanted == kAnySource || wanted == peer)) {
      if (!link_->lost(peer)) {
        return {};
      }
      lost.push_back(peer);
    }
  }
  return lost;
}

void Messenger::end(Message& message, std::exception_ptr error) {
  ended_.emplace_back(std::move(pending_.extract(&message).mapped()), std::move(error));
}

}  // namespace pgx::mpi
