#include "mpi/process_group.h"

#include "core/buffers.h"
#include "core/cuda_driver.h"
#include "core/work.h"
#include "mpi/collectives.h"
#include "mpi/engine.h"
#include "mpi/link.h"
#include "shm/collectives.h"
#include "shm/mailbox.h"

namespace pgx::mpi {

namespace {

void requireStageable(const Request& request) {
  const c10::Device device = request.device();
  TORCH_CHECK_VALUE(!isCapturing(c10::impl::VirtualGuardImpl(device.type()).getStream(device)),
                    "pgx_mpi: ", name(request.kind()),
                    ": it runs on the host, and cannot be captured in a graph. Use pgx_nccl.");
  for (const Operation& operation : request.operations) {
    TORCH_CHECK_VALUE(operation.signature.kind != Kind::SparseAllReduce,
                      "pgx_mpi: all_reduce: a sparse tensor must be on the CPU. Move it there.");
  }
}

}  // namespace

class ProcessGroupMPIX::CollectiveJob final : public CollectiveQueue::Job {
 public:
  CollectiveJob(std::shared_ptr<Engine> engine, const Request& request)
      : engine_(std::move(engine)),
        request_(request),
        position_(request.device(), engine_->copyStreams) {}

  std::exception_ptr run(Waiter waiter) override {
    // Inputs are let go at the end, however long the handle lives.
    const Request request = std::move(request_);
    return engine_->run(request, waiter, &position_);
  }

 private:
  const std::shared_ptr<Engine> engine_;
  Request request_;
  StreamPosition position_;
};

class ProcessGroupMPIX::TensorMessage final : public Message {
 public:
  TensorMessage(std::shared_ptr<Engine> engine, const Request& request)
      : engine_(std::move(engine)),
        request_(request),
        buffers_(operation(), engine_->rank, engine_->size),
        position_(request.kind() == Kind::Recv ? request.device() : c10::kCPU,
                  engine_->copyStreams) {
    const Signature& signature = operation().signature;
    sending = signature.kind == Kind::Send;
    data = sending ? buffers_.inputs()[0] : buffers_.outputs()[0];
    envelope = {.peer = signature.root,
                .tag = operation().tag,
                .bytes = data.size(),
                .dtype = signature.dtype};
    timeout = request.timeout;
    engine_->history->log.setWatched(request.line, false);  // it can stay posted for long
  }

  void onWanted() override { engine_->history->log.setWatched(request_.line, true); }

 private:
  const Operation& operation() const { return request_.operations[0]; }

  std::exception_ptr conclude(std::exception_ptr error) override {
    const auto range = std::move(request_.range);
    History& history = *engine_->history;
    try {
      if (error) {
        std::rethrow_exception(error);
      }
      position_.resume([&] { buffers_.writeBack(); });
      history.log.end(request_.line, Logbook::State::Done);
      return nullptr;
    } catch (const Disagreement& cause) {
      history.log.end(request_.line, Logbook::State::Disagreed);
      return engine_->explain(request_, cause.what());
    } catch (const std::exception& cause) {
      history.log.end(request_.line, Logbook::State::Failed);
      if (engine_->usesMpi && linked) {
        buffers_.abandon(operation());
      }
      return engine_->explain(
          request_, engine_->health->failed() ? history.annotate(cause.what(), 0) : cause.what());
    }
  }

  const std::shared_ptr<Engine> engine_;
  Request request_;
  const Buffers buffers_;
  StreamPosition position_;
};

ProcessGroupMPIX::ProcessGroupMPIX(const Wiring& wiring, c10::intrusive_ptr<Options> options)
    : Backend(kName, wiring.rank, wiring.size, options->timeout),
      options_(std::move(options)),
      usesSharedMemory_(wiring.segment != nullptr),
      engine_(new Engine{rank_, size_, options_->group_name, !wiring.mpiRanks.empty(),
                         !wiring.mpiRanks.empty() && options_->comparesCalls.value_or(false),
                         history(), wiring.segment}),
      queue_(std::make_shared<CollectiveQueue>(engine_->health)) {
  Health& health = *engine_->health;
  health.lookout = [engine = engine_.get()](Clock::duration waited) { engine->lookOut(waited); };
  std::unique_ptr<Link> link;
  if (!engine_->usesMpi) {
    engine_->collectives = std::make_unique<shm::HostCollectives>(wiring.segment, health);
    link = std::make_unique<shm::Mailbox>(wiring.segment);
  } else {
    engine_->collectives = std::make_unique<MpiCollectives>(
        MpiCollectives::Setup{wiring.mpiRanks, wiring.mpiTag, rank_, wiring.hostOf, wiring.segment,
                              options_->maxPart, wiring.crowded},
        health);
    link = std::make_unique<MpiLink>(wiring.mpiRanks, wiring.mpiTag, options_->maxPart,
                                     history()->log);
  }
  messenger_ =
      std::make_shared<Messenger>(std::move(link), engine_->health, rank_, size_, wiring.crowded);
  init();
}

ProcessGroupMPIX::~ProcessGroupMPIX() {
  if (fork_.inChild()) {
    new std::tuple(engine_, queue_, messenger_, callbacks_);  // their threads are the parent's
  }
  abort();
}

Backend::WorkPtr ProcessGroupMPIX::start(const Request& request) {
  fork_.check();
  if (!request.device().is_cpu()) [[unlikely]] {
    requireStageable(request);
  }
  if (isMessage(request.kind())) {
    auto message = std::make_shared<TensorMessage>(engine_, request);
    messenger_->post(message);
    return c10::make_intrusive<Work>(rank_, request, std::move(message), messenger_, callbacks_);
  }
  std::exception_ptr error;
  if (!needsHandle(request) &&
      queue_->tryRunNow([&] { error = engine_->run(request, Waiter::Caller); })) {
    if (error) {
      std::rethrow_exception(error);
    }
    return {};
  }
  auto job = std::make_shared<CollectiveJob>(engine_, request);
  queue_->push(job);
  auto work = c10::make_intrusive<Work>(rank_, request, std::move(job), queue_, callbacks_);
  if (!request.async) {
    work->wait(kNoTimeout);
  }
  return work;
}

void ProcessGroupMPIX::setTimeout(Timeout timeout) {
  Backend::setTimeout(timeout);
  options_->timeout = timeout;
}

bool ProcessGroupMPIX::usesMpi() const {
  return engine_->usesMpi;
}

bool ProcessGroupMPIX::failed() const {
  return engine_->health->failed();
}

void ProcessGroupMPIX::shutdown() {
  // Each queued collective has its own timeout.
  close(kForever, "it was destroyed.");
}

void ProcessGroupMPIX::abort() {
  close(Timeout(0), "it was aborted.");
}

void ProcessGroupMPIX::close(Timeout grace, const std::string& reason) {
  if (fork_.inChild()) {
    return;
  }
  queue_->awaitIdle(grace);
  history()->dismiss();
  engine_->health->fail(reason);
  if (closed_.exchange(true)) {
    return;
  }
  queue_->close();
  messenger_->close();
  while (!queue_->tryRunNow([&] {
    engine_->collectives.reset();
    engine_->segment.reset();
  })) {
    std::this_thread::yield();
  }
  history()->close();
  callbacks_->close(std::chrono::seconds(1));
}

}  // namespace pgx::mpi
