#include "mpi/exchange.h"

#include <bit>
#include <set>

#include "core/spin.h"

namespace pgx::mpi {

// Every MPI has at least this many tags. A prime, so that no bit of the hash is lost.
constexpr uint64_t kTags = 32749;

Exchange::Exchange(const std::vector<int>& members, int tag, Health& health, size_t piece,
                   bool crowded)
    : communicator_(members, tag),
      groupTag_(tag),
      health_(health),
      piece_(piece),
      crowded_(crowded),
      silent_(members.size()) {}

void Exchange::giveUp() {
  for (MPI_Request& request : requests_) {
    abandon(request);
  }
  requests_.clear();
  started_.clear();
  expected_.clear();
  scratch_.release();
  scratchBytes_ = 0;
}

void Exchange::begin(const Collective& collective) {
  requireRunning();
  call_ = mix(mix(groupTag_, ++sequence_), std::bit_cast<uint64_t>(collective.signature));
  firstRound_ = round_;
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
// They are of equal length: under TCP's BBR, 63 KiB followed by 1 KiB often stalled for 10-100 ms.
void Exchange::post(int peer, Bytes data, size_t whole, bool receiving) {
  const int tag = static_cast<int>(mix(call_, whole) % kTags);
  const size_t pieces = chunksOf(data.size(), piece_), length = chunksOf(data.size(), pieces);
  for (size_t index = 0; index < pieces; ++index) {
    const Bytes piece = window(data, index * length, length);
    if (receiving) {
      expected_.push_back({peer, tag, piece, round_});
    } else {
      check(MPI_Isend(piece.data(), std::ssize(piece), MPI_BYTE, peer, tag, communicator_,
                      track(peer, round_)),
            "MPI_Isend");
    }
  }
}

MPI_Request* Exchange::track(int peer, uint64_t round) {
  started_.push_back({peer, round});
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

void Exchange::complete(uint64_t round) {
  const auto due = [&](const auto& each) { return each.round <= round; };
  // Twice before yielding the core, since a probe that fails may itself bring the message in.
  const auto advanced = [this] { return advance() || advance(); };
  while (std::ranges::any_of(started_, due) || std::ranges::any_of(expected_, due)) {
    if (spin(advanced, waiter_, crowded_)) {
      continue;
    }
    for (Vigil vigil(health_, timeout_); !sleepUntil(advanced);) {
      whileWaiting();
      vigil.look();
      if (vigil.overdue()) {
        throw timedOut(timeout_, missingPeers());
      }
    }
  }
}

bool Exchange::serveUntil(c10::function_ref<bool()> ready) {
  // The first step inside the host compares the neighbours' calls, and can say more.
  const auto served = [&] { return ready() || advance(round_ == firstRound_); };
  while (spin(served, waiter_, crowded_) || sleepUntil(served)) {
    if (ready()) {
      return true;
    }
  }
  // A short send counts as complete while it may still lie in one of MPI's queues.
  int arrived = 0;
  check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &arrived, MPI_STATUS_IGNORE),
        "MPI_Iprobe");
  return false;
}

bool Exchange::advance(bool lenient) {
  const bool started = startArrived(lenient);
  return reap() || started;
}

bool Exchange::startArrived(bool lenient) {
  std::fill(silent_.begin(), silent_.end(), false);
  const auto start = [&](const Expected& next) {
    int arrived = 0, bytes = 0;
    MPI_Status status;
    if (!silent_[next.peer]) {
      check(MPI_Iprobe(next.peer, MPI_ANY_TAG, communicator_, &arrived, &status), "MPI_Iprobe");
    }
    if (arrived != 0) {
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      if (bytes == std::ssize(next.data) && status.MPI_TAG == next.tag) {
        check(MPI_Irecv(next.data.data(), bytes, MPI_BYTE, next.peer, next.tag, communicator_,
                        track(next.peer, next.round)),
              "MPI_Irecv");
        return true;
      }
      if (!lenient) {
        disagreeWith(next.peer);
      }
    }
    silent_[next.peer] = true;
    return false;
  };
  return std::erase_if(expected_, start) > 0;
}

void Exchange::disagreeWith(int peer) {
  whileWaiting();  // it may have more to say
  // The peer finds out from this rank's messages, which may still wait for a connection.
  sleepUntil([&] { return reap(), requests_.empty(); });
  throw Failure("the ranks disagree: rank " + std::to_string(peer) +
                " called another collective, or this one with another size, dtype, root or "
                "reduction. Every rank must call the same collectives in the same order. To see "
                "what each rank called, set compare_calls=True in the options.");
}

bool Exchange::reap() {
  if (requests_.empty()) {
    return false;
  }
  int count = 0;
  indices_.resize(requests_.size());
  check(MPI_Testsome(std::ssize(requests_), requests_.data(), &count, indices_.data(),
                     MPI_STATUSES_IGNORE),
        "MPI_Testsome");
  size_t kept = 0;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] != MPI_REQUEST_NULL) {
      requests_[kept] = requests_[i];
      started_[kept++] = started_[i];
    }
  }
  requests_.resize(kept);
  started_.resize(kept);
  return count > 0;
}

std::vector<int> Exchange::missingPeers() const {
  std::set<int> missing;
  for (const Expected& next : expected_) {
    missing.insert(next.peer);
  }
  for (const Started& each : started_) {
    missing.insert(each.peer);
  }
  return {missing.begin(), missing.end()};
}

}  // namespace pgx::mpi
