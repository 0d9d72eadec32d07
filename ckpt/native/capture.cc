#include "ckpt/native/capture.h"

#include <utility>

#include "ckpt/base/parallel.h"
#include "ckpt/device/device_terms.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/digest/fingerprint.h"
#include "ckpt/native/change_check.h"

namespace shardkeep {
namespace {

// Returns the checksum by which `plan` compares `piece`, which is the host memory of `held`.
uint64_t ReplicaChecksum(const StatePlan& plan, const StatePlan::Held& held, const Piece& piece) {
  const TensorInfo& tensor = plan.TensorOf(held);
  return plan.compares_fingerprints() ? FingerprintOf(tensor.dtype, piece)
                                      : DigestTermOf(tensor, piece);
}

}  // namespace

Capture CaptureState(const StatePlan& plan, const StateDict& state,
                     std::span<const TypedPiece> pieces, const CaptureOptions& options) {
  Capture capture;
  capture.device = state.device();
  capture.tensors = state.shared_tensors();
  const auto compared =
      std::span(plan.compared()).first(options.compares ? plan.compared().size() : 0);
  const bool has_terms = !plan.compares_fingerprints();
  DeviceTerms device_terms;
  for (const auto list : {std::span(plan.stored()), compared}) {
    for (const StatePlan::Held& held : list) {
      // A DigestTerm also checks the copy to the host, but a fingerprint only compares replicas.
      if (has_terms || (options.compares && held.replica.holder_count > 1))
        device_terms.Add(plan.TensorOf(held), pieces[held.piece]);
    }
  }

  const std::vector<TypedPiece> stored = plan.SelectStored(pieces);
  std::vector<Snapshot::Term> terms(stored.size());
  if (options.snapshot != nullptr) {
    // Replicas are compared before the tensors may change. The copy reads them anyway, so it
    // computes their terms too.
    const bool needs_terms = has_terms && options.compares && plan.keeps_copies();
    for (size_t i = 0; i < stored.size() && needs_terms; ++i) {
      const StatePlan::Held& held = plan.stored()[i];
      const bool is_host_copy = stored[i].device == nullptr && !stored[i].is_snapshot;
      if (is_host_copy && held.replica.holder_count > 1) terms[i].tensor = &plan.TensorOf(held);
    }
    capture.copies =
        options.snapshot->Take(stored, options.threads, terms, [&] { device_terms.Start(); });
  } else {
    device_terms.Start();
  }
  device_terms.Wait();
  capture.stored.reserve(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) {
    const bool is_copied = options.snapshot != nullptr && !stored[i].is_snapshot;
    Capture::Stored& entry = capture.stored.emplace_back();
    entry.piece = options.snapshot != nullptr ? &capture.copies[i] : stored[i].piece;
    // The tensor may have been changed for the time of the copy, and changed back since.
    if (is_copied && stored[i].spot_checksum &&
        stored[i].spot_checksum != SpotChecksum(stored[i].dtype, *entry.piece)) {
      FailChanged(WithoutCopyNumber(plan.TensorOf(plan.stored()[i]).name));
    }
    entry.is_on_device = stored[i].device != nullptr && !is_copied;
    (has_terms ? entry.device_term : entry.fingerprint) = device_terms.Of(stored[i]);
    entry.term = terms[i].tensor != nullptr ? terms[i].value : entry.device_term;
  }

  capture.compared.resize(compared.size());
  ParallelFor(std::ssize(compared), options.threads, [&](int64_t i) {
    const TypedPiece& typed = pieces[compared[i].piece];
    const std::optional<uint64_t> term = device_terms.Of(typed);
    capture.compared[i] = term ? *term : ReplicaChecksum(plan, compared[i], *typed.piece);
  });
  return capture;
}

std::vector<Replica> ReplicasOf(const StatePlan& plan, Capture& capture, int64_t largest_bytes,
                                int threads) {
  const auto is_wanted = [&](const StatePlan::Held& held) {
    const int64_t elements = ElementCount(held.replica.piece.box->shape);
    return held.replica.holder_count > 1 &&
           ByteCount(plan.TensorOf(held).dtype, elements) <= largest_bytes;
  };
  const auto checksum =
      plan.compares_fingerprints() ? &Capture::Stored::fingerprint : &Capture::Stored::term;
  std::vector<size_t> unread;
  for (size_t i = 0; i < capture.stored.size(); ++i) {
    if (!(capture.stored[i].*checksum) && is_wanted(plan.stored()[i])) unread.push_back(i);
  }
  ParallelFor(std::ssize(unread), threads, [&](int64_t i) {
    Capture::Stored& stored = capture.stored[unread[i]];
    stored.*checksum = ReplicaChecksum(plan, plan.stored()[unread[i]], *stored.piece);
  });

  std::vector<Replica> replicas;
  for (size_t i = 0; i < capture.stored.size(); ++i) {
    if (!is_wanted(plan.stored()[i])) continue;
    replicas.emplace_back(plan.stored()[i].replica).term = (capture.stored[i].*checksum).value();
  }
  for (size_t i = 0; i < capture.compared.size(); ++i) {
    if (!is_wanted(plan.compared()[i])) continue;
    replicas.emplace_back(plan.compared()[i].replica).term = capture.compared[i];
  }
  return replicas;
}

}  // namespace shardkeep
