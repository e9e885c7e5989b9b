#include "shm/collectives.h"

#include "core/spin.h"
#include "shm/kernels.h"

namespace pgx::shm {
namespace {

void put(std::byte* to, Bytes from) {
  copyBytes(to, from.data(), from.size());
}

void take(Bytes to, const std::byte* from) {
  copyBytes(to.data(), from, to.size());
}

// In the uneven collectives no rank knows every size. So each adds a hash for every buffer that it
// gives and subtracts one for every buffer that it expects: the group's total is zero if they fit.
uint64_t balanceOf(const Collective& collective, int rank, int size) {
  const Kind kind = collective.signature.kind;
  const int root = collective.signature.root;
  const auto edge = [](uint64_t from, uint64_t to, Bytes bytes) {
    return mix(mix(mix(0, from << 32 | to), bytes.size()), 0);
  };
  const auto& inputs = collective.inputs;
  const auto& outputs = collective.outputs;
  uint64_t balance = 0;
  for (int peer = 0; peer < size && !inPlace(kind); ++peer) {
    if (!inputs.empty() && (kind != Kind::Gather || peer == root)) {
      balance += edge(rank, peer, inputs[inputs.size() == 1 ? 0 : peer]);
    }
    if (!outputs.empty() && (kind != Kind::Scatter || peer == root)) {
      balance -= edge(peer, rank, outputs[outputs.size() == 1 ? 0 : peer]);
    }
  }
  return balance;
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

HostCollectives::HostCollectives(std::shared_ptr<Segment> segment, const Health& health)
    : segment_(std::move(segment)),
      health_(health),
      rank_(segment_->rank),
      size_(segment_->size),
      part_(segment_->layout.part),
      factors_(size_),
      sources_(size_) {}

void HostCollectives::run(const Collective& collective) {
  const Signature& signature = collective.signature;
  const auto inputs = collective.inputs;
  const auto outputs = collective.outputs;
  collective_ = &collective;
  verified_ = false;
  largest_ = largestOf(collective);
  switch (signature.kind) {
    case Kind::Barrier:
      return step();
    case Kind::Broadcast:
      return broadcast(outputs[0], signature.root);
    case Kind::AllReduce:
    case Kind::Reduce: {
      const bool wanted = signature.kind == Kind::AllReduce || signature.root == rank_;
      return largest_ <= segment_->layout.oneShot ? reduceEverywhere(outputs[0], wanted)
                                                  : reduceInShares(outputs[0], wanted);
    }
    case Kind::AllGather:
    case Kind::Gather:
      return gather(inputs[0], outputs);
    case Kind::Scatter:
      return scatter(inputs, outputs[0], signature.root);
    case Kind::ReduceScatter:
      return reduceScatter(inputs, outputs[0]);
    case Kind::AllToAll:
      return allToAll(inputs, outputs);
    default:
      throw std::logic_error("not a collective of dense tensors");
  }
}

template <typename Body>
void HostCollectives::forEachWindow(size_t length, Body body) {
  // The first step is taken even for no data: it is where `largest_` becomes the group's.
  size_t offset = 0;
  do {
    body(offset);
    offset += length;
  } while (offset < largest_);
}

void HostCollectives::broadcast(Bytes data, int root) {
  // The first copy in and the last copy out overlap nothing, so a short message goes in short
  // steps.
  const size_t length =
      std::clamp(roundDown(data.size() / 16, kCacheLine), part_, segment_->layout.slot);
  forEachWindow(length, [&](size_t offset) {
    const Bytes piece = window(data, offset, length);
    if (rank_ == root) {
      put(outbox(), piece);
    }
    step();
    if (rank_ != root) {
      take(piece, inbox(root));
    }
  });
}

void HostCollectives::reduceEverywhere(Bytes data, bool wanted) {
  put(outbox(), data);
  step();
  if (wanted) {
    reduceWithPeers(data, 0, data.data(), nullptr);
  }
}

// Each rank reduces one share of every chunk. A step carries a chunk's raw shares to their
// reducers, and in the one part that this leaves free, the reduced share of the chunk before.
void HostCollectives::reduceInShares(Bytes data, bool wanted) {
  const size_t length = segment_->layout.slot;
  Bytes previous;
  for (size_t offset = 0; offset < data.size() + length; offset += length) {
    const Bytes chunk = window(data, offset, length);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        put(outbox() + peer * part_, share(chunk, peer, size_));
      }
    }
    step();
    for (int peer = 0; peer < size_ && wanted; ++peer) {
      if (peer != rank_) {
        take(share(previous, peer, size_), inbox(peer) + peer * part_);
      }
    }
    const Bytes own = share(chunk, rank_, size_);
    reduceWithPeers(own, rank_ * part_, outbox() + rank_ * part_, wanted ? own.data() : nullptr);
    previous = chunk;
  }
}

void HostCollectives::gather(Bytes input, std::span<const Bytes> outputs) {
  const size_t length = segment_->layout.slot;
  const bool needed = collective_->signature.kind == Kind::AllGather || outputs.empty();
  forEachWindow(length, [&](size_t offset) {
    const Bytes own = window(input, offset, length);
    if (needed) {
      put(outbox(), own);
    }
    step();
    // Starting with this rank's own piece uses it while it is in the cache, and spreads the
    // readers over the slots.
    for (int i = 0; i < std::ssize(outputs); ++i) {
      const int peer = (rank_ + i) % size_;
      take(window(outputs[peer], offset, length), i == 0 ? own.data() : inbox(peer));
    }
  });
}

void HostCollectives::scatter(std::span<const Bytes> inputs, Bytes output, int root) {
  forEachWindow(part_, [&](size_t offset) {
    deal(inputs, offset);
    step();
    take(window(output, offset, part_),
         rank_ == root ? window(inputs[root], offset, part_).data() : inbox(root) + rank_ * part_);
  });
}

void HostCollectives::reduceScatter(std::span<const Bytes> inputs, Bytes output) {
  forEachWindow(part_, [&](size_t offset) {
    deal(inputs, offset);
    step();
    reduceWithPeers(window(inputs[rank_], offset, part_), rank_ * part_,
                    window(output, offset, part_).data(), nullptr);
  });
}

void HostCollectives::allToAll(std::span<const Bytes> inputs, std::span<const Bytes> outputs) {
  forEachWindow(part_, [&](size_t offset) {
    deal(inputs, offset);
    step();
    for (int peer = 0; peer < size_; ++peer) {
      take(window(outputs[peer], offset, part_), peer == rank_
                                                     ? window(inputs[peer], offset, part_).data()
                                                     : inbox(peer) + rank_ * part_);
    }
  });
}

void HostCollectives::deal(std::span<const Bytes> inputs, size_t offset) {
  for (int peer = 0; peer < std::ssize(inputs); ++peer) {
    if (peer != rank_) {
      put(outbox() + peer * part_, window(inputs[peer], offset, part_));
    }
  }
}

void HostCollectives::reduceWithPeers(Bytes own, size_t offset, std::byte* to, std::byte* also) {
  for (int peer = 0; peer < size_; ++peer) {
    sources_[peer] = peer == rank_ ? own.data() : inbox(peer) + offset;
  }
  const Signature& signature = collective_->signature;
  reduce({signature.element, signature.reduction, sources_, factors_.data()}, to, also, own.size());
}

void HostCollectives::step() {
  Slot& slot = segment_->slot(rank_, ++step_);
  if (!verified_) {
    slot.call = {collective_->signature, largest_, balanceOf(*collective_, rank_, size_),
                 collective_->factor};
  }
  slot.step.store(step_, std::memory_order_release);
  // With this fence the last rank to publish sees all the others, so it gets to ring the bell.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  awaitPeers();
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
  if (spin(allArrived, collective_->waiter, segment_->crowded)) {
    return;
  }
  const auto start = Clock::now();
  while (!segment_->stepBell().sleep(allArrived)) {
    health_.check();
    std::vector<int> missing, gone;
    for (int peer = next; peer < size_; ++peer) {
      // In this order, because a peer may publish and then leave.
      const bool present = segment_->present(peer);
      if (!arrived(peer)) {
        (present ? missing : gone).push_back(peer);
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
  const bool sameSize = inPlace(collective_->signature.kind);
  uint64_t balance = 0;
  size_t largest = 0;
  for (int peer = 0; peer < size_; ++peer) {
    const Call& call = segment_->slot(peer, step_).call;
    if (call.signature != collective_->signature || (sameSize && call.largest != largest_)) {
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
    text +=
        "  rank " + std::to_string(peer) + ": " + describe(segment_->slot(peer, step_).call) + "\n";
  }
  throw Disagreement(text +
                     "Every rank must call the same collectives in the same order, and expect "
                     "from each peer as much as that peer sends.");
}

}  // namespace pgx::shm
