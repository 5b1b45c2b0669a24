#include <random>

#include "data/files/csv.h"
#include "data/table/cells.h"
#include "data/table/table.h"
#include "support/devices.h"
#include "support/scratch.h"

namespace heed::test {
namespace {

using Words = std::vector<std::string>;
using Values = std::vector<double>;

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

std::string utf16(const std::string& ascii, bool big) {
  std::string bytes = big ? "\xfe\xff" : "\xff\xfe";
  for (const char c : ascii) bytes += {big ? '\0' : c, big ? c : '\0'};
  return bytes;
}

// One stored block, and the checksum that `Table::stamps` has of the same text.
std::string gzipped(const std::string& text, uint32_t crc) {
  const auto little = [](uint64_t number, size_t bytes) {
    std::string out;
    for (; out.size() < bytes; number >>= 8) out += static_cast<char>(number);
    return out;
  };
  return little(0x088b1f, 10) + '\1' + little(text.size(), 2) + little(~text.size(), 2) + text +
         little(crc, 4) + little(text.size(), 4);
}

class Tables : public testing::Test {
 protected:
  Table read(const std::string& text, const TableOptions& options = {}) {
    const std::string path = folder_.write("t.csv", text);
    testing::internal::CaptureStderr();
    const std::shared_ptr<void> release(nullptr,
                                        [this](void*) { said_ = testing::internal::GetCapturedStderr(); });
    return read_table({path}, options);
  }

  // Names, values and times, in a form that compares and prints.
  std::string seen(const std::string& text, const TableOptions& options = {}) {
    const Table table = read(text, options);
    std::string all;
    for (const Rows& rows : table.series) {
      if (!rows.id.empty()) all += rows.id + ": ";
      for (size_t c = 0; c < rows.values.size(); ++c)
        all += message(table.columns[c].name, rows.values[c], ' ');
      for (const Time& time : rows.times.all()) all += iso_time(time) + ' ';
    }
    return all;
  }

  testing::AssertionResult refuses(const std::string& text, const Words& words,
                                   const TableOptions& options = {}) {
    return is_refused([&] { read(text, options); }, words);
  }

  Words next_times(const Words& times, int count) {
    std::string text = "date,x\n";
    for (const std::string& time : times) text += time + ",1.5\n";
    const Table table = read(text);
    Words next;
    for (Time time = table.series[0].times.back(); std::ssize(next) < count;)
      next.push_back(iso_time(time = table.step.after(time), 0));
    return next;
  }

