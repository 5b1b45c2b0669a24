// Windows that tell a corpus's sources apart: mixed in given shares for training, and marked for scoring.
#pragma once

#include "data/text/tokens.h"

namespace heed {

// Deals the examples of a run to the sources, evenly and in proportion to their weights. Each source goes
// through its own windows, and through its own epochs.
class Mixture : public Dataset {
 public:
  struct Part {
    Windows windows;
    double weight;  // above 0
  };
  explicit Mixture(std::vector<Part> parts);

  std::vector<Field> fields() const override { return parts_[0].windows.fields(); }
  int64_t size() const override;  // the windows of all parts
  void read(int64_t index, const Example& out) const override;
  void draw(const Draw& which, const Example& out) const override;
  void pad(const Example& out) const override { parts_[0].windows.pad(out); }

 private:
  std::vector<Part> parts_;
  std::vector<uint64_t> shares_;  // that each takes of what those before it leave, in units of 2⁻³²
};

// The windows of joined sources, with one more field: fp32 [marks], which is 1 at the example's source and
// else 0. A window that spans sources comes once for each, with the others' targets unscored. So the sources'
// losses add up to that of the whole.
class MarkedWindows : public Dataset {
 public:
  MarkedWindows(Windows whole, const std::vector<TokenSource>& sources, int64_t marks);

  std::vector<Field> fields() const override;
  int64_t size() const override { return stretches_.back().examples_end; }
  void read(int64_t index, const Example& out) const override;
  void pad(const Example& out) const override;

 private:
  struct Stretch {
    int64_t begin, end;    // of a source, among the targets of the whole
    int64_t examples_end;  // of this source and those before it
  };

  Windows whole_;
  int64_t context_, marks_;
  std::vector<Stretch> stretches_;
};

}  // namespace heed
