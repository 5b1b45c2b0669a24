#include "data/files/find.h"

#include <sys/stat.h>

#include "support/corpus.h"
#include "support/devices.h"

namespace heed::test {
namespace {

using Names = std::vector<std::string>;

class Find : public WithDataFiles {
 protected:
  void touch(const Names& names) const {
    for (const std::string& name : names) write(name, "text");
  }

  Names find(Names paths) const {
    for (std::string& path : paths) path = at(path);
    Names names;
    for (const FoundFile& file : find_files({"data.path", paths, "curl -O corpus", at("d/out")})) {
      names.push_back(file.name);
    }
    return names;
  }
};

TEST_F(Find, SortsAFolderAndLeavesOutLitterAndRuns) {
  touch({"d/b", "d/a/z", "d/c", "d/c~", "d/.DS_Store", "d/Thumbs.db", "d/.git/config", "d/out/x",
         "d/old/config.yaml", "d/old/metrics.jsonl"});
  EXPECT_EQ(find({"d"}), (Names{"a/z", "b", "c"}));
  EXPECT_EQ(find({"d/"}), (Names{"a/z", "b", "c"}));
  EXPECT_EQ(find({"d/.git/config"}), Names{"config"});
}

TEST_F(Find, FollowsLinksButNotInCircles) {
  touch({"d/a", "other/b"});
  std::filesystem::create_symlink(at("d"), at("d/again"));
  std::filesystem::create_symlink(at("other"), at("d/link"));
  std::filesystem::create_symlink(at("d/self"), at("d/self"));
  EXPECT_EQ(find({"d"}), (Names{"a", "link/b"}));
  EXPECT_EQ(find({"d/**/[ab]"}), (Names{"a", "link/b"}));
}

TEST_F(Find, MatchesGlobs) {
  touch({"d/a.txt", "d/b.md", "d/.c.txt", "d/x/d.txt", "d/x/y/e.txt"});
  EXPECT_EQ(find({"d/*.txt"}), Names{"a.txt"});
  EXPECT_EQ(find({"d/*/*.txt"}), Names{"x/d.txt"});
  EXPECT_EQ(find({"d/**/*.txt"}), (Names{"a.txt", "x/d.txt", "x/y/e.txt"}));
  EXPECT_EQ(find({"d/**"}), find({"d"}));
  touch({"d/x y/f.md", "d/x/g.md", "d/x.md", "d/é.md"});
  EXPECT_EQ(find({"d/**/*.md"}), (Names{"b.md", "x/g.md", "x y/f.md", "x.md", "é.md"}));
}

TEST_F(Find, ALiteralNameWinsOverAGlob) {
  touch({"[old]/a[1].txt", "[old]/a1.txt"});
  EXPECT_EQ(find({"[old]/a[1].txt"}), Names{"a[1].txt"});
  EXPECT_EQ(find({"[old]/a[0-9].txt"}), Names{"a1.txt"});
}

TEST_F(Find, AListKeepsItsOrderAndReadsAFileOnce) {
  touch({"x/a", "y/a", "y/b"});
  EXPECT_EQ(find({"y/b", "x", "y"}), (Names{"y/b", "x/a", "y/a"}));
}

TEST_F(Find, RefusesAPathThatGivesNoFile) {
  touch({"d/.hidden"});
  ASSERT_EQ(mkfifo(at("pipe").c_str(), 0600), 0);
  EXPECT_TRUE(is_refused([&] { find({"gone.txt"}); }, {"data.path", "gone.txt", "curl -O corpus"}));
  EXPECT_TRUE(is_refused([&] { find({"d/*.txt"}); }, {"matches no file"}));
  EXPECT_TRUE(is_refused([&] { find({"d"}); }, {"holds no file"}));
  EXPECT_TRUE(is_refused([&] { find({"pipe"}); }, {"pipe or a device"}));
  EXPECT_TRUE(is_refused([&] { find({}); }, {"data.path is not set"}));
}

}  // namespace
}  // namespace heed::test
