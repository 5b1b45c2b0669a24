#include <algorithm>
#include <numeric>

#include "data/files/child_process.h"
#include "data/images/image_dataset.h"
#include "support/corpus.h"
#include "support/devices.h"
#include "support/images.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;
using Numbers = std::vector<int>;

Numbers from_to(int first, int end, int step = 1) {
  Numbers numbers;
  for (int i = first; i < end; i += step) numbers.push_back(i);
  return numbers;
}

// Gives an environment variable another value while it lives.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ~Variable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> old_;
};

class Videos : public WithDataFiles {
 protected:
  static constexpr int kFrames = 22, kStep = 11, kStretch = 5;

  void SetUp() override {
    if (!has_ffmpeg()) GTEST_SKIP() << "no ffmpeg";
    std::mt19937 random(1);
    std::string frames;  // Frame i is noise around the grey kStep × i + 8.
    for (int i = 0; i < kFrames * 32 * 32; ++i) frames += static_cast<char>(i / 1024 * kStep + random() % 17);
    write("frames.raw", frames);
  }

  void ffmpeg(const std::string& arguments) const {
    const ProgramOutput output =
        output_of({"sh", "-c", message("cd '", at(""), "' && ffmpeg -v error -y ", arguments)});
    ASSERT_TRUE(output.has_succeeded) << arguments << '\n' << output.errors;
  }

  void make(const std::string& rest) const {
    ffmpeg("-f rawvideo -pix_fmt gray -s 32x32 -framerate 25 -i frames.raw " + rest);
  }

  ImageDataset read(const std::string& path) {
    options.paths.train = {at(path)};
    return read_image_dataset(options);
  }

  // Which frames an example holds.
  static Numbers numbers_in(const Example& example) {
    Numbers numbers;
    for (int i = 0; i < kStretch && example[1].data<float>()[i] == 1; ++i)
      numbers.push_back((example[0].data<uint8_t>()[i] - 8 + kStep / 2) / kStep);
    return numbers;
  }

  static Numbers scored(const ImageDataset& images, Split split = Split::train) {
    const std::vector<Item> stretches = stretches_of(images.items[split], images.format);
    const Batch batch = Examples(stretches, images.format).batch(0, std::ssize(stretches));
    Numbers all;
    for (int64_t i = 0; i < std::ssize(stretches); ++i)
      std::ranges::copy(numbers_in(example_in(batch, i)), std::back_inserter(all));
    return all;
  }

  // The first frames of the stretches that training draws.
  static Numbers drawn(const ImageDataset& images, const Augmentation& augmentation = {}) {
    const Examples examples(images.items.train, images.format, augmentation);
    const Example example = example_in(examples.batch(0, 1), 0);
    std::set<int> firsts;
    for (int step = 0; step < 150; ++step) {
      examples.draw({0, step, 0, 1}, example);
      const Numbers numbers = numbers_in(example);
      EXPECT_EQ(numbers, from_to(numbers.at(0), numbers.at(0) + kStretch));
      firsts.insert(numbers[0]);
    }
    return {firsts.begin(), firsts.end()};
  }

  bool warns_of(const std::string& path) {
    return messages_of([&] { read(path); }).find("warning") != std::string::npos;
  }

  Variable cache{"HEED_CACHE", at("cache")};
  ImageDatasetOptions options = {.format = {.size = {kStretch, 1, 1}, .channels = 1}};
};

// Each container is a test of its own, so that they run side by side.
class Containers : public Videos, public testing::WithParamInterface<std::string> {
 protected:
  static std::string codec() {
    return GetParam() == "gif"    ? "-vf split[a][b]\\;[a]palettegen[p]\\;[b][p]paletteuse"
           : GetParam() == "webm" ? "-pix_fmt yuv420p -c:v libvpx -crf 4 -b:v 1M"
           : GetParam() == "avi"  ? "-pix_fmt yuv420p -c:v mpeg4 -q:v 2"
                                  : "-pix_fmt yuv420p -c:v libx264 -crf 10";
  }
};
INSTANTIATE_TEST_SUITE_P(, Containers, testing::Values("mp4", "mkv", "webm", "avi", "ts", "gif"),
                         [](const auto& test) { return test.param; });

