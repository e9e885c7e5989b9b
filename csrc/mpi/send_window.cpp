#include "mpi/send_window.h"

#include "core/health.h"

namespace pgx::mpi {

SendWindow::SendWindow(MPI_Comm communicator, int rank, size_t size, const Health& health,
                       std::shared_ptr<FlowControl> flow)
    : communicator_(communicator),
      rank_(rank),
      health_(&health),
      flow_(std::move(flow)),
      peers_(size) {}

// A marker goes only in front of more data, so the receiver comes to every one.
bool SendWindow::admit(int target, size_t bytes) {
  Peer& peer = peers_[target];
  if (peer.sinceMarker >= flow_->collectiveWindow / 2) {
    peer.sinceMarker = 0;
    check(MPI_Issend(nullptr, 0, MPI_BYTE, target, kMarkerTag, communicator_,
                     &peer.markers.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Issend");
  }
  while (peer.markers.size() > 1) {
    int taken = 0;
    check(MPI_Test(&peer.markers.front(), &taken, MPI_STATUS_IGNORE), "MPI_Test");
    if (taken == 0 && !peer.overdrawn) {
      return false;
    }
    if (taken == 0) {
      break;
    }
    peer.markers.erase(peer.markers.begin());
    peer.overdrawn = false;
  }
  peer.sinceMarker += std::min(bytes, kMostEager) + FlowControl::kMessageOverhead;
  return true;
}

void SendWindow::overdraw(const std::vector<int>& peers) {
  for (const int peer : peers) {
    peers_[peer].overdrawn = true;
    flow_->warn(rank_, peer);
  }
}

bool SendWindow::takeIfMarker(const MPI_Status& status) {
  if (status.MPI_TAG != kMarkerTag) [[likely]] {
    probed_.store(probed_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return false;
  }
  const std::lock_guard lock(mutex_);
  takeMarker(status.MPI_SOURCE);
  peers_[status.MPI_SOURCE].takenEarly = 0;
  return true;
}

std::optional<int> SendWindow::takeMarker(int source) {
  int arrived = 0;
  MPI_Status status;
  check(MPI_Iprobe(source, kMarkerTag, communicator_, &arrived, &status), "MPI_Iprobe");
  if (arrived == 0) {
    return std::nullopt;
  }
  check(MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, kMarkerTag, communicator_,
                 MPI_STATUS_IGNORE),
        "MPI_Recv");
  return status.MPI_SOURCE;
}

void SendWindow::onSlowWait(const SlowWait& wait) {
  const std::lock_guard lock(mutex_);
  if (closed_ || finalized()) {
    return;
  }
  const RunClock::duration idle = idle_.idle(probed_.load(std::memory_order_relaxed));
  // A collective of this group takes the markers of all whom it waits for.
  const bool direct = wait.group == health_ && !wait.isCollective && wait.blockedOn >= 0;
  const bool all = flow_->shouldGiveWay(wait, idle, false);
  if (!all && !(direct && flow_->shouldGiveWay(wait, idle, true))) {
    return;
  }
  try {
    // One marker is normal. A second shows that its sender was waiting.
    while (const std::optional<int> sender = takeMarker(all ? MPI_ANY_SOURCE : wait.blockedOn)) {
      if (++peers_[*sender].takenEarly > 1) {
        flow_->warn(*sender, rank_);
      }
    }
  } catch (const Failure&) {
    // The group's own next call meets it.
  }
}

void SendWindow::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (Peer& peer : peers_) {
    std::ranges::for_each(peer.markers, abandon);
  }
}

}  // namespace pgx::mpi
