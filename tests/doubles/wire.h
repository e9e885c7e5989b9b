// How the ranks of the NCCL double reach each other: local sockets, which buffer no send.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

#include "nccl.h"

namespace sim {

using Bytes = std::span<std::byte>;

struct Fault : std::runtime_error {
  Fault(ncclResult_t result, const std::string& text) : std::runtime_error(text), result(result) {}
  ncclResult_t result;
};

// Messages never hold up collectives, or the reverse.
enum Channel { kCollectives, kMessages };

struct Transfer {
  int peer;
  bool sending;
  Bytes data;
};

class Wire {
 public:
  // Returns once every rank has come with the same id.
  Wire(uint64_t id, int rank, int size, const std::atomic<bool>& aborted);
  ~Wire();

  // All advance together. Those with one peer and direction keep their order.
  void run(Channel channel, const std::vector<Transfer>& transfers);
  // Returns once every peer has called it too, or is gone.
  void leave();

 private:
  struct Peer {
    int sockets[2][2] = {{-1, -1}, {-1, -1}};  // by channel, and by whether this end sends
  };

  void pause(int socket) const;

  const int rank_;
  const std::atomic<bool>& aborted_;
  std::vector<Peer> peers_;
};

}  // namespace sim
