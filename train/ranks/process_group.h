#pragma once

#include <exception>
#include <memory>
#include <string>
#include <vector>

namespace heed {

class Channel;
class Collectives;

// The ranks that train one model, as one of them sees them. The default is a rank alone, for which each call
// returns at once. Otherwise every rank must make the calls that wait at the same point.
struct ProcessGroup {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Channel> channel;
  std::shared_ptr<Collectives> collectives;

  bool is_leader() const { return rank == 0; }  // which alone reads and writes the run's folder
  void note_progress(bool is_milestone) const;  // see Channel

  // These wait for all ranks, and give all the same answer.
  void meet() const { from_leader(""); }
  std::string from_leader(std::string text) const;
  std::vector<double> sum(std::vector<double> values) const;
  int highest(int value) const;
  bool is_same_on_all(const std::string& text) const {
    return highest(from_leader(text) != text ? 1 : 0) == 0;
  }

  // A rank's work ends with one of these. Unless it is alone or has left, a failure ends every rank's
  // process.
  void leave() const;
  void fail(const std::exception& error) const;
};

}  // namespace heed
