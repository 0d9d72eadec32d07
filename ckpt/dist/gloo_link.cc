#include "ckpt/dist/gloo_link.h"

#include <dlfcn.h>
#include <gloo/transport/context.h>
#include <gloo/transport/device.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/shared_library.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/descriptors.h"
#include "ckpt/dist/interruption.h"

namespace shardkeep {
namespace {

namespace tcp = gloo::transport::tcp;

constexpr size_t kFrameBytes = 256 * kKiB;
constexpr size_t kHeaderBytes = sizeof(uint64_t);
constexpr uint64_t kDataSlot = 0;
constexpr uint64_t kSilentSlot = 1;

#ifdef SHARDKEEP_GLOO_LIBRARY
// Linking the system's Gloo would make every start of a program load it, with its InfiniBand and
// Redis libraries. One function is all that is needed by name; the rest is virtual.
auto* CreateDeviceFunction() {
  static auto* const function = [] {
    const char* const name = "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE";
    // libtorch_cpu exports the same names from another version of Gloo. If a program has made them
    // global, our Gloo must look into itself first. That is not the default, because sanitizers
    // refuse it. All names are bound now, so a torch that is loaded later changes nothing.
    const bool has_rival = dlsym(RTLD_DEFAULT, name) != nullptr;
    void* library = OpenSharedLibrary(SHARDKEEP_GLOO_LIBRARY, has_rival ? RTLD_DEEPBIND : 0);
    void* symbol = library == nullptr ? nullptr : dlsym(library, name);
    if (symbol == nullptr) {
      Fail(ErrorKind::kUnsupported,
           "cannot load Gloo, which connects the ranks: {}. Install it (libgloo0 on Debian).",
           dlerror());
    }
    return reinterpret_cast<decltype(&tcp::CreateDevice)>(symbol);
  }();
  return function;
}
#else
auto* CreateDeviceFunction() { return &tcp::CreateDevice; }
#endif

[[noreturn]] void FailInterrupted() { Fail(ErrorKind::kCancelled, "the link was closed."); }

}  // namespace

void LoadGloo() {
  RequireDescriptors(kSpareDescriptors);
  CreateDeviceFunction();
}

GlooDevice OpenGlooDevice(const std::string& host, const std::string& interface) {
  LoadGloo();
  tcp::attr attributes(host.c_str());
  attributes.iface = interface;
  const SignalShield shield;
  return CreateDeviceFunction()(attributes);
}

std::shared_ptr<gloo::transport::Context> CreateGlooPair(const GlooDevice& device, int peer,
                                                         Timeout connect_timeout) {
  RequireDescriptors(kSpareDescriptors);
  std::shared_ptr<gloo::transport::Context> context = device->createContext(1 - peer, 2);
  // Gloo waits five times this long for a connection, and takes 0 for no limit.
  context->setTimeout(std::max(std::min(connect_timeout, kLongestConnect) / 5, Timeout(1)));
  context->createPair(peer);
  return context;
}

// Gloo's address starts with the socket's.
Endpoint EndpointOfGlooAddress(std::string_view address) {
  Endpoint endpoint{.length = sizeof endpoint.address};
  std::memcpy(&endpoint.address, address.data(), std::min(address.size(), sizeof endpoint.address));
  return endpoint;
}

void ConnectGlooPair(gloo::transport::Pair& pair, std::string_view address,
                     std::chrono::seconds host_timeout) {
  RunInterruptibly([&] { pair.connect({address.begin(), address.end()}); }, [&] { pair.close(); });
  // Gloo neither turns on TCP keep-alive nor exposes its socket, but the address leads to it.
  const std::vector<char> bytes = pair.address().bytes();
  const Endpoint local = EndpointOfGlooAddress({bytes.data(), bytes.size()});
  if (!local.is_loopback()) ProbeConnectionsFrom(local, 3 * host_timeout);
}

std::string DescribeFailedConnect(int rank, int peer, const std::exception& error) {
  return fmt::format(
      "rank {} cannot connect to rank {} ({}). Look at its output and at firewalls, or name the "
      "network in GLOO_SOCKET_IFNAME.",
      rank, peer, error.what());
}

GlooLink::GlooLink(const GlooDevice& device, bool is_first, Timeout connect_timeout)
    : peer_(is_first ? 1 : 0), context_(CreateGlooPair(device, peer_, connect_timeout)) {
  for (Frame* frame : {&in_, &out_}) {
    frame->memory = std::make_unique_for_overwrite<char[]>(kFrameBytes);
    frame->buffer = context_->createUnboundBuffer(frame->memory.get(), kFrameBytes);
  }
  out_.at = kHeaderBytes;
}

// The pair is destroyed before the memory that it may be filling. Calling its close() would drop
// unsent bytes.
GlooLink::~GlooLink() { context_->getPair(peer_).reset(); }

std::string GlooLink::address() const {
  const std::vector<char> bytes = context_->getPair(peer_)->address().bytes();
  return {bytes.begin(), bytes.end()};
}

void GlooLink::Connect(std::string_view address, std::chrono::seconds host_timeout) {
  ConnectGlooPair(*context_->getPair(peer_), address, host_timeout);
}

void GlooLink::ReceiveFrame() {
  if (!watches_for_close_) {
    // Gloo tells a buffer that the connection has closed only if a transfer into it has yet to
    // begin. This one never begins, so a close is reported even in the middle of a frame.
    in_.buffer->recv(peer_, kSilentSlot, 0, 0);
    watches_for_close_ = true;
  }
  in_.buffer->recv(peer_, kDataSlot);
  bool arrived = false;
  try {
    arrived = in_.buffer->waitRecv(Deadline::kLongest);
  } catch (const std::exception&) {
    // Gloo can report the closed connection before a last frame that is complete. If there is no
    // such frame, this throws again.
    arrived = in_.buffer->waitRecv(Timeout(1));
  }
  if (!arrived) FailInterrupted();
  in_.at = kHeaderBytes;
  in_.end = std::clamp<uint64_t>(LoadScalar<uint64_t>(in_.memory.get()), kHeaderBytes, kFrameBytes);
}

void GlooLink::Read(std::span<char> bytes) {
  while (!bytes.empty()) {
    if (in_.at == in_.end) ReceiveFrame();
    const size_t count = std::min(bytes.size(), in_.end - in_.at);
    std::memcpy(bytes.data(), in_.memory.get() + in_.at, count);
    in_.at += count;
    bytes = bytes.subspan(count);
  }
}

void GlooLink::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    if (out_.at == kFrameBytes) Flush();
    const size_t count = bytes.copy(out_.memory.get() + out_.at, kFrameBytes - out_.at);
    out_.at += count;
    bytes.remove_prefix(count);
  }
}

void GlooLink::Flush() {
  const uint64_t size_bytes = out_.at;
  std::memcpy(out_.memory.get(), &size_bytes, kHeaderBytes);
  out_.buffer->send(peer_, kDataSlot, 0, size_bytes);
  if (!out_.buffer->waitSend(Deadline::kLongest)) FailInterrupted();
  out_.at = kHeaderBytes;
}

void GlooLink::Interrupt() {
  in_.buffer->abortWaitRecv();
  out_.buffer->abortWaitSend();
}

}  // namespace shardkeep