TEST_P(Containers, EachFrameIsSeenOnceAndEveryStretchIsDrawn) {
  // Long frames, a pause, and then frames that come faster than the mean rate.
  make(
      "-vf \"settb=1/1000,setpts='if(lt(N,8),N*200,3000+N*20)'\" -vsync passthrough -enc_time_base 1/1000 "
      "-c:v ffv1 variable.nut");
  make("-c:v ffv1 constant.nut");
  const std::string& container = GetParam();
  for (int variant = 0; variant < 8; ++variant) {
    const bool is_variable = (variant & 1) != 0, has_sound = (variant & 2) != 0,
               has_length = (variant & 4) != 0;
    if (has_sound && container == "gif") continue;
    const std::string format = container == "mkv" ? "matroska" : container == "ts" ? "mpegts" : container;
    // The sound starts before the picture, and ends after it. A pipe keeps the length out of the header.
    const std::string name = message(variant, '.', container),
                      arguments =
                          message(has_sound ? "-f lavfi -i sine=d=5:r=48000 -itsoffset 0.6" : "", " -i ",
                                  is_variable ? "variable" : "constant", ".nut -vsync passthrough ",
                                  is_variable ? "-enc_time_base 1/100 " : "", codec(),
                                  container == "mp4" && !has_length ? " -movflags empty_moov" : "", " -f ",
                                  format, has_length ? " " : " - > ", name);
    SCOPED_TRACE(arguments);
    ffmpeg(arguments);
    EXPECT_FALSE(warns_of(name));
    const ImageDataset images = read(name);
    EXPECT_EQ(scored(images), from_to(0, kFrames));
    EXPECT_EQ(drawn(images), from_to(0, kFrames - kStretch + 1));
  }
}

TEST_P(Containers, AVideoThatIsCutShortGetsAWarningEachTime) {
  const std::string name = "a." + GetParam();
  make(message(codec(), GetParam() == "mp4" ? " -movflags faststart " : " ", name));
  fs::resize_file(at(name), fs::file_size(at(name)) * 3 / 4 | 1);
  for (int time = 0; time < 2; ++time) {
    const std::string said =
        messages_of([&] { EXPECT_LT(read(name).items.train[0].source->length(), kFrames); });
    EXPECT_NE(said.find("warning: data.path: cut short or damaged"), std::string::npos) << said;
  }
}

TEST_F(Videos, FramesThatShareATimeOrChangeTheirSizeAreAllSeen) {
  make(
      "-vf \"settb=1/1000,setpts='N*2+gt(N,20)*9000'\" -vsync passthrough -enc_time_base 1/1000 -r 5 -c:v "
      "ffv1 a.mkv");
  EXPECT_FALSE(warns_of("a.mkv"));
  EXPECT_EQ(scored(read("a.mkv")), from_to(0, kFrames));
  make(
      "-frames:v 9 -c:v libx264 -crf 10 -pix_fmt yuv420p 1.h264 -vf trim=start_frame=9 -vsync passthrough -s "
      "48x16 "
      "-c:v libx264 -crf 10 -pix_fmt yuv420p 2.h264");
  ffmpeg("-i 'concat:1.h264|2.h264' -c copy b.avi");
  options.format.reading.keeps_shape = true;
  EXPECT_EQ(scored(read("b.avi")), from_to(0, kFrames));
}

