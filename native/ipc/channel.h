// A client's connection to its server. `kvflash/server/protocol.py` has the messages.
//
// No call waits for the server, beyond a moment for a quick reply. A thread of its own sends what
// is left, takes the other replies and exchanges heartbeats, so none of that needs the GIL. Once it
// has ended, every request fails. Any thread may call.
#pragma once

#include <string>
#include <thread>
#include <unordered_map>

#include "io/queue.h"
#include "ipc/wire.h"

namespace kvflash {

struct Message {
  uint32_t code = 0;
  std::string body;
};

class Channel {
 public:
  // Takes over `fd`. It ends if the server is silent for `deadline_s`.
  Channel(int fd, double deadline_s, double heartbeat_s);
  Channel(const Channel&) = delete;
  ~Channel() { close(); }

  // A message that has no reply.
  void post(uint32_t code, std::string_view body);
  // Settles the batch once `reply` is filled in. With `quick`, this thread waits a moment for that.
  void request(uint32_t code, std::string_view body, std::shared_ptr<Batch> batch,
               std::shared_ptr<Message> reply, bool quick);
  // Ends the channel if one of the queues has failed, since the kernel may then still have a write
  // of theirs, and the server must not hear that it is over.
  void check(const std::vector<std::shared_ptr<Queue>>& queues);
  void end(int error);
  // Ends it, and waits for its thread.
  void close();
  // In a forked child, which would otherwise keep the connection alive.
  void close_descriptors();

  // The errno that ended it, or 0.
  int failure() const { return failure_; }
  // Whether a thread is waiting for a quick reply. Other calls then wait that moment too.
  bool is_awaiting() const { return awaiting_; }
  // What the server said before it closed the connection, if anything.
  std::string farewell();
  const std::shared_ptr<Batch> ended = std::make_shared<Batch>();

 private:
  struct Waiting {
    std::shared_ptr<Batch> batch;
    std::shared_ptr<Message> reply;
  };

  bool is_inherited() const;
  void run();

  // These need the mutex.
  void send(uint32_t code, uint64_t id, std::string_view body);
  void send_backlog();
  void receive();
  void await_reply(const Batch& batch);
  void wake_thread();
  void fail(int error);

  int fd_, wake_fd_;
  const int pid_;
  const double deadline_s_, heartbeat_s_;
  std::atomic<int> failure_{0};
  std::atomic<bool> awaiting_{false};

  std::mutex mutex_;
  std::unordered_map<uint64_t, Waiting> waiting_;
  uint64_t last_id_ = 0;
  std::string input_, output_, farewell_;
  size_t sent_ = 0;      // Of `output_`.
  short watched_ = 0;    // The events that the thread is polling for.
  int silent_beats_ = 0;
  bool overdue_ = false;  // A quick reply did not come in time, and nothing has come since.
  std::unique_ptr<std::thread> thread_;
};

}  // namespace kvflash
