#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <future>

#include "data/files/child_process.h"
#include "data/files/decoder.h"
#include "data/files/output_file.h"
#include "support/scratch.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

std::string decoded(Decoder& decoder, const std::string& bytes, size_t block) {
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += block) text += decoder.decode(bytes.substr(at, block));
  return text;
}

TEST(Decoder, GivesTheSameTextWhereverTheBlocksEnd) {
  const std::pair<Encoding, std::string> files[] = {
      {Encoding::bytes, "\ufeffé\r\n😀\r\r\n"},
      {Encoding::utf16_little, "\xff\xfe\xe9\0\r\0\n\0\x3d\xd8\0\xde\r\0\r\0\n\0"s},
      {Encoding::utf16_big, "\xfe\xff\0\xe9\0\r\0\n\xd8\x3d\xde\0\0\r\0\r\0\n"s}};
  for (const auto& [encoding, bytes] : files) {
    for (size_t block = 1; block <= bytes.size(); ++block) {
      Decoder decoder(encoding);
      EXPECT_EQ(decoded(decoder, bytes, block), "\ufeffé\n😀\n\n") << block;
      EXPECT_TRUE(decoder.has_met_returns());
      EXPECT_EQ(decoder.unfinished_units(), 0);
    }
  }
}

TEST(Decoder, ReplacesLoneSurrogatesAndCountsAnUnfinishedEnd) {
  const std::string high = "\x3d\xd8", low = "\0\xde"s;
  const std::string bytes = low + high + "x\0"s + high + high + low + high + "y";
  for (size_t block = 1; block <= bytes.size(); ++block) {
    Decoder decoder(Encoding::utf16_little, {.high = "H", .low = "L"});
    EXPECT_EQ(decoded(decoder, bytes, block), "LHxH😀") << block;
    EXPECT_EQ(decoder.unfinished_units(), 2);
    EXPECT_FALSE(decoder.has_met_returns());
  }
}

TEST(Decoder, LeavesBytesThatAreNotUtf8ToTheReader) {
  EXPECT_EQ(Decoder().decode("\xe9\xff"), "\xe9\xff");
  EXPECT_EQ(valid_utf8("é字😀\U0010ffff"), "é字😀\U0010ffff");
  // Latin-1, cut short, overlong, a surrogate, and past the last code point.
  for (const std::string bad : {"\xe9", "\xe5\xad", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    std::string expected;
    for (size_t i = 0; i < bad.size(); ++i) expected += "\ufffd";
    EXPECT_EQ(valid_utf8(bad + 'x' + bad), expected + 'x' + expected);
  }
}

TEST(AtomicFile, ChangesItsTargetOnlyByACommit) {
  const Scratch folder;
  const fs::path target = folder.write("a", "old");
  for (const bool commits : {false, true}) {
    {
      AtomicFile file(target);
      file.write("new");
      EXPECT_EQ(folder.read("a"), "old");
      if (commits) file.commit(/*syncs=*/true);
    }
    EXPECT_EQ(folder.read("a"), commits ? "new" : "old");
    EXPECT_FALSE(fs::exists(draft_of(target)));
  }
}

TEST(AtomicFile, LeavesNoDraftIfTheCommitFails) {
  const Scratch folder;
  const fs::path target = folder.write("a/obstacle", "").parent_path();
  EXPECT_THROW(replace_file(target, "new"), fs::filesystem_error);
  EXPECT_FALSE(fs::exists(draft_of(target)));
}

TEST(AtomicFile, MayShareItsDraftWithAnotherWriter) {
  const Scratch folder;
  const fs::path target = folder.path() / "a";
  folder.write(draft_of("a"), "left by a killed writer");
  AtomicFile first(target, OutputFile::Mode::update);
  first.wait_for_lock();
  first.write("whole");
  const AtomicFile second(target, OutputFile::Mode::update);
  EXPECT_FALSE(second.try_lock());
  first.truncate();
  first.commit(/*syncs=*/false);
  EXPECT_EQ(folder.read("a"), "whole");
}

int64_t descriptors_of(const fs::path& file) {
  std::error_code closed;
  return std::ranges::count_if(fs::directory_iterator("/proc/self/fd"),
                               [&](const fs::path& each) { return fs::equivalent(each, file, closed); });
}

TEST(CacheFile, IsWrittenOnceByThoseThatWaitEvenIfTheFirstWriterFails) {
  for (const bool fails : {false, true}) {
    const Scratch folder;
    const fs::path target = folder.path() / "cache/a";
    const auto make = [&](const std::function<void(OutputFile&)>& write) {
      return write_cache_file(
          target, [&] { return fs::exists(target); }, write, /*syncs=*/false, "");
    };
    std::atomic<int> writes = 0;
    const auto write = [&](OutputFile& file) {
      ++writes;
      file.write("whole");
    };
    std::array<std::future<bool>, 3> others;
    const auto write_first = [&](OutputFile& file) {
      for (auto& other : others) other = std::async(std::launch::async, make, write);
      while (descriptors_of(file.path()) <= std::ssize(others)) std::this_thread::yield();
      if (fails) throw NoRoom("the disk is full");
      write(file);
    };
    if (fails) {
      EXPECT_THROW(make(write_first), NoRoom);
    } else {
      EXPECT_TRUE(make(write_first));
    }
    for (auto& other : others) EXPECT_TRUE(other.get());
    EXPECT_EQ(writes, 1);
    EXPECT_EQ(folder.read("cache/a"), "whole");
    EXPECT_FALSE(fs::exists(draft_of(target)));
  }
}

int exit_status_of(pid_t child) {
  int state = 0;
  return waitpid(child, &state, 0) == child && WIFEXITED(state) ? WEXITSTATUS(state) : -1;
}

TEST(ChildProcess, ExitsWithTheResultOfItsBodyOrProgram) {
  EXPECT_EQ(exit_status_of(start_fork("a fork", [] { return 7; })), 7);
  EXPECT_EQ(exit_status_of(start_program("a shell", {"/bin/sh", "-c", "exit 9"})), 9);
  EXPECT_EQ(exit_status_of(start_program("a folder", {"/"})), 1);
}

TEST(ChildProcess, DiesWithItsParent) {
  int ends[2] = {};
  ASSERT_EQ(pipe(ends), 0);
  const pid_t parent = start_fork("a parent", [&] {
    start_fork("an orphan", [&] {
      kill(getppid(), SIGKILL);
      sleep(5);
      return static_cast<int>(write(ends[1], "alive", 5));
    });
    return pause();
  });
  close(ends[1]);
  EXPECT_EQ(exit_status_of(parent), -1);
  EXPECT_EQ(drain_pipe(ends[0]), "");
}

TEST(ChildProcess, GivesAProgramsOutputAndItsFate) {
  const ProgramOutput printed = output_of({"printf", "%s", "$HOME; *"});
  EXPECT_TRUE(printed.is_installed && printed.has_succeeded);
  EXPECT_EQ(printed.text, "$HOME; *");
  EXPECT_EQ(output_of({"head", "-c", "300000", "/dev/zero"}).text.size(), 300'000);  // more than a pipe holds
  const ProgramOutput failed = output_of({"false"});
  EXPECT_TRUE(failed.is_installed && !failed.has_succeeded);
  EXPECT_FALSE(output_of({"heed-has-no-such-program"}).is_installed);
  EXPECT_THROW(output_of({"/"}), Error);
}

}  // namespace
}  // namespace heed::test
