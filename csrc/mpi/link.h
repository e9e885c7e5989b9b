#pragma once

#include <list>
#include <memory>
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
    std::vector<MPI_Request> requests;
  };

  void postData(Transfer& transfer, int tag);
  uint32_t reserveId();
  bool pollInbox(Listener& listener);

  Communicator communicator_;
  const int groupTag_;
  const size_t piece_;
  Logbook& log_;
  uint32_t largestTag_ = 32767;
  uint32_t lastId_ = 0;
  std::unordered_set<uint32_t> idsInUse_;
  std::list<Transfer> sends_;
  std::list<Transfer> receives_;
  std::unique_ptr<Letter> inbox_ = std::make_unique<Letter>();
  MPI_Request inboxRequest_ = MPI_REQUEST_NULL;
};

}  // namespace pgx::mpi
