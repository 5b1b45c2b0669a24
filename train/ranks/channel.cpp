#include "train/ranks/channel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/device.h"
#include "core/error.h"
#include "core/log.h"
#include "core/process.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Frame::Kind;

// Time is counted in ticks, so that a job that was suspended as a whole does not wake up to a timeout.
constexpr int64_t kTicksInSecond = 5;
constexpr std::chrono::milliseconds kTick(1000 / kTicksInSecond);
constexpr int64_t kLongestTimeout = 1'000'000'000;
constexpr size_t kLongestHello = 4096;
constexpr size_t kMostStrangers = 64;

int64_t seconds_from(const char* variable, int64_t fallback) {
  return std::min(environment_number(variable, fallback), kLongestTimeout);
}

std::string host_name() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string ranks_text(const std::vector<int>& ranks) {
  return fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "));
}

pollfd events_of(const Connection& connection) {
  return {connection.socket().descriptor(),
          static_cast<short>(POLLIN | (connection.has_unsent() ? POLLOUT : 0))};
}

// Folds the ranks' values in the order of the ranks, so a result does not depend on who came first.
std::vector<double> reduce(Channel& channel, std::vector<double> values, double (*fold)(double, double)) {
  const size_t bytes = values.size() * sizeof(double);
  const auto pack = [&] { return std::string(reinterpret_cast<const char*>(values.data()), bytes); };
  const std::string result = channel.agree(pack(), [&](const std::vector<std::string>& by_rank) {
    std::vector<double> other(values.size());
    for (size_t rank = 1; rank < by_rank.size(); ++rank) {
      by_rank[rank].copy(reinterpret_cast<char*>(other.data()), bytes);
      std::ranges::transform(values, other, values.begin(), fold);
    }
    return pack();
  });
  result.copy(reinterpret_cast<char*>(values.data()), bytes);
  return values;
}

}  // namespace

Channel::Channel(const Placement& place)
    : place_(place),
      timeout_(seconds_from("HEED_TIMEOUT", 120)),
      stall_timeout_(seconds_from("HEED_STALL_TIMEOUT", 1800)),
      peers_(place.size) {
  peers_[0].host = place.host;
  peers_[place.rank].host = host_name();
  if (place.rank == 0) {
    listener_ = Socket::listen(place.port, place.spans_nodes);
  } else {
    call_leader();
  }
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  agree();
}

std::string Channel::greeting() const {
  return message("heed job ", place_.job, " of ", place_.size, " ranks\n");
}

std::string Channel::name_of(int rank) const {
  return message("rank ", rank, place_.spans_nodes ? " on " + peers_[rank].host : "");
}