  Scratch folder_;
  std::string said_;
};

const std::string kHeader = "date,a,b\n";
const std::string kRows = "2004-03-12 23:00,1.5,-20\n2004-03-13 00:00,2.25,1300\n2004-03-13 01:00,3,40.5\n";
const std::string kClean = kHeader + kRows;

TEST_F(Tables, FilesAsPeopleSaveThemGiveTheCleanOne) {
  const std::string clean = seen(kClean), semicolons = replaced(kClean, ",", ";");
  EXPECT_EQ(
      clean,
      "a[1.5, 2.25, 3] b[-20, 1300, 40.5] 2004-03-12T23:00:00 2004-03-13T00:00:00 2004-03-13T01:00:00 ");
  const auto dated = [](const char* first, const char* second) {
    return replaced(replaced(kClean, "2004-03-12", first), "2004-03-13", second);
  };
  for (const std::string& text : {
           semicolons,
           replaced(semicolons, ".", ","),
           replaced(replaced(semicolons, ".", ","), "1300", "1.300"),
           replaced(kClean, ",", "\t"),
           replaced(kClean, ",", " , "),
           replaced(kClean, "\n", "\r\n"),
           replaced(kClean, "\n", "\r"),
           "\xef\xbb\xbf" + kClean,
           utf16(kClean, false),
           utf16(kClean, true),
           utf16(kClean, false).substr(2),
           gzipped(kClean, read(kClean).stamps[0].checksum),
           kClean.substr(0, kClean.size() - 1),
           '"' + replaced(replaced(kClean, ",", "\",\""), "\n", "\"\n\"") + '"',
           replaced(kClean, "\n", "\n \n,,\n"),
           replaced(kClean, "\n", ",,\n"),
           kHeader + replaced(kRows, "\n", ",\n"),
           "Load, by hour\n\n" + kClean,
           "Report,,\nExported,2024-01-31,\nRows,3,\n" + kClean,
           "sep=;\n" + semicolons,
           kHeader +
               ",kW,\xb0"
               "C\n" +
               kRows,
           kHeader + "UTC,kW,MW\n" + kRows,
           kHeader + ",-,-\n" + kRows,
           ",Site,Site\n" + kClean,
           "# " + kClean,
           kClean + "Total,6.75,1320.5\nSource: a meter\n",
           "```csv\n" + kClean + "```\n",
           replaced(kClean, "-20\n", "-20\n# a remark, or two, or three\n" + kHeader),
           replaced(kClean, "1300", "\"1,300\""),
           replaced(kClean, "1300",
                    "1\xa0"
                    "300"),
           replaced(kClean, "1300", "+1.3E3"),
           replaced(kClean, ",-20", ",−20"),
           replaced(kClean, ",-20", ",($20)"),
           replaced(kClean, ",-20", ",20-"),
           dated("12/03/2004", "13/03/2004"),
           dated("3/12/04", "3/13/04"),
           dated("12.03.2004", "13.03.2004"),
           dated("2004/3/12", "2004/3/13"),
           dated("12-Mar-04", "13-MAR-04"),
           dated("Fri March 12th 2004", "13 Mar 2004"),
           dated("2004年3月12日", "20040313"),
           replaced(kClean, " ", "T"),
           replaced(replaced(replaced(kClean, "23:00", "11:00 PM"), "00:00", "12:00:00 am"), "01:00",
                    "1:00:00.000"),
           kHeader + "2004-03-13 01:00,3,40.5\n2004-03-13 00:00,2.25,1300\n2004-03-12 23:00,1.5,-20\n",
           kHeader + "2004-03-13 00:00,2.25,1300\n2004-03-12 23:00,1.5,-20\n2004-03-13 01:00,3,40.5\n",
           kHeader + "1079132400,1.5,-20\n1079136000,2.25,1300\n1079139600,3,40.5\n",
           kHeader + "1079132400000,1.5,-20\n1079136000000,2.25,1300\n1079139600000,3,40.5\n",
           kHeader + "38058.95833333,1.5,-20\n38059,2.25,1300\n38059.04166667,3,40.5\n",
           kHeader + "2004031223,1.5,-20\n2004031300,2.25,1300\n2004031301,3,40.5\n",
           "date,hour,a,b\n" + replaced(replaced(kRows, ":00", ""), " ", ","),
       }) {
    EXPECT_EQ(seen(text), clean) << text;
  }
}

TEST_F(Tables, DateAndClockInTwoColumnsWithACodeForGaps) {
  const std::string text =
      "Date;Time;CO;T;;\n10/03/2004;18.00.00;2,6;13;;\n10/03/2004;19.00.00;-200;-200,0;;\n;;;;;\n;;;;;\n";
  EXPECT_TRUE(refuses(text, {":2:", "'10/03/2004'", "data.date_order"}));
  EXPECT_EQ(seen(text, {.missing = {"-200"}, .date_order = DateOrder::dmy}),
            "CO[2.6, nan] T[13, nan] 2004-03-10T18:00:00 2004-03-10T19:00:00 ");
  EXPECT_EQ(iso_time(read(text, {.likely_order = DateOrder::mdy}).series[0].times[0]), "2004-10-03T18:00:00");
  EXPECT_TRUE(refuses("d,x\n24/01/31,1\n24/02/01,2\n24/02/02,3\n", {"data.date_order", "ymd"}));
}

TEST_F(Tables, TheUsualSpellingsOfAGap) {
  EXPECT_EQ(
      seen("Land and sea\na,b,c\n***,1,2\n3,NA,n/a\n4,,#DIV/0!\n5,6,off\n7,8,9\n", {.missing = {"OFF"}}),
      "a[nan, 3, 4, 5, 7] b[1, nan, nan, 6, 8] c[2, nan, nan, nan, 9] ");
}

TEST_F(Tables, HeadersRowNamesAndText) {
  EXPECT_EQ(seen("1.5,2\n3,4\n"), "column1[1.5, 3] column2[2, 4] ");
  EXPECT_EQ(seen("x\n1,5\n2\n"), "x[1.5, 2] ");
  EXPECT_EQ(seen("x,y\n1,5\n2,6\n"), "x[1, 2] y[5, 6] ");
  EXPECT_EQ(seen("year,month\n2020,12\n2021,1\n2021,2\n"), "year[2020, 2021, 2021] month[12, 1, 2] ");
  EXPECT_EQ(seen("day,x\n45361,1\n45362,2\n"), "x[1, 2] 2024-03-10T00:00:00 2024-03-11T00:00:00 ");
  EXPECT_EQ(seen("0,1\n1.5,2\n"), "0[1.5] 1[2] ");
  EXPECT_EQ(seen("no,1,no\n1,2,3\n4,5,6\n"), "no[1, 4] 1[2, 5] no_3[3, 6] ");
  EXPECT_EQ(seen("date,0,1\n2020-01-01,2,3\n"), "0[2] 1[3] 2020-01-01T00:00:00 ");
  EXPECT_EQ(seen("caf\xe9;b\n1;2\n"), "café[1] b[2] ");
  EXPECT_EQ(seen("k;l;m;x\na;b;c;1,5\nd;e;f;2,5\n"), "x[1.5, 2.5] ");
  for (const char* text : {"\"a\",\"b\"\n\"7\",1,2\n\"9\",3,4\n", ",a,b\n0,1,2\n1,3,4\n"}) {
    EXPECT_EQ(seen(text), "a[1, 3] b[2, 4] ");
    EXPECT_NE(said_.find("'column1' (row names)"), std::string::npos) << said_;
  }
  EXPECT_EQ(seen("note,a\n\"one,\n\"\"two\"\"\",1\n5\" pipe,2\nTotal,3\n"), "a[1, 2] ");
  EXPECT_NE(said_.find("'note' (text)"), std::string::npos) << said_;
  EXPECT_EQ(seen(kClean, {.time = {"none"}, .columns = {"B"}}), "b[-20, 1300, 40.5] ");
}

TEST_F(Tables, ALongHeaderIsNotReadAgainForEachRemarkBelowIt) {
  std::string text = std::string(1 << 20, 'a') + ",b,c\n";
  for (int i = 0; i < 490; ++i) text += "remark\n";
  EXPECT_EQ(read(text + "1,2,3\n4,5,6\n").columns.at(2).name, "c");
}

TEST_F(Tables, WhatOnlyALateRowSettles) {
  std::string text = "date;a;late;note\n";
  for (int minute = 0; minute < 1440; ++minute)
    text += message("12/03/2004 ", minute / 60, ':', minute % 60 / 10, minute % 10, ";1;;\n");
  const Table table = read(text + "13/03/2004 0:00;2,5;7;ok\n");
  EXPECT_EQ(table.date_order, DateOrder::dmy);
  EXPECT_EQ(table.series[0].values.at(0).back(), 2.5);
  EXPECT_EQ(table.series[0].values.at(1).back(), 7);
  EXPECT_EQ(table.left_out, Words{"note"});
}

TEST_F(Tables, FaultsAreRefusedWithTheirPlace) {
  const std::string weights = "a;mass\n1;12,5\n2;13\n3;14\n";
  EXPECT_TRUE(refuses(replaced(weights, "12,5", "12,5kg"), {"line 2", "column 2", "'mass'", "'12,5kg'"}));
  EXPECT_TRUE(refuses(replaced(weights, "14", "inf"), {"line 4", "column 2", "data.missing"}));
  EXPECT_TRUE(refuses(weights + "4;1.5\n5;2,5\n", {"line 5", "decimal comma"}));
  EXPECT_TRUE(refuses(replaced(kClean, "1300", "1300,7"), {"line 3", "column 4", "4 fields"}));
  EXPECT_TRUE(refuses(replaced(kClean, ",-20", ""), {"line 2", "column 3", "2 fields"}));
  EXPECT_TRUE(refuses(replaced(kClean, "2004-03-13 00:00", "later"), {"line 3", "'later'"}));
  EXPECT_TRUE(refuses(replaced(kClean, "13 01", "32 01"), {"line 4", "not a time"}));
  EXPECT_TRUE(refuses(replaced(kClean, "2.25", "\"2.25"), {":3:", "quote"}));
  EXPECT_TRUE(refuses("date,x\n2020-01-01,1,5\n2020-01-02,2,5\n", {"3 fields", "has 2"}));
  EXPECT_TRUE(refuses("a;b\n1,234;5\n987;6\n", {"'1,234'", "data.decimal"}));
  EXPECT_EQ(seen("a;b\n1,234;5\n987;6\n", {.decimal = DecimalMark::point}), "a[1234, 987] b[5, 6] ");
  EXPECT_TRUE(refuses(kClean + kRows, {"repeat a time", "data.time"}));
  EXPECT_TRUE(refuses(kClean, {"'c'", "'a', 'b'"}, {.columns = {"c"}}));
  EXPECT_TRUE(refuses(std::string(1 << 14, ',') + '1', {"16385 fields"}));
  const std::string commas = "\"\n\"" + std::string(3 << 20, ',');  // Quotes carry one row over many lines.
  EXPECT_TRUE(refuses(kClean + commas + commas + commas, {"a quote opens here"}));
  EXPECT_TRUE(refuses("", {"empty"}));
  EXPECT_TRUE(refuses(kHeader, {"no rows"}));
  EXPECT_TRUE(refuses("PK\3\4", {"save it as CSV"}));
  EXPECT_TRUE(refuses(gzipped(kClean, 0).substr(0, 40), {"pack the file again"}));
  EXPECT_TRUE(refuses(std::string(5 << 20, '7'), {"at most"}));
}

TEST_F(Tables, DaylightSavingGetsAWarningUnlessOffsetsExplainIt) {
  const auto said_of = [&](const Words& clocks) {
    std::string text = "t,x\n";
    for (const std::string& clock : clocks) text += "2021-10-31 " + clock + ",1\n";
    read(text);
    return said_.substr(std::min(said_.size(), said_.find("warning")));
  };
  EXPECT_NE(said_of({"00:00", "01:00", "02:00", "02:00", "03:00"}).find("line 5 (a time repeats"),
            std::string::npos);
  EXPECT_NE(said_of({"00:00", "01:00", "03:00", "04:00"}).find("line 4 (a time is skipped"),
            std::string::npos);
  EXPECT_EQ(said_of({"02:30", "02:45", "02:00", "02:15"}).find("sorted"), std::string::npos);
  EXPECT_EQ(said_of({"01:00+02:00", "02:00+0200", "02:00+01", "02:00Z"}), "");
}

TEST_F(Tables, TimesContinueByTheCalendar) {
  EXPECT_EQ(next_times({"2023-10-31", "2023-11-30", "2023-12-31"}, 3),
            (Words{"2024-01-31", "2024-02-29", "2024-03-31"}));
  EXPECT_EQ(next_times({"2022-12-30", "2023-01-30", "2023-02-28"}, 1), Words{"2023-03-30"});
  EXPECT_EQ(next_times({"2023-10-15", "2023-11-15"}, 2), (Words{"2023-12-15", "2024-01-15"}));
  EXPECT_EQ(next_times({"2023-11", "Dec 2023", "Jan-24", "02/2024"}, 1), Words{"2024-03-01"});
  EXPECT_EQ(next_times({"2023Q3", "2023-Q4"}, 1), Words{"2024-01-01"});
  EXPECT_EQ(next_times({"2022-01-01", "2023-01-01"}, 2), (Words{"2024-01-01", "2025-01-01"}));
  EXPECT_EQ(
      next_times({"2024-01-05", "2024-01-08", "2024-01-09", "2024-01-10", "2024-01-11", "2024-01-12"}, 1),
      Words{"2024-01-15"});
}

TEST_F(Tables, DamagedFilesAreReadOrRefused) {
  std::mt19937 random(1);
  const std::string bytes("\",;\t\n\r-.:/ 0919aTZ#(\xff\0", 22);
  for (int trial = 0; trial < 300; ++trial) {
    std::string text = kClean;
    for (int edit = 0; edit <= trial % 8; ++edit)
      text.replace(random() % text.size(), random() % 6, 1, bytes[random() % bytes.size()]);
    try {
      const Table table = read(text, {.frequency = trial % 2 == 0 ? "none" : "auto"});
      const Rows& rows = table.series.at(0);
      for (const Values& values : rows.values) ASSERT_EQ(std::ssize(values), rows.size()) << text;
      ASSERT_TRUE(rows.size() > 0 && (rows.times.empty() || rows.times.size() == rows.size())) << text;
    } catch (const InputError& error) {
      ASSERT_NE(std::string(error.what()).find("t.csv"), std::string::npos) << error.what();
    }
  }
}

TEST_F(Tables, ALongTableGivesItsSeriesInAnyOrderOfRows) {
  const std::string series =
      "A: y[1, 2, 3] 2024-01-01T00:00:00 2024-01-02T00:00:00 2024-01-03T00:00:00 "
      "007: y[4, nan, 5] 2024-01-02T00:00:00 2024-01-03T00:00:00 2024-01-04T00:00:00 ";
  const Words rows = {"A,2024-01-01,1\n", "A,2024-01-02,2\n", "A,2024-01-03,3\n", "007,2024-01-02,4\n",
                      "007,2024-01-04,5\n"};
  for (const std::string order : {"01234", "01324", "24130", "13042"}) {
    std::string text = "shop,date,y\n";
    for (const char row : order) text += rows[row - '0'];
    EXPECT_EQ(seen(text, {.id = {"Shop"}, .frequency = "auto"}), series) << order;
  }
  EXPECT_EQ(read("a,b,ds,y\nx,1,1,5\nx,2,1,6\nx,1,2,7\n", {.id = {"a", "b"}}).series.at(0).id, "x/1");
  EXPECT_EQ(read("a,ds,y\nx,1,5\nz,1,6\nx,2,7\n", {.id = {"a"}}).time_name, "ds");
  EXPECT_TRUE(refuses("a,y\nx,1\n,2\n", {"line 3", "no id"}, {.id = {"a"}}));
  EXPECT_TRUE(refuses(kClean, {"data.id", "'shop'"}, {.id = {"shop"}}));
}

TEST_F(Tables, SeveralSeriesAreNotTakenForOne) {
  std::string blocks = "date,shop,y\n", overlap = "date,y\n";
  for (int row = 0; row < 60; ++row) {
    blocks += message(iso_time({row * kDay}, 0), row < 30 ? ",A," : ",B,", row, '\n');
    overlap += message(iso_time({(row < 30 ? row : row - 6) * kDay}, 0), ',', row, '\n');
  }
  for (const std::string& text : {blocks, overlap}) {
    EXPECT_TRUE(refuses(text, {"data.id"}));
    EXPECT_EQ(read(text, {.id = {"none"}}).series.at(0).size(), 60);
    EXPECT_EQ(read(text, {.rules = 1}).series.at(0).size(), 60);
  }
  read(replaced(blocks, "shop", "phase"));
  EXPECT_NE(said_.find("Set data.id"), std::string::npos) << said_;
}

TEST_F(Tables, AGridMakesAbsentTimesGaps) {
  const std::string text = "date,y\n2024-01-01,1\n2024-01-02,2\n2024-01-02,3\n2024-01-03,4\n2024-01-06,5\n";
  for (const char* frequency : {"auto", "1d", "24h"}) {
    EXPECT_EQ(message(read(text, {.frequency = frequency}).series[0].values[0]), "[1, 3, 4, nan, nan, 5]");
    EXPECT_NE(said_.find("repeats at line 4"), std::string::npos) << said_;
  }
  EXPECT_EQ(read(text).series[0].size(), 5);
  EXPECT_NE(said_.find("data.frequency"), std::string::npos) << said_;
  EXPECT_EQ(seen("date,y\n2024-01-31,1\n2024-03-31,2\n", {.frequency = "1mo"}),
            "y[1, nan, 2] 2024-01-31T00:00:00 2024-02-29T00:00:00 2024-03-31T00:00:00 ");
  EXPECT_TRUE(refuses(text, {"off the grid", "1w"}, {.frequency = "1w"}));
  EXPECT_TRUE(refuses(text, {"add a unit"}, {.frequency = "1"}));
  EXPECT_TRUE(refuses(text + "2424-01-07,6\n", {"line 7", "data.frequency"}, {.frequency = "auto"}));
  EXPECT_TRUE(refuses("y\n1\n2\n", {"no times"}, {.frequency = "1d"}));
}

// 5 January 1970 was a Monday.
TEST_F(Tables, RegularBreaksStayClosedAndGoOn) {
  using IsOpen = std::function<bool(int64_t day, int64_t hour)>;
  const auto day_of_month = [](int64_t day) { return iso_time({(day + 4) * kDay}, 0).substr(8); };
  for (const auto& [is_open, days, season] : std::vector<std::tuple<IsOpen, int64_t, int64_t>>{
           {[](int64_t day, int64_t) { return day % 7 < 5; }, 42, 24},
           {[](int64_t day, int64_t hour) { return day % 7 < 5 && hour >= 9 && hour < 15; }, 42, 6},
           {[](int64_t, int64_t hour) { return hour == 9 || hour == 17; }, 42, 2},
           {[](int64_t day, int64_t hour) { return day % 7 < 6 && hour == 0; }, 140, 6},
           {[&](int64_t day, int64_t hour) {
              return hour == 0 && is_among(day_of_month(day), {"01", "15"});
            },
            900, 24}}) {
    std::vector<Time> times;
    for (int64_t hour = 0; hour < 24 * days; ++hour) {
      if (is_open(hour / 24, hour % 24)) times.push_back({4 * kDay + hour * kHour});
    }
    std::string text = "date,y\n";
    for (size_t row = 0; row < times.size() - 8; ++row)
      text += row == 20 ? "" : iso_time(times[row]) + ",1.5\n";
    const Table table = read(text, {.frequency = "auto"});
    std::vector<Time> got = table.series[0].times.all();
    while (got.size() < times.size()) got.push_back(table.step.after(got.back()));
    EXPECT_TRUE(got == times) << season;
    EXPECT_TRUE(std::isnan(table.series[0].values[0][20]));
    EXPECT_EQ(table.step.season(), season);
    EXPECT_TRUE(read(text, {.rules = 1}).step.slots.empty());
  }
}

TEST_F(Tables, GapsAtRandomAreNoBreaks) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::string text = "date,y\n";
    for (int64_t hour = 0; hour < 400; ++hour)
      text += hour % 399 == 0 || random() % 5 > 0 ? iso_time({hour * kHour}) + ",1.5\n" : "";
    EXPECT_EQ(read(text, {.frequency = "auto"}).series[0].size(), 400) << seed;
  }
}