TEST_F(Videos, ACopyOfTheCacheServesCopiesOfTheFilesWithoutFfmpeg) {
  write("d/damaged.mp4", "ffconcat version 1.0\nfile ../a.mkv\n");
  make("-c:v ffv1 a.mkv");
  fs::copy(at("a.mkv"), at("d/-i $(touch x); 'a:%d.mkv"));
  options.crop = 0.5;
  EXPECT_EQ(read("d").skipped, 1);
  for (const char* folder : {"d", "cache"}) fs::copy(at(folder), at(message("other ", folder)));
  fs::remove_all(at("cache"));
  const Variable other_cache("HEED_CACHE", at("other cache"));
  {
    const Variable no_programs("PATH", at("nothing"));
    EXPECT_EQ(drawn(read("other d"), {.crop = 0.5}), from_to(0, kFrames - kStretch + 1));
    EXPECT_EQ(scored(read("a.mkv")), from_to(0, kFrames));
    options.format.size = {kStretch, 3, 3};
    EXPECT_TRUE(is_refused([&] { read("a.mkv"); }, {"a.mkv needs ffmpeg"}));
    options.format.size = {kStretch, 1, 1};
  }
  // A damaged entry is made again, and so is that of a file with other content.
  for (const fs::path& entry : fs::directory_iterator(at("other cache")))
    std::fstream(entry).seekp(-2, std::ios::end) << "??";
  EXPECT_EQ(scored(read("a.mkv")), from_to(0, kFrames));
  make("-frames:v 7 -c:v ffv1 a.mkv");
  EXPECT_EQ(scored(read("a.mkv")), from_to(0, 7));
  const Variable unwritable("HEED_CACHE", at("a.mkv"));
  EXPECT_EQ(scored(read("a.mkv")), from_to(0, 7));
}

// The file's size, and the CRC-32 and the Adler-32 that its text is known to have.
TEST_F(Videos, AnEntryHasTheSameNameInEveryBuild) {
  write("a.mp4", "123456789");
  EXPECT_TRUE(is_refused([&] { read("a.mp4"); }, {"cannot be read"}));
  const std::string name = fs::directory_iterator(at("cache"))->path().filename();
  EXPECT_TRUE(name.starts_with("frames-9-cbf43926-91e01de-")) << name;
}

// That is a CRC-32, which every build computes alike.
TEST_F(Videos, ARunStoresTheChecksumThatTheFirstRulesDo) {
  make("-c:v ffv1 a.mkv");
  const uint32_t stored = read("a.mkv").stamps.at(0).checksum;
  options.format.reading.rules = 1;
  EXPECT_EQ(stored, read("a.mkv").stamps.at(0).checksum);
}

TEST_F(Videos, ThoseOfCamcordersAndDiscsAreFoundInAFolder) {
  fs::create_directory(at("d"));
  for (const char* name : {"a.m2ts", "b.VOB", "c.m2v", "d.asf", "e.f4v"}) make(message("-q:v 2 d/", name));
  const ImageDataset images = read("d");
  ASSERT_EQ(images.items.train.size(), 5);
  for (const Item& item : images.items.train) EXPECT_EQ(item.source->length(), kFrames) << item.name();
  options.format.reading.rules = 1;
  EXPECT_TRUE(is_refused([&] { read("d"); }, {"holds no JPEG, PNG or video"}));
}

TEST_F(Videos, OneThatIsTooShortIsRefusedWithTheCause) {
  make("-c:v ffv1 a.mkv");
  options.shares.validation = 0.9;
  EXPECT_TRUE(is_refused([&] { read("a.mkv"); }, {"would keep under 5 frames"}));
  options.format.reading.fps = 0.1;
  EXPECT_TRUE(is_refused([&] { read("a.mkv"); }, {"too short to have a frame at data.fps 0.1"}));
}

TEST_F(Videos, FpsTakesFramesByTheirTimes) {
  make("-c:v ffv1 a.mkv");
  options.format.reading.fps = 12.5;
  EXPECT_EQ(scored(read("a.mkv")), from_to(0, kFrames, 2));
  EXPECT_NEAR(mean_frame_rate(at("a.mkv")).value_or(0), 25, 1e-6);
}

