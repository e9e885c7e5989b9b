#include "mpi/engine.h"

#include "core/buffers.h"
#include "core/overlap.h"
#include "mpi/sparse.h"

namespace pgx::mpi {

std::exception_ptr Engine::run(const Request& request, Waiter waiter, StreamPosition* position) {
  const auto runAll = [&] {
    const StandIns standIns(request, rank);
    for (const Operation& operation : standIns.request().operations) {
      health->check();
      const auto runDense = [&](const Operation& dense) { run(dense, request.timeout, waiter); };
      if (operation.signature.kind == Kind::SparseAllReduce) {
        allReduceSparse(operation, rank, size, runDense);
      } else {
        runDense(operation);
      }
    }
    standIns.writeBack();
  };
  return conduct(request, [&] { position ? position->resume(runAll) : runAll(); });
}

std::exception_ptr Engine::conduct(const Request& request, c10::function_ref<void()> body) {
  current = &request;
  try {
    body();
    history->log.end(request.line, Logbook::State::Done);
    return nullptr;
  } catch (const Disagreement& error) {
    history->log.end(request.line, Logbook::State::Disagreed);
    return explain(request, error.what());
  } catch (const std::exception& error) {
    history->log.end(request.line, Logbook::State::Failed);
    const std::string cause = history->annotate(error.what(), request.sequence);
    health->fail(namesCalls ? request.label().in(group) + ": " + cause : cause);
    if (segment) {
      segment->leave();
    }
    return explain(request, cause);
  }
}

void Engine::run(const Operation& operation, Timeout timeout, Waiter waiter) {
  const Buffers buffers(operation, rank, size);
  const Collective collective{operation.signature,    buffers.inputs(), buffers.outputs(),
                              operation.hostFactor(), timeout,          waiter};
  if (comparesCalls) [[unlikely]] {
    compare(collective);
  }
  try {
    collectives->run(collective);
  } catch (const std::exception&) {
    if (lendsMemory) {
      buffers.abandon(operation);
    }
    throw;
  }
  buffers.writeBack();
}

void Engine::compare(const Collective& collective) {
  Call* const calls = new Call[size]();  // stays for good if MPI may still touch it
  calls[rank] = callOf(collective, rank, size);
  std::vector<Bytes> parts;
  for (Call& call : std::span(calls, size)) {
    parts.push_back(std::as_writable_bytes(std::span(&call, 1)));
  }
  collectives->run(
      {{Kind::AllGather}, {&parts[rank], 1}, parts, 1, collective.timeout, collective.waiter});
  const std::unique_ptr<Call[]> owner(calls);
  requireAgreement({calls, parts.size()});
}

void Engine::lookOut(Clock::duration waited) {
  history->noteWait(current->sequence, waited, current->timeout);
  if (const auto deserters = history->log.deserters(current->sequence); !deserters.empty()) {
    throw departed(deserters);
  }
}

std::exception_ptr Engine::explain(const Request& request, const std::string& cause) const {
  return std::make_exception_ptr(C10_BUILD_ERROR(
      DistBackendError,
      namesCalls ? c10::str(backend, ": ", request.label().in(group), ": ", cause) : cause));
}

}  // namespace pgx::mpi
