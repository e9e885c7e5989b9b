#include "mpi/link.h"

#include <cstddef>

#include "core/health.h"

namespace pgx::mpi {

constexpr int kEnvelopeTag = 0;

MpiLink::MpiLink(const std::vector<int>& members, int tag, size_t maxPart, Logbook& log)
    : communicator_(members, tag), groupTag_(tag), piece_(pieceFor(maxPart)), log_(log) {
  int* bound = nullptr;
  int found = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &bound, &found);
  if (found != 0) {
    largestTag_ = *bound;
  }
}

MpiLink::~MpiLink() {
  for (auto* transfers : {&sends_, &receives_}) {
    for (Transfer& transfer : *transfers) {
      for (MPI_Request& request : transfer.requests) {
        abandon(request);
      }
      transfer.letter.release();
    }
  }
  if (inboxRequest_ != MPI_REQUEST_NULL) {
    abandon(inboxRequest_);
    inbox_.release();
  }
}

void MpiLink::offer(Message& send) {
  requireRunning();
  Transfer& transfer = sends_.emplace_back(&send, 0, std::make_unique_for_overwrite<Letter>());
  transfer.letter->groupTag = groupTag_;
  Envelope& envelope = transfer.letter->envelope = send.envelope;
  envelope.eager = envelope.bytes <= std::min(Letter::kCapacity, piece_);
  if (envelope.eager) {
    std::ranges::copy(send.data, transfer.letter->data);
  } else {
    envelope.id = transfer.id = reserveId();
  }
  const int bytes = offsetof(Letter, data) + (envelope.eager ? envelope.bytes : 0);
  check(MPI_Isend(transfer.letter.get(), bytes, MPI_BYTE, envelope.peer, kEnvelopeTag,
                  communicator_, &transfer.requests.emplace_back(MPI_REQUEST_NULL)),
        "MPI_Isend");
  if (!envelope.eager) {
    postData(transfer, envelope.id);
  }
}

void MpiLink::accept(const Envelope& envelope, Message& receive) {
  requireRunning();
  postData(receives_.emplace_back(&receive), envelope.id);
}

// A synchronous send ends only once it is matched, and so says when its tag is free again.
void MpiLink::postData(Transfer& transfer, int tag) {
  const Message& message = *transfer.message;
  const int peer = message.envelope.peer;
  for (size_t offset = 0; offset < message.data.size(); offset += piece_) {
    const Bytes piece = window(message.data, offset, piece_);
    const int bytes = static_cast<int>(piece.size());
    MPI_Request* request = &transfer.requests.emplace_back(MPI_REQUEST_NULL);
    if (message.sending) {
      check(MPI_Issend(piece.data(), bytes, MPI_BYTE, peer, tag, communicator_, request),
            "MPI_Issend");
    } else {
      check(MPI_Irecv(piece.data(), bytes, MPI_BYTE, peer, tag, communicator_, request),
            "MPI_Irecv");
    }
  }
}

uint32_t MpiLink::reserveId() {
  if (idsInUse_.size() == largestTag_) {
    throw Failure("more sends are pending than MPI has tags. Wait for some before starting more.");
  }
  do {
    lastId_ = lastId_ % largestTag_ + 1;
  } while (!idsInUse_.insert(lastId_).second);
  return lastId_;
}

bool MpiLink::poll(Listener& listener) {
  requireRunning();
  const bool arrived = pollInbox(listener);
  const auto reaped = [&](Transfer& transfer) {
    int over = 0;
    check(MPI_Testall(std::ssize(transfer.requests), transfer.requests.data(), &over,
                      MPI_STATUSES_IGNORE),
          "MPI_Testall");
    if (over != 0) {
      idsInUse_.erase(transfer.id);
      listener.completed(*transfer.message);
    }
    return over != 0;
  };
  return sends_.remove_if(reaped) + receives_.remove_if(reaped) > 0 || arrived;
}

// It probes, since a receive from any source would have to be cancelled in the end.
bool MpiLink::pollInbox(Listener& listener) {
  int over = 0;
  MPI_Status status;
  if (inboxRequest_ == MPI_REQUEST_NULL) {
    int arrived = 0;
    check(MPI_Iprobe(MPI_ANY_SOURCE, kEnvelopeTag, communicator_, &arrived, &status), "MPI_Iprobe");
    if (arrived == 0) {
      return false;
    }
    check(MPI_Irecv(inbox_.get(), sizeof(Letter), MPI_BYTE, status.MPI_SOURCE, kEnvelopeTag,
                    communicator_, &inboxRequest_),
          "MPI_Irecv");
  }
  check(MPI_Test(&inboxRequest_, &over, &status), "MPI_Test");
  if (over == 0) {
    return false;
  }
  if (inbox_->groupTag != groupTag_) {
    throw Failure(
        "a message arrived that was sent in a group which this rank has destroyed. Receive every "
        "message before destroying its group.");
  }
  Envelope envelope = inbox_->envelope;
  envelope.peer = status.MPI_SOURCE;
  listener.arrived(envelope, {inbox_->data, envelope.eager ? envelope.bytes : 0});
  return true;
}

}  // namespace pgx::mpi
