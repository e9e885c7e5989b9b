#pragma once

#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/health.h"
#include "core/helper_thread.h"
#include "core/transport.h"

namespace pgx::mpi {

// Matches a group's sends with its receives, by source and tag and in the order of posting.
// Threads that wait for a message move all of them; while none does, the helper takes over.
class Messenger final : public Driver, private Link::Listener {
 public:
  Messenger(std::unique_ptr<Link> link, std::shared_ptr<Health> health, int rank, int size,
            bool crowded);

  // A message that cannot be posted ends with the error.
  void post(const std::shared_ptr<Message>& message);
  void drive(Task& task) override;
  void hurry(Task& task) override;
  Health& health() override { return *health_; }
  // Ends what is pending with the group's failure, which the caller has set, and frees the link.
  void close();

 private:
  struct Arrival {
    Envelope envelope;
    std::vector<std::byte> data;
  };
  using Ended = std::vector<std::pair<std::shared_ptr<Message>, std::exception_ptr>>;

  void arrived(const Envelope& envelope, Bytes data) override;
  void completed(Message& message) override { end(message, nullptr); }

  // Calls `action` under the lock, then finishes the messages that it ended.
  void locked(c10::function_ref<void()> action);
  void driveUntil(c10::function_ref<bool()> done, Waiter waiter);
  void postReceive(Message& receive);
  bool deliver(const Envelope& envelope, Bytes data, Message& receive);
  void checkPending();
  std::vector<int> lostPeers(const Message& message);
  void end(Message& message, std::exception_ptr error);

  const std::shared_ptr<Health> health_;
  const int rank_;
  const int size_;
  const bool crowded_;

  std::mutex mutex_;
  std::unique_ptr<Link> link_;
  std::unordered_map<Message*, std::shared_ptr<Message>> pending_;
  std::list<Message*> unmatched_;  // receives
  std::list<Arrival> unexpected_;
  Ended ended_;
  Clock::time_point nextCheck_;
  std::atomic<bool> idle_{true};
  std::atomic<int> callers_{0};  // threads inside `drive`
  HelperThread helper_;
};

}  // namespace pgx::mpi
