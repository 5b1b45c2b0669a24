#include <random>

#include "data/files/csv.h"
#include "data/table/cells.h"
#include "data/table/series.h"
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

// One stored block, and the checksum that `Table::stamp` has of the same text.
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
    return read_table(path, options);
  }

  // Names, values and times, in a form that compares and prints.
  std::string seen(const std::string& text, const TableOptions& options = {}) {
    const Table table = read(text, options);
    std::string all;
    for (const Column& column : table.columns) all += message(column.name, column.values, ' ');
    for (const Time& time : table.times) all += iso_time(time) + ' ';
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
    for (Time time = table.times.back(); std::ssize(next) < count;)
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
           gzipped(kClean, read(kClean).stamp.checksum),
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
  EXPECT_EQ(iso_time(read(text, {.likely_order = DateOrder::mdy}).times[0]), "2004-10-03T18:00:00");
  EXPECT_TRUE(refuses("d,x\n24/01/31,1\n24/02/01,2\n24/02/02,3\n", {"data.date_order", "ymd"}));
  EXPECT_THROW(read("Year,Month,x\n2024,1,5\n2024,2,6\n", {.time = {"Year", "Month"}}), InputError);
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
  EXPECT_EQ(table.columns.at(0).values.back(), 2.5);
  EXPECT_EQ(table.columns.at(1).values.back(), 7);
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
      const Table table = read(text);
      for (const Column& column : table.columns) ASSERT_EQ(std::ssize(column.values), table.rows()) << text;
      ASSERT_TRUE(table.rows() > 0 && (table.times.empty() || std::ssize(table.times) == table.rows()))
          << text;
    } catch (const InputError& error) {
      ASSERT_NE(std::string(error.what()).find("t.csv"), std::string::npos) << error.what();
    }
  }
}

TEST_F(Tables, WindowsFillFromThePastAndKeepTheirTargetsInTheirSplit) {
  Table table = read("k,x\na,NA\na,2\na,NA\na,6\na,NA\na,NA\na,8\n");
  const Scale scale = *scale_of(std::span(table.columns[0].values).first(4));
  EXPECT_EQ((Values{scale.mean, scale.deviation}), (Values{4, 2}));
  const auto series =
      std::make_shared<SeriesSet>(table, std::vector<size_t>{0}, std::vector{scale}, WindowShape{2, 2, 1, 1});
  Values filled;
  for (int64_t row = 0; row < 7; ++row) filled.push_back(series->value(0, row));
  EXPECT_EQ(filled, (Values{0, -1, -1, 1, 1, 1, 2}));

  const ForecastWindows windows(series, 3, 7);  // the one from row 4 has no known target
  ASSERT_EQ(windows.size(), 2);
  EXPECT_EQ(windows.origin(1), 5);
  Example example;
  for (const Field& field : windows.fields())
    example.push_back(Tensor::empty(field.shape, field.dtype, Device::cpu));
  windows.read(0, example);
  EXPECT_EQ(example[1].to_vector<float>(), (std::vector<float>{2, 0}));
  EXPECT_GT(example[2].to_vector<float>()[0], 0);
  EXPECT_EQ(example[2].to_vector<float>()[1], 0);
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
