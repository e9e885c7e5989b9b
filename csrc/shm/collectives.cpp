#include "shm/collectives.h"

#include <utility>

#include "core/spin.h"
#include "shm/kernels.h"

namespace pgx::shm {
namespace {

// In the uneven collectives no rank knows every size. So each adds a hash for every buffer that it
// gives and subtracts one for every buffer that it expects: the group's total is zero if they fit.
uint64_t balanceOf(const Collective& collective, int rank, int size) {
  const auto edge = [](uint64_t from, uint64_t to, const Bytes* bytes) {
    return bytes == nullptr ? 0 : mix(mix(mix(0, from << 32 | to), bytes->size()), 0);
  };
  // Each rank takes its own hash of the whole size from that of rank 0.
  uint64_t balance = mix(0, collective.whole) * (rank == 0 ? size - 1 : -1);
  for (int peer = 0; peer < size && !inPlace(collective.signature.kind); ++peer) {
    balance += edge(rank, peer, collective.given(peer)) - edge(peer, rank, collective.taken(peer));
  }
  return balance;
}

Bytes windowOf(const Bytes* part, size_t offset, size_t length) {
  return part == nullptr ? Bytes() : window(*part, offset, length);
}

size_t largestOf(const Collective& collective) {
  size_t largest = 0;
  for (const auto& side : {collective.inputs, collective.outputs}) {
    for (const Bytes bytes : side) {
      largest = std::max(largest, bytes.size());
    }
  }
  return largest;
}

std::string describe(const Call& call) {
  const Signature& signature = call.signature;
  std::string text = name(signature.kind);
  if (signature.kind == Kind::Barrier) {
    return text;
  }
  if (signature.reduction != Reduction::None) {
    text.append(" ").append(name(signature.reduction));
  }
  text.append(" of ").append(dtypeName(signature.dtype));
  text.append(inPlace(signature.kind) ? ", " : ", in parts of up to ");
  text.append(std::to_string(call.largest)).append(" bytes");
  if (hasRoot(signature.kind)) {
    text.append(", root ").append(std::to_string(signature.root));
  }
  return text;
}

}  // namespace

HostCollectives::HostCollectives(std::shared_ptr<Segment> segment, const Health& health,
                                 std::vector<int> ranks, Wait wait)
    : segment_(std::move(segment)),
      health_(health),
      ranks_(std::move(ranks)),
      wait_(std::move(wait)),
      rank_(segment_->rank),
      size_(segment_->size),
      part_(segment_->layout.part),
      factors_(size_),
      sources_(size_) {}

// Every algorithm takes its first step even if it has no data. Until then it changes no tensor,
// and `largest_` is only this rank's.
void HostCollectives::run(const Collective& collective) {
  collective_ = &collective;
  verified_ = false;
  largest_ = largestOf(collective);
  sameSize_ = inPlace(collective.signature.kind);
  switch (collective.signature.kind) {
    case Kind::Barrier:
      return step();
    case Kind::Broadcast:
      return broadcast(collective.outputs[0], collective.signature.root);
    case Kind::AllReduce:
    case Kind::Reduce:
      return largest_ <= segment_->layout.oneShot ? reduceEverywhere(collective.outputs[0])
                                                  : reduceInShares(collective.outputs[0]);
    case Kind::ReduceScatter:
      return reduceScatter(collective.inputs, collective.outputs[0]);
    default:
      return move();
  }
}

void HostCollectives::agree(const Collective& collective, size_t bytes) {
  Collective bare = collective;
  bare.inputs = bare.outputs = {};
  collective_ = &bare;
  verified_ = false;
  largest_ = bytes;
  sameSize_ = true;
  step();
}

template <typename Part>
void HostCollectives::deal(Part part) {
  forEachPeer(rank_, size_, [&](int peer) {
    const Bytes bytes = part(peer);
    copyBytes(cell(peer), bytes.data(), bytes.size());
  });
}

void HostCollectives::broadcast(Bytes data, int root) {
  // The first copy in and the last copy out overlap nothing, so a short message takes short steps.
  const size_t most = segment_->layout.slot;
  const size_t length =
      std::clamp(roundDown(data.size() / 32, kCacheLine), roundUp(most / 16, kCacheLine), most);
  for (size_t offset = 0; offset == 0 || offset < data.size(); offset += length) {
    const Bytes piece = window(data, offset, length);
    std::byte* const slot = segment_->slot(root, step_ + 1).data();
    if (rank_ == root) {
      copyBytes(slot, piece.data(), piece.size());
    }
    step();
    if (rank_ != root) {
      copyBytes(piece.data(), slot, piece.size());
    }
  }
}

void HostCollectives::reduceEverywhere(Bytes data) {
  deal([&](int peer) { return collective_->reaches(peer) ? data : Bytes(); });
  step();
  if (collective_->reaches(rank_)) {
    reduceCells(data, data.data());
  }
}

// Each rank reduces one share of every chunk, and leaves the result in the cells that brought the
// inputs. A step later it trades the peers' results for its inputs to the next chunk.
void HostCollectives::reduceInShares(Bytes data) {
  const size_t length = size_ * part_;
  const bool wanted = collective_->reaches(rank_);
  deal([&](int peer) { return share(window(data, 0, length), peer, size_); });
  for (size_t offset = 0; offset < data.size(); offset += length) {
    const Bytes chunk = window(data, offset, length);
    const Bytes next = window(data, offset + length, length);
    step();
    reduceCells(share(chunk, rank_, size_),
                wanted ? kEverySource : cell(collective_->signature.root));
    step();
    forEachPeer(rank_, size_, [&](int peer) {
      trade(cell(peer), wanted ? share(chunk, peer, size_) : Bytes(), share(next, peer, size_), {},
            nullptr);
    });
  }
}

void HostCollectives::reduceScatter(std::span<const Bytes> inputs, Bytes output) {
  for (size_t offset = 0; offset == 0 || offset < largest_; offset += part_) {
    deal([&](int peer) { return window(inputs[peer], offset, part_); });
    step();
    reduceCells(window(inputs[rank_], offset, part_), window(output, offset, part_).data());
  }
}

// All-gather, gather, scatter and all-to-all.
void HostCollectives::move() {
  const auto given = [&](int peer, size_t offset) {
    return windowOf(collective_->given(peer), offset, part_);
  };
  const auto taken = [&](int peer, size_t offset) {
    return windowOf(collective_->taken(peer), offset, part_);
  };
  deal([&](int peer) { return given(peer, 0); });
  for (size_t offset = 0; offset == 0 || offset < largest_; offset += part_) {
    step();
    // This rank's own part is copied along with the first trade, at the offset that is being
    // given: in an all-gather that is the same memory. So its first window comes last.
    const size_t next = offset + part_;
    const size_t ownOffset = next < largest_ ? next : 0;
    Bytes ownTo = taken(rank_, ownOffset);
    const std::byte* const ownFrom = given(rank_, ownOffset).data();
    forEachPeer(rank_, size_, [&](int peer) {
      trade(cell(peer), taken(peer, offset), given(peer, next), std::exchange(ownTo, {}), ownFrom);
    });
    copyBytes(ownTo.data(), ownFrom, ownTo.size());
  }
}

void HostCollectives::reduceCells(Bytes own, std::byte* to) {
  for (int peer = 0; peer < size_; ++peer) {
    sources_[peer] = peer == rank_ ? own.data() : cell(peer);
  }
  const Signature& signature = collective_->signature;
  reduce({signature.element, signature.reduction, sources_, factors_.data()}, to, own.size());
}

void HostCollectives::step() {
  Slot& slot = segment_->slot(rank_, ++step_);
  if (!verified_) {
    slot.call = {collective_->signature, largest_, balanceOf(*collective_, rank_, size_),
                 collective_->factor};
  }
  slot.step.store(step_, std::memory_order_release);
  awaitPeers();
  // The last rank to publish never sleeps, so it gets here and wakes those that do.
  segment_->stepBell().ring();
  if (!verified_) {
    verify();
  }
}

void HostCollectives::awaitPeers() {
  const auto arrived = [&](int peer) {
    return segment_->slot(peer, step_).step.load(std::memory_order_acquire) == step_;
  };
  int next = 0;
  const auto allArrived = [&] {
    while (next < size_ && arrived(next)) {
      ++next;
    }
    return next == size_;
  };
  if (wait_ ? allArrived() : spin(allArrived, collective_->waiter, segment_->crowded)) {
    return;
  }
  const auto start = Clock::now();
  while (!(wait_ ? wait_(allArrived) : segment_->stepBell().sleep(allArrived))) {
    health_.check();
    std::vector<int> missing, gone;
    for (int peer = next; peer < size_; ++peer) {
      // In this order, because a peer may publish and then leave.
      const bool present = segment_->present(peer);
      if (!arrived(peer)) {
        (present ? missing : gone).push_back(rankOf(peer));
      }
    }
    if (!gone.empty()) {
      throw departed(gone);
    }
    if (!missing.empty() && Clock::now() - start >= collective_->timeout) {
      throw timedOut(collective_->timeout, missing);
    }
  }
}

// The calls lie in the cache lines that the first step has just read. Every rank sees the same
// ones, so either all go on or all stop here, still in step and with no tensor changed.
void HostCollectives::verify() {
  uint64_t balance = 0;
  size_t largest = 0;
  for (int peer = 0; peer < size_; ++peer) {
    const Call& call = segment_->slot(peer, step_).call;
    if (call.signature != collective_->signature || (sameSize_ && call.largest != largest_)) {
      reportDisagreement();
    }
    balance += call.balance;
    largest = std::max<size_t>(largest, call.largest);
    factors_[peer] = call.factor;
  }
  if (balance != 0) {
    reportDisagreement();
  }
  largest_ = largest;
  verified_ = true;
}

void HostCollectives::reportDisagreement() const {
  std::string text = "the ranks disagree.\n";
  for (int peer = 0; peer < size_; ++peer) {
    text += "  rank " + std::to_string(rankOf(peer)) + ": " +
            describe(segment_->slot(peer, step_).call) + "\n";
  }
  throw Disagreement(text +
                     "Every rank must call the same collectives in the same order, and expect "
                     "from each peer as much as that peer sends.");
}

}  // namespace pgx::shm
