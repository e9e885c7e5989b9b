#include "mpi/exchange.h"

#include <bit>

#include "core/spin.h"

namespace pgx::mpi {

// Every MPI has at least this many tags. A prime, so that no bit of the hash is lost.
constexpr uint64_t kTags = 32749;

Exchange::Exchange(const std::vector<int>& members, int tag, const Health& health, size_t piece,
                   bool crowded)
    : communicator_(members, tag),
      groupTag_(tag),
      health_(health),
      piece_(piece),
      crowded_(crowded) {}

// Receives are cancelled at once, so that a late peer cannot overwrite a tensor that the user has
// put to other use.
void Exchange::giveUp() {
  for (size_t i = 0; i < requests_.size(); ++i) {
    abandon(requests_[i], posted_[i].receiving);
  }
  scratch_.release();
  scratchBytes_ = 0;
}

void Exchange::begin(const Collective& collective) {
  requireRunning();
  call_ = mix(mix(groupTag_, ++sequence_), std::bit_cast<uint64_t>(collective.signature));
  timeout_ = collective.timeout;
  waiter_ = collective.waiter;
}

std::byte* Exchange::scratch(size_t bytes) {
  if (bytes > scratchBytes_) {
    scratch_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    scratchBytes_ = bytes;
  }
  return scratch_.get();
}

// MPI counts in int, so a long buffer goes in pieces. An empty one is still a message.
void Exchange::post(int peer, Bytes data, size_t whole, bool receiving) {
  const int tag = static_cast<int>(mix(call_, whole) % kTags);
  for (size_t offset = 0; offset == 0 || offset < data.size(); offset += piece_) {
    const Bytes piece = window(data, offset, piece_);
    const int bytes = static_cast<int>(piece.size());
    posted_.push_back({peer, tag, bytes, receiving});
    MPI_Request* request = &requests_.emplace_back(MPI_REQUEST_NULL);
    if (receiving) {
      check(MPI_Irecv(piece.data(), bytes, MPI_BYTE, peer, MPI_ANY_TAG, communicator_, request),
            "MPI_Irecv");
    } else {
      check(MPI_Isend(piece.data(), bytes, MPI_BYTE, peer, tag, communicator_, request),
            "MPI_Isend");
    }
  }
}

void Exchange::complete() {
  outstanding_ = requests_.size();
  indices_.resize(outstanding_);
  statuses_.resize(outstanding_);
  const auto reaped = [this] { return reap(); };
  while (outstanding_ > 0) {
    if (spin(reaped, waiter_, crowded_)) {
      continue;
    }
    for (const auto start = Clock::now(); !sleepUntil(reaped);) {
      health_.check();
      if (Clock::now() - start >= timeout_) {
        std::vector<int> missing;
        for (size_t i = 0; i < requests_.size(); ++i) {
          if (requests_[i] != MPI_REQUEST_NULL &&
              std::ranges::count(missing, posted_[i].peer) == 0) {
            missing.push_back(posted_[i].peer);
          }
        }
        throw timedOut(timeout_, missing);
      }
    }
  }
  requests_.clear();
  posted_.clear();
}

bool Exchange::reap() {
  int count = 0;
  const int code = MPI_Testsome(std::ssize(requests_), requests_.data(), &count, indices_.data(),
                                statuses_.data());
  if (code != MPI_ERR_IN_STATUS) {
    check(code, "MPI_Testsome");
  }
  for (int i = 0; i < count; ++i) {
    verify(posted_[indices_[i]], statuses_[i], code != MPI_SUCCESS);
  }
  outstanding_ -= count;
  return count > 0;
}

// A status has a valid error only if the call that filled it failed.
void Exchange::verify(const Posted& posted, const MPI_Status& status, bool failed) const {
  int error = MPI_SUCCESS;
  if (failed) {
    MPI_Error_class(status.MPI_ERROR, &error);
  }
  if (error != MPI_SUCCESS && error != MPI_ERR_TRUNCATE) {
    check(status.MPI_ERROR, posted.receiving ? "MPI_Irecv" : "MPI_Isend");
  }
  if (!posted.receiving) {
    return;
  }
  int bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  if (error != MPI_SUCCESS || bytes != posted.bytes || status.MPI_TAG != posted.tag) {
    throw Failure("the ranks disagree: rank " + std::to_string(posted.peer) +
                  " called another collective, or this one with another size, dtype, root or "
                  "reduction. Every rank must call the same collectives in the same order.");
  }
}

}  // namespace pgx::mpi
