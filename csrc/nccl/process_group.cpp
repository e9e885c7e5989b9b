#include "nccl/process_group.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

#include "core/cuda_driver.h"
#include "nccl/calls.h"
#include "nccl/comparison.h"
#include "nccl/rendezvous.h"
#include "nccl/teardown.h"
#include "nccl/work.h"

namespace pgx::nccl {

constexpr const char* kNoConnectingInCapture =
    ": this needs a new communicator, which cannot be made while a graph is captured. Run the same "
    "calls once before the capture.";

ProcessGroupNCCLX::ProcessGroupNCCLX(Setup setup)
    : Backend(kName, setup.rank, setup.size, setup.timeout),
      setup_(std::move(setup)),
      watchdog_(
          std::make_unique<Watchdog>(setup_.name, rank_, setup_.endsProcess, health_, history())) {
  init();
}

ProcessGroupNCCLX::~ProcessGroupNCCLX() {
  if (fork_.inChild()) {
    static_cast<void>(watchdog_.release());  // its thread is the parent's
  }
  abort();
}

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroupNCCLX::getBackendOptions() {
  return c10::make_intrusive<Placeholder<ProcessGroupNCCLX>>(timeout());
}

std::optional<c10::Device> ProcessGroupNCCLX::device() const {
  return bound_ ? std::optional(token_.device()) : std::nullopt;
}

bool ProcessGroupNCCLX::capturing() const {
  const c10::impl::VirtualGuardImpl api(setup_.usualDevice.type());
  return isCapturing(api.getStream(device().value_or(api.getDevice())));
}

Backend::WorkPtr ProcessGroupNCCLX::start(const Request& request) {
  fork_.check();
  requireSupport(request, rank_, *setup_.library);
  try {
    health_->check();
    bind(deviceOf(request));
    TORCH_CHECK_VALUE(request.kind() != Kind::Barrier || !capturing(), kName,
                      ": barrier: it blocks the host, so it cannot be captured in a graph.");
    if (setup_.comparesCalls && request.sequence != 0) [[unlikely]] {
      compare(request);
    }
    return isMessage(request.kind()) && !request.batch ? startOnPair(request)
                                                       : startOnGroup(request);
  } catch (const Refusal& refusal) {
    C10_THROW_ERROR(ValueError, c10::str(kName, ": ", name(request.kind()), ": ", refusal.what()));
  } catch (const Failure& failure) {
    fail(request.label().in(setup_.name), failure, request.sequence);
  }
}

void ProcessGroupNCCLX::compare(const Request& request) {
  const auto lookOut = [&] {
    if (const auto deserters = history()->log.deserters(request.sequence); !deserters.empty()) {
      throw departed(deserters);
    }
  };
  try {
    compareCalls(*setup_.store, request, ++comparisons_, rank_, size_, *health_, lookOut);
  } catch (const Disagreement& error) {
    history()->log.end(request.line, Logbook::State::Disagreed);
    C10_THROW_ERROR(DistBackendError,
                    c10::str(kName, ": ", request.label().in(setup_.name), ": ", error.what()));
  } catch (const std::exception& error) {
    throw Failure(error.what());  // also the store's own errors
  }
}

Backend::WorkPtr ProcessGroupNCCLX::startOnGroup(const Request& request) {
  std::unique_lock lock(mutex_);
  connectGroup(request.timeout);
  WorkPtr work = launch(request, lane_, choose(routes_, request).communicator, rank_, size_);
  lock.unlock();
  if (!request.async && work) {
    work->wait(kNoTimeout);
  }
  return work;
}

// A communicator of two, so that no other rank need take part, and a message waits for nothing but
// earlier ones between the same two ranks.
Backend::WorkPtr ProcessGroupNCCLX::startOnPair(const Request& request) {
  const int peer = request.operations[0].signature.root;
  std::unique_lock lookup(pairsMutex_);
  Pair& pair = pairs_[peer];
  lookup.unlock();
  const std::lock_guard lock(pair.mutex);
  if (!pair.lane) {
    const auto [low, high] = std::minmax(rank_, peer);
    pair.communicator = std::make_shared<Communicator>(setup_.library, setup_.messageConfig,
                                                       c10::str("pair/", low, "-", high));
    try {
      connect(pair.communicator, {low, high}, request.timeout);
    } catch (const Failure& failure) {
      throw Failure(
          c10::str(failure.what(), " An unbatched message does not match one in a batch."));
    }
    pair.lane = std::make_shared<Lane>(token_.device(), setup_.highPriority, events_);
  }
  return launch(request, pair.lane, pair.communicator, rank_ > peer, 2);
}

Backend::WorkPtr ProcessGroupNCCLX::launch(const Request& request,
                                           const std::shared_ptr<Lane>& lane,
                                           const CommunicatorPtr& communicator, int rank,
                                           int size) {
  const Lane::Launch launch =
      lane->launch(request, communicator, *watchdog_, [&](const c10::Stream& stream) {
        if (setup_.checksNan) {
          requireNoNan(request, rank_, stream);
        }
        enqueue(request, *communicator, stream, rank, size, token_);
      });
  if (launch.captured) {
    history()->log.end(request.line, Logbook::State::Done);
  }
  const bool blocksHost = request.kind() == Kind::Barrier || setup_.blockingWait;
  if (!blocksHost && !needsHandle(request)) {
    return {};
  }
  return c10::make_intrusive<StreamWork>(rank_, request, token_, launch, lane, health_, blocksHost);
}

c10::Device ProcessGroupNCCLX::deviceOf(const Request& request) const {
  for (const Operation& operation : request.operations) {
    TORCH_CHECK_VALUE(operation.device == request.device(), kName, ": the batch has tensors on ",
                      request.device(), " and on ", operation.device, ". Move them to one device.");
  }
  const c10::Device usual = setup_.usualDevice;
  if (request.kind() == Kind::Barrier && request.device().is_cpu()) {
    if (bound_) {
      return token_.device();
    }
    // Device 0 is also what is current in a process that has chosen none.
    const c10::Device current = c10::impl::VirtualGuardImpl(usual.type()).getDevice();
    return current.index() != 0 ? current : usual;
  }
  TORCH_CHECK_VALUE(request.device().type() == usual.type(), kName, ": ", name(request.kind()),
                    ": the tensor is on ", request.device(), ". Move it to ", usual.type(),
                    ", or use the backend \"pgx\", which takes both.");
  return request.device();
}

void ProcessGroupNCCLX::bind(c10::Device device) {
  if (!bound_) [[unlikely]] {
    std::call_once(binding_, [&] {
      TORCH_CHECK_VALUE(!isCapturing(c10::impl::VirtualGuardImpl(device.type()).getStream(device)),
                        kName, kNoConnectingInCapture);
      const c10::InferenceMode normalTensors(false);
      token_ = at::empty(1, at::device(device).dtype(at::kByte));
      events_ = std::make_shared<EventPool>(device);
      lane_ = std::make_shared<Lane>(device, setup_.highPriority, events_);
      watchdog_->start(device);
      bound_ = true;
    });
  }
  TORCH_CHECK_VALUE(device == token_.device(), kName, ": the call is for ", device,
                    ", but group \"", setup_.name, "\" has used ", token_.device(),
                    ", and has one device a rank. Move the tensor. If a barrier chose that device, "
                    "pass `device_id` to init_process_group.");
}

void ProcessGroupNCCLX::connect(const CommunicatorPtr& communicator,
                                const std::vector<int>& members, Timeout timeout) {
  TORCH_CHECK_VALUE(!capturing(), kName, kNoConnectingInCapture);
  const c10::DeviceGuard guard(token_.device());
  watchdog_->watch(communicator);
  try {
    const ncclUniqueId id =
        meet(*setup_.store, *communicator, members, rank_, timeout, *health_, history()->log);
    runErrand("connecting", communicator, timeout, [&] {
      communicator->connect(id,
                            static_cast<int>(std::ranges::find(members, rank_) - members.begin()),
                            static_cast<int>(members.size()));
    });
  } catch (const std::exception& error) {
    runErrand("giving up connecting", communicator, timeout, [&] { communicator->abort(); });
    watchdog_->forget(communicator);
    throw Failure(error.what());  // also the store's own errors
  }
}

void ProcessGroupNCCLX::connectRoutes(const std::vector<Route>& routes, Timeout timeout) {
  for (const Route& route : routes) {
    const CommunicatorPtr& communicator = route.communicator;
    if (std::ranges::find(kept_, communicator) != kept_.end()) {
      continue;
    }
    if (!communicator->connected()) {
      std::vector<int> everyone(size_);
      std::iota(everyone.begin(), everyone.end(), 0);
      connect(communicator, everyone, timeout);
    }
    kept_.push_back(communicator);
    const c10::DeviceGuard guard(token_.device());
    for (const Segment& segment : segments_) {
      runErrand("registering memory", communicator, timeout,
                [&] { communicator->registerSegment(segment); });
    }
  }
}

void ProcessGroupNCCLX::connectGroup(Timeout timeout) {
  if (!connected_) [[unlikely]] {
    connectRoutes(routes_, timeout);
    connected_ = true;
  }
}

void ProcessGroupNCCLX::eagerConnectSingleDevice(at::Device device) {
  bind(device);
  manage("connecting", [&] { connectGroup(timeout()); });
}

void ProcessGroupNCCLX::setRoutes(std::vector<Route> routes) {
  fork_.check();
  const std::lock_guard lock(mutex_);
  if (connected_) {
    connectRoutes(routes, timeout());
  }
  routes_ = std::move(routes);
}

void ProcessGroupNCCLX::evict(const CommunicatorPtr& communicator) {
  manage("evicting a communicator", [&] {
    if (std::erase(kept_, communicator) != 0) {
      // NCCL lets its operations finish first.
      runErrand("evicting a communicator", communicator, timeout(),
                [&] { communicator->destroy(); });
      watchdog_->forget(communicator);
    }
  });
}

void ProcessGroupNCCLX::splitInto(ProcessGroupNCCLX* child, int color) {
  inherit(child, false, [&](Communicator& parent, Communicator* part) {
    parent.split(part, color, child ? child->rank_ : 0);
  });
}

bool ProcessGroupNCCLX::shrinkInto(ProcessGroupNCCLX& child, std::vector<int> excluded) {
  return inherit(&child, true,
                 [&](Communicator& parent, Communicator* rest) { parent.shrink(*rest, excluded); });
}

bool ProcessGroupNCCLX::inherit(ProcessGroupNCCLX* child, bool shrinking,
                                c10::function_ref<void(Communicator&, Communicator*)> make) {
  TORCH_CHECK_VALUE(!capturing(), kName, kNoConnectingInCapture);
  const CommunicatorPtr offspring = child ? child->routes_.back().communicator : nullptr;
  if (child) {
    child->bind(token_.device());
    child->watchdog_->watch(offspring);
  }
  const char* errand = shrinking ? "shrinking" : "splitting";
  bool shares = false;
  manage(errand, [&] {
    connectGroup(timeout());
    awaitCollectives();  // NCCL demands it of a parent
    const CommunicatorPtr& parent = routes_.back().communicator;
    shares = child && parent->sharesWithChild(shrinking);
    if (shares) {
      parent->shareFate(*offspring, health_, child->health_);
    }
    runErrand(errand, parent, timeout(), [&] { make(*parent, offspring.get()); });
  });
  return shares;
}

void ProcessGroupNCCLX::registerSegment(Segment segment) {
  manage("registering memory", [&] {
    segments_.push_back(segment);
    for (const auto& communicator : kept_) {
      runErrand("registering memory", communicator, timeout(),
                [&] { communicator->registerSegment(segment); });
    }
  });
}

void ProcessGroupNCCLX::deregisterSegment(uintptr_t address) {
  manage("deregistering memory", [&] {
    const auto segment = std::ranges::find(segments_, address, &Segment::address);
    TORCH_INTERNAL_ASSERT(segment != segments_.end());
    awaitCollectives();
    for (const auto& communicator : kept_) {
      runErrand("deregistering memory", communicator, timeout(),
                [&] { communicator->deregisterSegment(*segment); });
    }
    segments_.erase(segment);
  });
}

void ProcessGroupNCCLX::awaitCollectives() {
  if (bound_ && lane_->last()) {
    awaitOnHost(*lane_->last(), *health_);
  }
}

void ProcessGroupNCCLX::runErrand(const char* errand, const CommunicatorPtr& communicator,
                                  Timeout timeout, c10::function_ref<void()> call) {
  const auto flight = std::make_shared<Flight>(errand, communicator, timeout);
  watchdog_->watch(flight);
  const auto retire = c10::make_scope_exit([&] { flight->retire(); });
  call();
}

void ProcessGroupNCCLX::manage(const char* step, c10::function_ref<void()> action) {
  fork_.check();
  try {
    const std::lock_guard lock(mutex_);
    health_->check();
    const c10::OptionalDeviceGuard guard(device());
    action();
  } catch (const Refusal& refusal) {
    C10_THROW_ERROR(DistBackendError, c10::str(kName, ": ", step, ": ", refusal.what()));
  } catch (const Failure& failure) {
    fail(c10::str(step, " (group \"", setup_.name, "\")"), failure);
  }
}

void ProcessGroupNCCLX::fail(const std::string& what, const Failure& failure, uint64_t sequence) {
  // The first cause says more than what followed from it.
  const std::string message = history()->annotate(
      what + ": " +
          (failed() ? "the group can no longer be used: " + health_->reason() : failure.what()),
      sequence);
  watchdog_->fail(message);
  C10_THROW_ERROR(DistBackendError, c10::str(kName, ": ", message));
}

void ProcessGroupNCCLX::close(Timeout grace, const std::string& reason) {
  if (fork_.inChild()) {
    return;
  }
  const bool idle = grace > Timeout(0) && bound_ && watchdog_->drain(grace) && !failed();
  history()->dismiss();
  // Destroying waits for the other ranks, so it is only for a group that they all destroy.
  if (idle && grace == kForever) {
    health_->fail(reason);
    history()->log.leave();
    // Any two ranks made the ones that they share in the same order, since each waited for both.
    if (!destroyAll(watchdog_->forgetAll(), token_.device(), *setup_.store, timeout())) {
      TORCH_WARN(kName, ": gave up waiting for the other ranks to destroy group \"", setup_.name,
                 "\". Every rank must destroy its groups, in the same order.");
    }
  }
  watchdog_->abort(reason);
  watchdog_->stop();
  history()->close();
}

}  // namespace pgx::nccl
