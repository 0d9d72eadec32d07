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

  capture.stored = plan.SelectStored(pieces);
  std::vector<TypedPiece>& stored = capture.stored;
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
    options.snapshot->Take(stored, options.threads, terms, [&] { device_terms.Start(); });
    capture.copies = options.snapshot->Copies(stored);
  } else {
    device_terms.Start();
  }
  device_terms.Wait();
  capture.checksums.resize(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) {
    TypedPiece& typed = stored[i];
    Capture::Checksums& checksums = capture.checksums[i];
    const std::optional<uint64_t> from_device = device_terms.Of(typed);
    typed.device_term = has_terms ? from_device : std::nullopt;
    if (!has_terms) checksums.fingerprint = from_device;
    checksums.term = terms[i].tensor != nullptr ? terms[i].value : typed.device_term;
    if (options.snapshot == nullptr) continue;
    typed.piece = &capture.copies[i];
    if (typed.is_snapshot) continue;
    typed.device = nullptr;
    // The tensor may have been changed for the time of the copy, and changed back since.
    if (typed.spot_checksum && typed.spot_checksum != SpotChecksum(typed.dtype, *typed.piece)) {
      FailChanged(WithoutCopyNumber(plan.TensorOf(plan.stored()[i]).name));
    }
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
      plan.compares_fingerprints() ? &Capture::Checksums::fingerprint : &Capture::Checksums::term;
  std::vector<size_t> unread;
  for (size_t i = 0; i < capture.stored.size(); ++i) {
    if (!(capture.checksums[i].*checksum) && is_wanted(plan.stored()[i])) unread.push_back(i);
  }
  ParallelFor(std::ssize(unread), threads, [&](int64_t i) {
    const size_t item = unread[i];
    capture.checksums[item].*checksum =
        ReplicaChecksum(plan, plan.stored()[item], *capture.stored[item].piece);
  });

  std::vector<Replica> replicas;
  for (size_t i = 0; i < capture.stored.size(); ++i) {
    if (!is_wanted(plan.stored()[i])) continue;
    replicas.emplace_back(plan.stored()[i].replica).term = (capture.checksums[i].*checksum).value();
  }
  for (size_t i = 0; i < capture.compared.size(); ++i) {
    if (!is_wanted(plan.compared()[i])) continue;
    replicas.emplace_back(plan.compared()[i].replica).term = capture.compared[i];
  }
  return replicas;
}

}  // namespace shardkeep