void Channel::call_leader() {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(timeout_);
  Socket socket;
  for (std::string failure; !(socket = Socket::connect(place_.host, place_.port, failure));) {
    if (Clock::now() > deadline) {
      throw Error(message("rank 0 did not arrive at ", place_.host, ':', place_.port, " within ", timeout_,
                          " s (HEED_TIMEOUT): ", failure));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  peers_[0].connection = Connection(std::move(socket));
  send_to_all(Kind::hello, message(greeting(), place_.rank, ' ', host_name()));
}

void Channel::send_to_all(Kind kind, std::string_view content) {
  for (Peer& peer : peers_) peer.connection.send(kind, content);
}

std::string Channel::take(std::unique_lock<std::mutex>& lock, int rank, Kind kind) {
  std::deque<Frame>& inbox = peers_[rank].inbox;
  arrived_.wait(lock, [&] { return !inbox.empty(); });
  Frame frame = std::move(inbox.front());
  inbox.pop_front();
  if (frame.kind != kind) end_all(kFailed, name_of(rank) + " is out of step with " + name_of(place_.rank));
  return std::move(frame.content);
}

std::string Channel::agree(std::string mine, const Combine& combine) {
  note_progress(true);
  std::unique_lock lock(mutex_);
  if (is_over_) throw Error("the other ranks have left");
  if (place_.rank != 0) {
    send_to_all(Kind::data, combine ? mine : "");
    return take(lock, 0, Kind::data);
  }
  std::vector<std::string> by_rank = {std::move(mine)};
  for (int rank = 1; rank < place_.size; ++rank) by_rank.push_back(take(lock, rank, Kind::data));
  std::string result = combine ? combine(by_rank) : std::move(by_rank[0]);
  send_to_all(Kind::data, result);
  return result;
}

void Channel::leave() {
  note_progress(true);
  std::unique_lock lock(mutex_);
  if (place_.rank == 0) {
    for (int rank = 1; rank < place_.size; ++rank) take(lock, rank, Kind::bye);
    is_over_ = true;
  }
  send_to_all(Kind::bye, "");
  if (place_.rank != 0) take(lock, 0, Kind::bye);
}

void Channel::fail(int status, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (!is_over_) end_all(status, name_of(place_.rank) + ": " + text, true);
}

void Channel::note_progress(bool is_milestone) {
  const std::scoped_lock lock(mutex_);
  Progress& progress = peers_[place_.rank].progress;
  progress.milestones += is_milestone ? 1 : 0;
  ++progress.total;
}

void Channel::with_timeout(const std::string& name, const std::function<void()>& work) {
  const auto set_name = [this](const std::string& text) {
    const std::scoped_lock lock(mutex_);
    timed_work_ = text;
    stalled_ticks_ = 0;
  };
  agree();
  set_name(name);
  work();
  agree();
  set_name("");
}

void Channel::watch_also(std::function<std::string()> probe) {
  const std::scoped_lock lock(mutex_);
  probe_ = std::move(probe);
}

void Channel::watch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (Clock::time_point last_tick = Clock::now(); !stop.stop_requested() && !is_over_;) {
    std::vector<pollfd> events;
    events.reserve(peers_.size() + newcomers_.size() + 1);
    for (const Peer& peer : peers_) events.push_back(events_of(peer.connection));
    for (const Connection& newcomer : newcomers_) events.push_back(events_of(newcomer));
    events.push_back({listener_.descriptor(), POLLIN});
    lock.unlock();
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(last_tick + kTick - Clock::now());
    poll(events.data(), events.size(), static_cast<int>(std::max<int64_t>(left.count(), 0)));
    lock.lock();

    for (int rank = 0; rank < place_.size && !is_over_; ++rank) {
      if (events[rank].revents != 0) hear(rank);
    }
    if (listener_) {
      if (Socket socket = listener_.accept()) newcomers_.emplace_back(std::move(socket));
      if (newcomers_.size() > peers_.size() + kMostStrangers) newcomers_.pop_front();
      for (auto newcomer = newcomers_.begin(); newcomer != newcomers_.end();)
        newcomer = hear_newcomer(*newcomer) ? newcomer + 1 : newcomers_.erase(newcomer);
      if (std::all_of(peers_.begin() + 1, peers_.end(),
                      [](const Peer& peer) { return bool(peer.connection.socket()); })) {
        listener_ = Socket();
        newcomers_.clear();
      }
    }
    if (Clock::now() >= last_tick + kTick && !is_over_) {
      last_tick = Clock::now();
      tick();
    }
  }
}

// Makes it a peer or turns it away, once it has spoken. Returns whether it is still to be waited for.
bool Channel::hear_newcomer(Connection& newcomer) {
  const bool is_open = newcomer.receive();
  const std::optional<Frame> hello = newcomer.next();
  if (!hello) return is_open && newcomer.unread_bytes() < kLongestHello;

  const bool is_ours = hello->kind == Kind::hello && hello->content.starts_with(greeting());
  const std::string who = is_ours ? hello->content.substr(greeting().size()) : "";
  const std::optional<int> rank = whole_number(who.substr(0, who.find(' ')), 1, place_.size - 1);
  if (rank && !peers_[*rank].connection.socket()) {
    peers_[*rank] = {.connection = std::move(newcomer), .host = who.substr(who.find(' ') + 1)};
    hear(*rank);  // More may have come with its hello.
  } else {
    const std::string reason = rank ? message("already has a rank ", *rank)
                                    : "belongs to another job, or to one with another number of ranks";
    newcomer.send(Kind::fault, message(char{kRefused}, "rank 0 at port ", place_.port, ' ', reason));
  }
  return false;
}

void Channel::hear(int rank) {
  Peer& peer = peers_[rank];
  peer.connection.flush();
  const bool is_open = peer.connection.receive();
  peer.silent_ticks = 0;
  while (std::optional<Frame> frame = peer.connection.next()) {
    if (frame->kind == Kind::fault && !frame->content.empty()) {
      end_all(frame->content[0] == kRefused ? kRefused : kFailed, frame->content.substr(1), true);
    } else if (frame->kind == Kind::beat && frame->content.size() == sizeof(Progress)) {
      std::memcpy(&peer.progress, frame->content.data(), sizeof(Progress));
    } else {
      if (frame->kind == Kind::bye && rank == 0) is_over_ = true;
      peer.inbox.push_back(std::move(*frame));
      arrived_.notify_one();
    }
  }
  if (!is_open && !is_over_) end_all(kFailed, name_of(rank) + " has gone: it was killed, or it crashed");
}

void Channel::tick() {
  send_to_all(Kind::beat, {reinterpret_cast<const char*>(&peers_[place_.rank].progress), sizeof(Progress)});
  std::vector<int> absent;
  for (int rank = place_.rank == 0 ? 1 : 0; rank < (place_.rank == 0 ? place_.size : 1); ++rank) {
    if (++peers_[rank].silent_ticks <= timeout_ * kTicksInSecond) continue;
    if (peers_[rank].connection.socket())
      end_all(kFailed, message(name_of(rank), " has been silent for ", timeout_, " s (HEED_TIMEOUT)"));
    absent.push_back(rank);
  }
  if (!absent.empty()) {
    end_all(kFailed, message(ranks_text(absent), " of ", place_.size, " did not arrive at ", place_.host, ':',
                             place_.port, " within ", timeout_, " s (HEED_TIMEOUT)"));
  }
  if (const std::string fault = probe_ ? probe_() : "";
      !fault.empty() && ++faulty_ticks_ > kSecondsToNameARank * kTicksInSecond)
    end_all(kFailed, name_of(place_.rank) + ": " + fault, true);
  if (place_.rank == 0 && !listener_) check_progress();
}

// A rank that is stuck in a read or a kernel still sends heartbeats.
void Channel::check_progress() {
  int64_t total = 0;
  int64_t fewest_milestones = INT64_MAX;
  for (const Peer& peer : peers_) {
    total += peer.progress.total;
    fewest_milestones = std::min(fewest_milestones, peer.progress.milestones);
  }
  if (std::exchange(progress_seen_, total) != total) stalled_ticks_ = 0;
  const int64_t limit = timed_work_.empty() ? stall_timeout_ : timeout_;
  if (++stalled_ticks_ <= limit * kTicksInSecond) return;

  std::vector<int> behind;
  for (int rank = 0; rank < place_.size; ++rank) {
    if (peers_[rank].progress.milestones == fewest_milestones) behind.push_back(rank);
  }
  end_all(kFailed,
          message(behind.size() == peers_.size() ? "all ranks" : ranks_text(behind), " made no progress for ",
                  limit,
                  timed_work_.empty() ? " s (HEED_STALL_TIMEOUT)" : " s (HEED_TIMEOUT) in " + timed_work_));
}

void Channel::end_all(int status, const std::string& text, bool is_for_leader_to_say) {
  // Rank 0 speaks before it tells the others, whose exit may make a launcher kill it.
  mute_messages(is_for_leader_to_say && place_.is_supervised && place_.rank != 0);
  note("error: " + text);
  send_to_all(Kind::fault, static_cast<char>(status) + text);
  _exit(status);
}

void ProcessGroup::note_progress(bool is_milestone) const {
  if (channel) channel->note_progress(is_milestone);
}

std::string ProcessGroup::from_leader(std::string text) const {
  if (!channel) return text;
  return channel->agree(std::move(text));
}

std::vector<double> ProcessGroup::sum(std::vector<double> values) const {
  if (!channel) return values;
  return reduce(*channel, std::move(values), [](double a, double b) { return a + b; });
}

int64_t ProcessGroup::highest(int64_t value) const {
  if (!channel) return value;
  return static_cast<int64_t>(
      reduce(*channel, {static_cast<double>(value)}, [](double a, double b) { return std::max(a, b); })[0]);
}

void ProcessGroup::leave() const {
  if (channel) channel->leave();
}

void ProcessGroup::fail(const std::exception& error) const {
  if (!channel) return;
  channel->fail(dynamic_cast<const InputError*>(&error) != nullptr ? kRefused : kFailed,
                dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what());
}

}  // namespace heed