TEST_F(Tables, ADateInParts) {
  const std::string text = "No,year,month,day,hour,y\n1,2024,2,29,22,5\n2,2024,2,29,23,6\n3,2024,3,1,0,7\n";
  EXPECT_EQ(seen(text, {.time = {"year", "month", "day", "hour"}}),
            "y[5, 6, 7] 2024-02-29T22:00:00 2024-02-29T23:00:00 2024-03-01T00:00:00 ");
  read(text);
  EXPECT_NE(said_.find("data.time to [year, month, day, hour]"), std::string::npos) << said_;
  EXPECT_EQ(seen("Y,M,x\n2024,Jan,5\n2024,2,6\n", {.time = {"Y", "M"}}),
            "x[5, 6] 2024-01-01T00:00:00 2024-02-01T00:00:00 ");
  EXPECT_EQ(seen("Y,Q,x\n2024,Q1,5\n2024,2,6\n", {.time = {"Y", "Q"}}),
            "x[5, 6] 2024-01-01T00:00:00 2024-04-01T00:00:00 ");
  EXPECT_EQ(seen("Y,week,x\n2020,53,5\n2021,1,6\n", {.time = {"Y", "week"}}),
            "x[5, 6] 2020-12-28T00:00:00 2021-01-04T00:00:00 ");
  EXPECT_TRUE(refuses(replaced(text, "3,1,0", "2,30,0"), {"line 4", "'2024 2 30 0'"},
                      {.time = {"year", "month", "day", "hour"}}));
}

