#include "mpi/link.h"

#include <cstddef>

#include "core/health.h"

namespace pgx::mpi {

constexpr int kEnvelopeTag = 0;
// Requests of one sender. Open MPI's queue inside a host holds several times as many answers.
constexpr size_t kBurst = 16;
constexpr std::chrono::seconds kLinger{5};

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
  std::ranges::for_each(requests_, abandon);
  for (Transfer& transfer : transfers_) {
    transfer.letter.release();
  }
  if (inboxRequest_ != MPI_REQUEST_NULL) {
    abandon(inboxRequest_);
    inbox_.release();
  }
}

void MpiLink::offer(Message& send) {
  requireRunning();
  const Place transfer =
      transfers_.emplace(transfers_.end(), &send, 0, std::make_unique_for_overwrite<Letter>());
  transfer->letter->groupTag = groupTag_;
  Envelope& envelope = transfer->letter->envelope = send.envelope;
  envelope.eager = envelope.bytes <= std::min(Letter::kCapacity, piece_);
  if (envelope.eager) {
    std::ranges::copy(send.data, transfer->letter->data);
  } else {
    envelope.id = transfer->id = reserveId();
    envelope.inBurst = requests_.size() + envelope.bytes / piece_ >= kBurst;
  }
  const int bytes = offsetof(Letter, data) + (envelope.eager ? envelope.bytes : 0);
  check(MPI_Isend(transfer->letter.get(), bytes, MPI_BYTE, envelope.peer, kEnvelopeTag,
                  communicator_, track(transfer)),
        "MPI_Isend");
  if (!envelope.eager) {
    postData(transfer, envelope.id);
  }
}

void MpiLink::accept(const Envelope& envelope, Message& receive) {
  requireRunning();
  const Place transfer = transfers_.emplace(transfers_.end(), &receive);
  transfer->inBurst = envelope.inBurst;
  postData(transfer, envelope.id);
}

// A synchronous send ends only once it is matched, and so says when its tag is free again.
void MpiLink::postData(Place transfer, int tag) {
  const Message& message = *transfer->message;
  const int peer = message.envelope.peer;
  for (size_t offset = 0; offset < message.data.size(); offset += piece_) {
    const Bytes piece = window(message.data, offset, piece_);
    const int bytes = static_cast<int>(piece.size());
    MPI_Request* request = track(transfer);
    if (message.sending) {
      check(MPI_Issend(piece.data(), bytes, MPI_BYTE, peer, tag, communicator_, request),
            "MPI_Issend");
    } else {
      check(MPI_Irecv(piece.data(), bytes, MPI_BYTE, peer, tag, communicator_, request),
            "MPI_Irecv");
    }
  }
}

MPI_Request* MpiLink::track(Place transfer) {
  ++transfer->requests;
  owners_.push_back(transfer);
  return &requests_.emplace_back(MPI_REQUEST_NULL);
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
  if (lingerUntil_ && Clock::now() > *lingerUntil_) {
    lingerUntil_.reset();
  }
  const bool arrived = pollInbox(listener);
  return (!requests_.empty() && pollTransfers(listener)) || arrived;
}

bool MpiLink::pollTransfers(Listener& listener) {
  int count = 0;
  ended_.resize(requests_.size());
  check(MPI_Testsome(std::ssize(requests_), requests_.data(), &count, ended_.data(),
                     MPI_STATUSES_IGNORE),
        "MPI_Testsome");
  if (count <= 0) {
    return false;
  }
  size_t kept = 0;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (const Place transfer = owners_[i]; requests_[i] != MPI_REQUEST_NULL) {
      requests_[kept] = requests_[i];
      owners_[kept++] = transfer;
    } else if (--transfer->requests == 0) {
      if (transfer->inBurst) {
        lingerUntil_ = Clock::now() + kLinger;
      }
      idsInUse_.erase(transfer->id);
      listener.completed(*transfer->message);
      transfers_.erase(transfer);
    }
  }
  requests_.resize(kept);
  owners_.resize(kept);
  return true;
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
