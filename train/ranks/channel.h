// The line between rank 0 and each other rank. It carries what they agree on, and heartbeats.
//
// A thread watches it. When any rank fails, dies, falls silent or never arrives, that thread says so and ends
// the process. It unwinds nothing: the main thread may be waiting for a collective that will never finish,
// and aborting a communicator can spin for as long as a graph holds it.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "train/ranks/placement.h"
#include "train/ranks/socket.h"

namespace heed {

// A dying rank's NCCL sockets close before its channel does, by as long as its GPU takes to release. A
// network's fault therefore waits this long, so that the rank can be named instead.
inline constexpr int kSecondsToNameARank = 5;

class Channel {
 public:
  using Combine = std::function<std::string(const std::vector<std::string>& by_rank)>;

  explicit Channel(const Placement& place);  // returns when all ranks have arrived
  const Placement& place() const { return place_; }

  // Every rank calls these two at the same point. Rank 0 combines what all have given, and all get the
  // result. With no `combine` that is what rank 0 gave.
  std::string agree(std::string mine = "", const Combine& combine = nullptr);
  void leave();  // from then on nothing is watched, and each rank may exit when it likes

  // Ends every rank with this status, unless they have left.
  void fail(int status, const std::string& text);

  // Tells the watchdog that work goes on. A milestone is a point that every rank passes.
  void note_progress(bool is_milestone);
  // Runs work that waits for the other ranks by other means, and may take no longer than they have to arrive.
  void with_timeout(const std::string& name, const std::function<void()>& work);
  // From now on the watchdog also calls this, which returns a fault or "".
  void watch_also(std::function<std::string()> probe);

 private:
  struct Progress {
    int64_t milestones = 0;
    int64_t total = 0;
  };
  struct Peer {
    Connection connection;  // closed until it arrives, and always between two ranks other than 0
    std::string host;
    std::deque<Frame> inbox;
    Progress progress;
    int64_t silent_ticks = 0;
  };

  std::string greeting() const;
  std::string name_of(int rank) const;
  void call_leader();
  void send_to_all(Frame::Kind kind, std::string_view content);
  std::string take(std::unique_lock<std::mutex>& lock, int rank, Frame::Kind kind);

  // The watching thread's, all but the first under the lock.
  void watch(const std::stop_token& stop);
  bool hear_newcomer(Connection& newcomer);
  void hear(int rank);
  void tick();
  void check_progress();
  [[noreturn]] void end_all(int status, const std::string& text, bool is_for_leader_to_say = false);

  const Placement place_;
  const int64_t timeout_, stall_timeout_;  // seconds
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Peer> peers_;  // by rank, with this one's own progress
  Socket listener_;          // until all have arrived
  std::deque<Connection> newcomers_;
  std::function<std::string()> probe_;
  std::string timed_work_;
  int64_t progress_seen_ = 0;
  int64_t stalled_ticks_ = 0;
  int64_t faulty_ticks_ = 0;
  bool is_over_ = false;
  std::jthread watcher_;  // last, so that it stops before the rest is destroyed
};

}  // namespace heed