TEST_F(Tables, WhatTheFirstRulesMisread) {
  const std::string century = "month,y\nNov-68,1\nDec-68,2\nJan-69,3\nFeb-69,4\n";
  EXPECT_TRUE(seen(century).starts_with("y[1, 2, 3, 4] 1968-11-01"));
  EXPECT_TRUE(seen(century, {.rules = 1}).starts_with("y[3, 4, 1, 2] 1969-01-01"));

  const Table weeks = read("week,y\n202052,1\n202053,2\n");
  EXPECT_EQ(week_text(weeks.step.after(weeks.series[0].times.back())), "202101");

  const std::string flags = "y,open\n1.5,True\n2,\n3,FALSE\n";
  EXPECT_EQ(seen(flags), "y[1.5, 2, 3] open[1, nan, 0] ");
  EXPECT_EQ(seen(flags, {.rules = 1}), "y[1.5, 2, 3] ");

  const std::string levels = "Price,Close,Close\nTicker,A,B\nDate,,\n2024-01-01,1,2\n";
  EXPECT_EQ(seen(levels), "Close A[1] Close B[2] 2024-01-01T00:00:00 ");
  EXPECT_EQ(read(levels).time_name, "Date");
}

TEST_F(Tables, FutureColumnsOfTextAreCategories) {
  const std::string text = "y,sky,code,open\n1.5,rain,0,TRUE\n2,,0.0,false\n3,rain,a,True\n4,sun,0,true\n";
  const Table table = read(text, {.future = {"sky", "code", "open"}, .categories = {"code"}});
  EXPECT_EQ(table.columns.at(1).labels, (Words{"rain", "", "sun"}));
  EXPECT_EQ(table.columns.at(2).labels, (Words{"0", "a"}));
  EXPECT_EQ(table.series[0].values.at(3), (Values{0, 1, 0, 0}));
  EXPECT_EQ(seen("y,sky\n1.5,rain\n2,sun\n,rain\n", {.future = {"sky"}}), "y[1.5, 2, nan] sky[0, 1, 0] ");
  EXPECT_TRUE(refuses(text, {"line 4", "data.categories"}, {.future = {"code"}}));
}

TEST(RunLengthList, GiveBackWhatWasAdded) {
  std::mt19937 random(1);
  RunLengthList runs;
  std::vector<int64_t> plain = {0};
  for (int64_t step = 0; plain.size() < 500; plain.push_back(plain.back() + step))
    step = random() % 3 == 0 ? static_cast<int64_t>(random() % 5) - 2 : step;
  for (const int64_t value : plain) runs.push_back(value);
  for (int64_t i = 0; i < 500; ++i) ASSERT_EQ(runs[i], plain[i]) << i;
}

TEST(Cell, IsCutShortBetweenCharacters) {
  const std::string start(59, 'a');
  EXPECT_EQ(in_quotes(start + "é"), "'" + start + "...'");
}

TEST(CsvCell, KeepsTextAsText) {
  EXPECT_EQ(csv_cell("=1+1"), "'=1+1");
  EXPECT_EQ(csv_cell(" @a,\"b\"\x1b"), R"("' @a,""b""\x1b")");
  EXPECT_EQ(csv_cell("<b>"), "<b>");
}

}  // namespace
}  // namespace heed::test
