// A table's series as a forecaster sees them: standardised, without gaps, and cut into windows.
#pragma once

#include "core/log.h"
#include "train/tasks/forecast/schema.h"

namespace heed {

struct Window {
  int64_t series = 0;
  int64_t target = 0;  // the first of its targets
  int64_t origin = 0;  // the first row that it forecasts, which may be the one after the last
};

std::vector<Field> fields_of(const ForecastShape& shape);

class SeriesSet {
 public:
  // What the rows are for. That decides the splits, and which rows scale a series that the model does not
  // know.
  enum class Use : uint8_t { splits, scoring, predicting };

  // One input of one series. A gap holds the last value before it, or else the mean.
  struct Values {
    std::vector<double> filled;  // a category's are its place among the schema's, or -1
    std::vector<bool> known;
    Scale scale;
    int64_t first_known = 0, first_negative = 0;
    BySplit<double> naive_error = {};  // a target's MASE scale for each split, standardised; 0 without one

    double standard(int64_t row) const { return (filled[row] - scale.mean) / scale.deviation; }
    bool is_known(int64_t row) const { return row < std::ssize(known) && known[row]; }
  };

  struct Member {
    std::string id;
    Times times;
    TimeStep step;
    int64_t rows = 0, known_rows = 0;
    Cuts cuts;
    std::vector<Values> inputs;

    std::vector<Time> times_of(int64_t begin, int64_t end) const;  // which go on past the last row
  };

  // Says what it fills, and what the schema does not know.
  SeriesSet(Table table, const Schema& schema, const ForecastOptions& options, Use use);

  const Schema& schema() const { return schema_; }
  const Table& table() const { return table_; }  // less its series
  const std::vector<Member>& members() const { return members_; }
  const std::vector<int64_t>& gaps() const { return gaps_; }  // by column

  // The rest take one of the window's targets, counted from 0.
  const Values& values(const Window& window, int64_t target) const {
    return members_[window.series].inputs[window.target + target];
  }
  Scale level(const Window& window, int64_t target) const;  // μ and σ
  bool has_floor(const Window& window, int64_t target) const;
  // For the linear fit: the end of the history and the future, each minus μ and weighted as in the loss.
  // `known` gets a 1 for each future value that is not missing.
  void read_centred(int64_t target, const Window& window, std::span<float> past, std::span<float> future,
                    std::span<float> known) const;

  std::vector<Field> fields() const { return fields_of(shape_); }
  void read(const Window& window, Split split, const Example& out) const;

 private:
  Values take(Rows& rows, size_t input, const Scale& scale, const Member& member, Tally& unseen) const;
  double loss_weight(const Values& values) const;
  void write_target(const Window& window, int64_t target, const Scale& level, Split split,
                    const Example& out) const;
  void write_covariates(const Window& window, const Example& out) const;
  void write_calendar(const Window& window, const Example& out) const;

  const Schema& schema_;
  ForecastShape shape_;
  Table table_;
  int64_t season_;
  std::vector<Member> members_;
  std::vector<int64_t> gaps_;
};

// The windows whose targets lie in one split, and are not all missing. Their history may lie before it.
class ForecastWindows : public Dataset {
 public:
  // Of more than `most`, it takes that many, spread over all.
  ForecastWindows(const SeriesSet& series, Split split, int64_t most = INT64_MAX);

  const SeriesSet& series() const { return series_; }
  Window window(int64_t index) const;
  const Tally& too_short() const { return too_short_; }  // the series that give none

  std::vector<Field> fields() const override { return series_.fields(); }
  int64_t size() const override { return size_; }
  void read(int64_t index, const Example& out) const override { series_.read(window(index), split_, out); }
  void pad(const Example& out) const override;

 private:
  const SeriesSet& series_;
  Split split_;
  RunLengthList codes_;  // (series × targets + target) × stride_ + origin
  int64_t stride_ = 1, size_ = 0;
  Tally too_short_;
};

}  // namespace heed
