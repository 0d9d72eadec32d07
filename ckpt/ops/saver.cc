#include "ckpt/saver.h"

#include <exception>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/stopwatch.h"
#include "ckpt/base/worker.h"
#include "ckpt/device/device_terms.h"
#include "ckpt/native/change_check.h"
#include "ckpt/native/save_outcome.h"
#include "ckpt/native/state_writer.h"

namespace shardkeep {
namespace {

// An asynchronous save, as the caller hands it over.
struct Request {
  SaveOptions options;
  std::shared_ptr<SaveOutcome> outcome;
  // The caller's own state if the caller waits for the copy, and `own_state` otherwise.
  const StateDict* state = nullptr;
  StateDict own_state;
  std::vector<TypedPiece> pieces;
  // The pieces that were copied before the call returned, and their places in `pieces`.
  std::vector<TypedPiece> early;
  std::vector<size_t> early_places;
  std::vector<Piece> early_copies;
  std::exception_ptr failure;  // What failed before the plan. The worker throws it on all ranks.
};

void RequireUnchanged(const Request& request) {
  if (!request.options.background_copy) return;
  RequireSameSpotChecksums(*request.state, request.pieces);
  if (!request.options.find_changed) return;
  if (const std::optional<std::string> name = request.options.find_changed()) FailChanged(*name);
}

Error Unheard(const SaveOutcome& outcome, const Error& error) {
  return {error.kind(),
          fmt::format("the asynchronous save to {} failed: {}", outcome.path(), error.message()),
          error.remedies()};
}

}  // namespace

class Saver::Engine {
 public:
  explicit Engine(Context context) : context_(std::move(context)) {}

  const Context& context() const { return context_; }

  void Prepare(const StateDict& state) {
    StartBackground();
    StatePlan& plan = writer_.Plan(state, context_.group());
    context_.group().OnAll([&] {
      plan.Shards();
      snapshot_.Reserve(plan.SelectStored(PiecesOf(state)), context_.thread_count());
    });
  }

  void TakePreparation(Engine& other) {
    std::swap(communicator_, other.communicator_);
    std::swap(worker_, other.worker_);
    std::swap(writer_, other.writer_);
    std::swap(snapshot_, other.snapshot_);
  }

  SaveReport Save(const StateDict& state, const std::string& path, const SaveOptions& options) {
    return writer_.Save(state, path, context_, options);
  }

  std::shared_ptr<SaveOutcome> Start(const StateDict& state, const std::string& path,
                                     const SaveOptions& options, double waited_seconds) {
    auto outcome = std::make_shared<SaveOutcome>(path, options.earlier_seconds + waited_seconds);
    StartBackground();
    auto request = std::make_shared<Request>(Request{options, std::move(outcome)});
    try {
      HandOver(state, *request);
    } catch (...) {
      request->failure = std::current_exception();
    }
    last_ = request->outcome;
    if (options.background_copy) last_->MarkReturned();
    worker_->Start([this, request] { request->outcome->End(Attempt(*request)); });
    return last_;
  }

  // Waits for the last save. If that failed, the call is collective: all ranks throw if any has not
  // been given the error yet.
  void Settle() {
    const std::shared_ptr<SaveOutcome> last = std::exchange(last_, nullptr);
    if (!last) return;
    const std::optional<Error>& error = last->AwaitEnd();
    if (!error) return;
    uint64_t is_unheard = last->Collect() ? 1 : 0;
    try {
      if (error->kind() != ErrorKind::kTimeout) {
        context_.group().AllReduce({&is_unheard, 1}, Reduction::kOr);
      }
    } catch (const Error&) {
      // The likeliest reason that a rank is gone is this very error.
      if (is_unheard == 0) throw;
    }
    if (is_unheard != 0) throw Unheard(*last, *error);
  }

  std::optional<Error> Finish() {
    if (!last_) return std::nullopt;
    const std::optional<Error>& error = last_->AwaitEnd();
    return error && last_->Collect() ? std::optional(Unheard(*last_, *error)) : std::nullopt;
  }

 private:
  void StartBackground() {
    if (worker_) return;
    if (context_.group().size() > 1) {
      communicator_ = context_.communicator->Duplicate(context_.timeout);
    }
    worker_ = std::make_unique<Worker>();
  }

