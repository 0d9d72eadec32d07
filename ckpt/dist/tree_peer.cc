#include "ckpt/dist/tree_peer.h"

#include <new>
#include <utility>

#include "ckpt/dist/error_codec.h"

namespace shardkeep {
namespace {

uint64_t ReadNumber(GlooLink& link) {
  uint64_t number = 0;
  link.Read({reinterpret_cast<char*>(&number), sizeof number});
  return number;
}

void WriteNumber(GlooLink& link, uint64_t number) {
  link.Write({reinterpret_cast<const char*>(&number), sizeof number});
}

Message ReadMessage(GlooLink& link) {
  Message message;
  message.kind = static_cast<Message::Kind>(ReadNumber(link));
  message.tag = ReadNumber(link);
  message.parts.resize(ReadNumber(link));
  for (std::string& part : message.parts) {
    part.resize(ReadNumber(link));
    link.Read(part);
  }
  return message;
}

void WriteMessage(GlooLink& link, const Message& message) {
  WriteNumber(link, static_cast<uint64_t>(message.kind));
  WriteNumber(link, message.tag);
  WriteNumber(link, message.parts.size());
  for (const std::string& part : message.parts) {
    WriteNumber(link, part.size());
    link.Write(part);
  }
  link.Flush();
}

}  // namespace

TreePeer::TreePeer(int world_rank, std::unique_ptr<GlooLink> link, PeerEvents& events)
    : world_rank_(world_rank), link_(std::move(link)), events_(events), suspect_(world_rank) {
  const SignalShield shield;
  try {
    reader_ = std::thread([this] { ReadAll(); });
    writer_ = std::thread([this] { WriteAll(); });
  } catch (...) {
    Stop();
    throw;
  }
}

TreePeer::~TreePeer() { Stop(); }

void TreePeer::Stop() {
  {
    const std::lock_guard lock(events_.mutex);
    stopping_ = true;
  }
  has_work_.notify_one();
  link_->Interrupt();
  if (reader_.joinable()) reader_.join();
  if (writer_.joinable()) writer_.join();
}

Message TreePeer::TakeData() {
  Message message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

void TreePeer::Send(std::shared_ptr<const Message> message) {
  said_waiting_for_.reset();
  outbox_.push_back(std::move(message));
  has_work_.notify_one();
}

void TreePeer::SayWaitingFor(int rank) {
  if (said_waiting_for_ == rank) return;
  Send(std::make_shared<Message>(
      Message{.kind = Message::Kind::kWaiting, .tag = static_cast<uint64_t>(rank)}));
  said_waiting_for_ = rank;
}

void TreePeer::ReadAll() {
  try {
    for (;;) {
      Message message = ReadMessage(*link_);
      const std::lock_guard lock(events_.mutex);
      switch (message.kind) {
        case Message::Kind::kData:
          suspect_ = world_rank_;
          inbox_.push_back(std::move(message));
          break;
        case Message::Kind::kWaiting:
          suspect_ = static_cast<int>(message.tag);
          break;
        case Message::Kind::kAbort:
          abort_reason_ = DecodeError(message.parts.at(0));
          break;
      }
      events_.changed.notify_one();
    }
  } catch (const std::exception& error) {
    const bool lacks_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    const std::lock_guard lock(events_.mutex);
    if (lacks_memory) {
      abort_reason_ = Error(ErrorKind::kTimeout, "no memory for a message from rank " +
                                                     std::to_string(world_rank_) + ".");
    }
    is_gone_ = true;
    events_.changed.notify_one();
  }
}

void TreePeer::WriteAll() {
  std::unique_lock lock(events_.mutex);
  for (;;) {
    has_work_.wait(lock, [&] { return stopping_ || !outbox_.empty(); });
    if (stopping_) return;
    const Message& message = *outbox_.front();
    lock.unlock();
    try {
      WriteMessage(*link_, message);
    } catch (const std::exception&) {
      return;  // The reader reports it, after all that the other rank still said.
    }
    lock.lock();
    outbox_.pop_front();
    events_.changed.notify_one();
  }
}

}  // namespace shardkeep