TEST_F(Videos, TheEndOfALoneVideoIsHeldOut) {
  make("-c:v ffv1 a.mkv");
  options.shares = {0, 0.3, 0.1};
  const ImageDataset images = read("a.mkv");
  EXPECT_EQ(drawn(images), from_to(0, 12 - kStretch + 1));
  EXPECT_EQ(scored(images, Split::validation), from_to(12, 19));
  EXPECT_EQ(scored(images, Split::test), from_to(19, 22));
  options.shares.validation = 0.7;
  EXPECT_TRUE(is_refused([&] { read("a.mkv"); }, {"too few to hold out"}));
}

TEST_F(Videos, TheFirstRulesGoByTheStatedRateAndScoreOneStretch) {
  make("-vf \"setpts='(N+gt(N,1))/25/TB'\" -vsync passthrough -c:v ffv1 gap.mkv -c:v ffv1 a.mkv");
  options.format.reading.rules = 1;
  const Numbers repeated = scored(read("gap.mkv"));
  EXPECT_EQ(repeated.size(), kStretch);
  EXPECT_EQ(repeated.back(), kStretch - 2);
  EXPECT_EQ(drawn(read("a.mkv")), from_to(0, kFrames - kStretch + 1));
  EXPECT_FALSE(fs::exists(at("cache")));
}

// A frame of three squares, of which the file says that its pixels are twice as wide as high.
TEST_F(Videos, ACropKeepsTheShapeThatAViewerShows) {
  std::string frame;
  for (int i = 0; i < 24 * 16; ++i) frame += static_cast<char>(50 + i % 24 / 8 * 70);
  write("wide.raw", frame);
  ffmpeg("-f rawvideo -pix_fmt gray -s 24x16 -i wide.raw -vf setsar=2 -c:v ffv1 a.mkv");
  options.format.size = {1, 16, 16};
  options.format.reading.keeps_shape = true;
  const ImageDataset images = read("a.mkv");
  const auto row = Examples(images.items.train, images.format).batch(0, 1)[0].to_vector<uint8_t>();
  for (int x = 3; x < 13; ++x) EXPECT_NEAR(row[x], 120, 1);
}

TEST_F(Videos, RarerImagesAreReadAsTheirPngs) {
  Image image = stripes(2, 1);
  for (uint8_t& sample : image.pixels) sample &= 0xe0;  // for a palette
  write("d/0.png", encode_png(image));
  ffmpeg(
      "-i d/0.png -lossless 1 -pix_fmt bgra d/1.webp d/2.BMP -pix_fmt rgb24 d/3.tif -pix_fmt rgb48 d/4.tiff");
  ffmpeg("-i d/0.png -vf 'split[a][b];[a]palettegen[p];[b][p]paletteuse' d/5.bmp");
  fs::copy(at("d/1.webp"), at("d/6%d.jpg"));
  write("d/7.webp", std::string("RIFF\0\0\0\0WEBP", 12));
  options.format = {.size = {8, 8}, .channels = 3};
  const ImageDataset images = read("d");
  ASSERT_EQ(images.items.train.size(), 7);
  EXPECT_EQ(images.skipped, 1);
  const Tensor all = Examples(images.items.train, images.format).batch(0, 7)[0];
  for (int i = 0; i < 7; ++i) {
    EXPECT_TRUE(std::ranges::equal(all.select(0, i).to_vector<uint8_t>(), image.pixels, [i](int a, int b) {
      return std::abs(a - b) <= (i == 4 ? 1 : 0);
    })) << i;
  }
  const Variable no_programs("PATH", at("nothing"));
  EXPECT_NE(messages_of([&] { read("d"); }).find("TIFF need ffmpeg"), std::string::npos);
}

}  // namespace
}  // namespace heed::test
