#pragma once

#include <list>
#include <memory>
#include <optional>
#include <unordered_set>

#include "core/logbook.h"
#include "mpi/runtime.h"

namespace pgx::mpi {

// Messages over MPI.
//
// Envelopes travel on MPI's tag 0, with the data of a small message. The data of a large one has
// a tag to itself, and moves once the receiver accepts. torch's tags and sizes thus need not fit
// MPI's, and a receive of the wrong size is refused before any byte lands.
class MpiLink final : public Link {
 public:
  MpiLink(const std::vector<int>& members, int tag, size_t maxPart, Logbook& log);
  ~MpiLink() override;

  void offer(Message& send) override;
  void accept(const Envelope& envelope, Message& receive) override;
  bool poll(Listener& listener) override;
  bool sleep(c10::function_ref<bool()> ready) override { return sleepUntil(ready); }
  void wake() override {}
  // A receive can end while MPI still holds the answer for which the sender waits, if its queue to
  // the sender is full. No call tells whether it does, and it sends the answer only when polled.
  bool lingers() const override { return lingerUntil_.has_value(); }
  // MPI cannot tell, so this knows only of neighbours.
  bool lost(int peer) override { return log_.gone(peer); }

 private:
  struct Letter {
    static constexpr size_t kCapacity = 4000;
    int groupTag;
    Envelope envelope;
    std::byte data[kCapacity];
  };

  struct Transfer {
    Message* message;
    uint32_t id = 0;  // of a large send
    std::unique_ptr<Letter> letter;
    size_t requests = 0;   // that have not ended
    bool inBurst = false;  // of a receive
  };
  using Place = std::list<Transfer>::iterator;

  MPI_Request* track(Place transfer);
  void postData(Place transfer, int tag);
  bool pollTransfers(Listener& listener);
  uint32_t reserveId();
  bool pollInbox(Listener& listener);

  Communicator communicator_;
  const int groupTag_;
  const size_t piece_;
  Logbook& log_;
  uint32_t largestTag_ = 32767;
  uint32_t lastId_ = 0;
  std::unordered_set<uint32_t> idsInUse_;
  std::list<Transfer> transfers_;
  // One call tests them all, since each call of MPI's makes a round of all its transports.
  std::vector<MPI_Request> requests_;
  std::vector<Place> owners_;
  std::vector<int> ended_;
  std::optional<Clock::time_point> lingerUntil_;
  std::unique_ptr<Letter> inbox_ = std::make_unique<Letter>();
  MPI_Request inboxRequest_ = MPI_REQUEST_NULL;
};

}  // namespace pgx::mpi