  void HandOver(const StateDict& state, Request& request) {
    request.state = request.options.background_copy ? &request.own_state : &state;
    if (request.options.background_copy) request.own_state = state;
    const SaveOptions& options = request.options;
    const bool copies_early = options.background_copy && options.copy_at_once;
    std::vector<const TensorInfo*> early_tensors;  // The tensor of each of `request.early`.
    std::vector<size_t> late_places;
    request.pieces = PiecesOf(*request.state, [&](const StateDict::Tensor& tensor, size_t first) {
      if (!options.background_copy) return;
      // Only the plan will say which pieces of a tensor this rank stores, so all are copied.
      const bool is_early =
          copies_early && !tensor.is_snapshot && options.copy_at_once(tensor.info.name);
      for (size_t place = first; place < first + tensor.pieces.size(); ++place) {
        (is_early ? request.early_places : late_places).push_back(place);
        if (is_early) early_tensors.push_back(&tensor.info);
      }
    });
    if (state.device()) state.device()->OrderAfterCaller();
    RecordSpotChecksums(request.pieces, late_places);
    if (copies_early) CopyEarly(early_tensors, request);
  }

  void CopyEarly(std::span<const TensorInfo* const> tensors, Request& request) {
    DeviceTerms device_terms;
    request.early.reserve(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const TypedPiece& typed = request.early.emplace_back(request.pieces[request.early_places[i]]);
      if (typed.device != nullptr && typed.device->has_digest_terms())
        device_terms.Add(*tensors[i], typed);
    }
    device_terms.Start();
    early_snapshot_.Take(request.early, context_.thread_count());
    device_terms.Wait();
    for (TypedPiece& typed : request.early) typed.device_term = device_terms.Of(typed);
  }

  // Puts the early copies in the places of their originals. The caller need not wait for this.
  void UseEarlyCopies(Request& request) const {
    request.early_copies = early_snapshot_.Copies(request.early);
    for (size_t i = 0; i < request.early.size(); ++i) {
      request.pieces[request.early_places[i]] = {.dtype = request.early[i].dtype,
                                                 .piece = &request.early_copies[i],
                                                 .device_term = request.early[i].device_term};
    }
  }

  std::optional<Error> Attempt(Request& request) {
    try {
      Write(request);
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    } catch (const std::exception& error) {
      return Error(ErrorKind::kIo, error.what());
    } catch (...) {
      return Error(ErrorKind::kIo, "a callback threw something that is no exception.");
    }
  }

  void Write(Request& request) {
    Context context = context_;
    context.communicator = communicator_.get();
    const Group group = context.group();
    try {
      if (!request.failure) UseEarlyCopies(request);
    } catch (...) {
      request.failure = std::current_exception();
    }
    writer_.Plan(*request.state, group, request.failure);
    const auto on_copied = [&](bool is_whole) {
      try {
        if (is_whole) RequireUnchanged(request);
      } catch (...) {
        request.outcome->MarkCopied();
        throw;
      }
      request.outcome->MarkCopied();
    };
    const SaveReport sizes =
        writer_.Write(writer_.Take(*request.state, request.pieces, snapshot_, context, on_copied),
                      request.outcome->path(), context, request.options);
    RunAfterCommit(request.options, request.outcome->path(), group);
    request.outcome->MarkSaved(sizes);
    if (request.options.on_saved) request.options.on_saved(request.outcome->report());
  }

  const Context context_;
  std::unique_ptr<Communicator> communicator_;  // The duplicate that the worker uses.
  // The worker uses these three fields while a save is in flight, and the caller does otherwise.
  StateWriter writer_;
  Snapshot snapshot_;
  Snapshot early_snapshot_;
  std::shared_ptr<SaveOutcome> last_;
  std::unique_ptr<Worker> worker_;
};

Saver::Saver(const Context& context)
    : engine_(std::make_unique<Engine>(context)),
      exceptions_at_start_(std::uncaught_exceptions()) {}

Saver::~Saver() noexcept(false) {
  const std::optional<Error> error = engine_->Finish();
  if (!error) return;
  if (std::uncaught_exceptions() <= exceptions_at_start_) throw Error(*error);
  engine_->context().Warn(std::string(error->message()), error->remedies());
}

void Saver::Prepare(const StateDict& state) {
  Wait();
  engine_->Prepare(state);
}

void Saver::TakePreparation(Saver& other) {
  Wait();
  other.Wait();
  engine_->TakePreparation(*other.engine_);
}

SaveReport Saver::Save(const StateDict& state, const std::string& path,
                       const SaveOptions& options) {
  const Stopwatch stopwatch;
  Wait();
  SaveOptions timed = options;
  timed.earlier_seconds += stopwatch.seconds();
  return engine_->Save(state, path, timed);
}

SaveHandle Saver::SaveAsync(const StateDict& state, const std::string& path,
                            const SaveOptions& options) {
  const Stopwatch stopwatch;
  Wait();
  const std::shared_ptr<SaveOutcome> outcome =
      engine_->Start(state, path, options, stopwatch.seconds());
  SaveHandle handle(outcome);
  if (!options.background_copy && !outcome->AwaitCopy()) handle.Wait();
  return handle;
}

void Saver::Wait() { engine_->Settle(); }

}  // namespace shardkeep
