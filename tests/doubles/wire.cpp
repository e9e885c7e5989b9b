#include "wire.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <memory>

namespace sim {
namespace {

constexpr int kPauseMs = 5;

struct Address {
  Address(uint64_t id, int rank) {
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "pgx-nccl-double-%lx-%d", id, rank);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
  sockaddr_un name{AF_UNIX};
};

struct Hello {
  int rank, channel;
};

int openSocket() {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

// The receiver says how much it expects, and only then does the sender write.
struct Progress {
  Transfer transfer;
  uint64_t expected = transfer.data.size();
  size_t moved = 0;  // of `expected` itself, and then of the data

  bool writing() const { return (moved < sizeof expected) != transfer.sending; }
  bool done() const { return moved == sizeof expected + transfer.data.size(); }

  bool advance(int socket) {
    const Bytes rest = moved < sizeof expected
                           ? std::as_writable_bytes(std::span(&expected, 1)).subspan(moved)
                           : transfer.data.subspan(moved - sizeof expected);
    const ssize_t count = writing()
                              ? send(socket, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recv(socket, rest.data(), rest.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      return false;
    }
    if (count <= 0) {
      throw Fault(ncclRemoteError,
                  "Connection closed by remote peer " + std::to_string(transfer.peer));
    }
    moved += count;
    if (moved >= sizeof expected && expected != transfer.data.size()) {
      throw Fault(ncclInvalidUsage, "Message of " + std::to_string(transfer.data.size()) +
                                        " bytes meets a receive of " + std::to_string(expected));
    }
    return true;
  }
};

}  // namespace

Wire::Wire(uint64_t id, int rank, int size, const std::atomic<bool>& aborted)
    : rank_(rank), aborted_(aborted), peers_(size) {
  const int listener = openSocket();
  const std::shared_ptr<void> closer(nullptr, [=](void*) { close(listener); });
  if (bind(listener, Address(id, rank).get(), sizeof(sockaddr_un)) != 0 ||
      listen(listener, 128) != 0) {
    throw Fault(ncclInvalidUsage,
                "Rank " + std::to_string(rank) + " is taken in this communicator");
  }
  for (int peer = 0; peer < size; ++peer) {
    for (int channel = 0; channel < 2 && peer != rank; ++channel) {
      const int socket = peers_[peer].sockets[channel][true] = openSocket();
      while (connect(socket, Address(id, peer).get(), sizeof(sockaddr_un)) != 0) {
        pause(-1);
      }
      const Hello hello{rank, channel};
      send(socket, &hello, sizeof hello, MSG_NOSIGNAL);
    }
  }
  for (int arrived = 0; arrived < 2 * (size - 1); ++arrived) {
    pause(listener);
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Hello hello;
    if (recv(socket, &hello, sizeof hello, MSG_WAITALL) != sizeof hello) {
      throw Fault(ncclRemoteError, "Connection closed by remote peer");
    }
    peers_[hello.rank].sockets[hello.channel][false] = socket;
  }
}

Wire::~Wire() {
  for (const Peer& peer : peers_) {
    for (const auto& [receiving, sending] : peer.sockets) {
      close(receiving);
      close(sending);
    }
  }
}

// Until the socket can be read, or for a moment if there is none.
void Wire::pause(int socket) const {
  pollfd wanted{socket, POLLIN};
  do {
    if (aborted_) {
      throw Fault(ncclInternalError, "Aborted");
    }
  } while (poll(&wanted, 1, socket < 0 ? 1 : kPauseMs) <= 0 && socket >= 0);
}

void Wire::run(Channel channel, const std::vector<Transfer>& transfers) {
  std::map<int, std::deque<Progress>> queues;
  std::vector<Bytes> own[2];
  for (const Transfer& transfer : transfers) {
    if (transfer.peer == rank_) {
      own[transfer.sending].push_back(transfer.data);
    } else {
      queues[peers_[transfer.peer].sockets[channel][transfer.sending]].push_back({transfer});
    }
  }
  for (size_t i = 0; i < own[true].size(); ++i) {
    std::memmove(own[false][i].data(), own[true][i].data(), own[true][i].size());
  }
  while (true) {
    std::vector<pollfd> wanted;
    for (auto& [socket, queue] : queues) {
      while (!queue.empty() && queue.front().advance(socket)) {
        if (queue.front().done()) {
          queue.pop_front();
        }
      }
      if (!queue.empty()) {
        wanted.push_back({socket, static_cast<short>(queue.front().writing() ? POLLOUT : POLLIN)});
      }
    }
    if (wanted.empty()) {
      return;
    }
    if (aborted_) {
      throw Fault(ncclInternalError, "Aborted");
    }
    poll(wanted.data(), wanted.size(), kPauseMs);
  }
}

void Wire::leave() {
  for (const Peer& peer : peers_) {
    shutdown(peer.sockets[kCollectives][true], SHUT_WR);
  }
  for (const Peer& peer : peers_) {
    if (const int socket = peer.sockets[kCollectives][false]; socket >= 0) {
      pause(socket);
    }
  }
}

}  // namespace sim
