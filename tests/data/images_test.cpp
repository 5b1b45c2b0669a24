#include "support/images.h"

#include <png.h>
#include <zlib.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
// It needs <cstdio> first.
#include <jpeglib.h>

#include "data/images/image_dataset.h"
#include "support/corpus.h"
#include "support/devices.h"

namespace heed::test {
namespace {

using Bytes = std::vector<uint8_t>;
using Names = std::vector<std::string>;

std::string jpeg_of(const Image& image, bool progressive = false, char orientation = 0) {
  jpeg_compress_struct jpeg = {};
  jpeg_error_mgr errors = {};
  jpeg.err = jpeg_std_error(&errors);
  jpeg_create_compress(&jpeg);
  uint8_t* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&jpeg, &bytes, &size);
  jpeg.image_height = image.height;
  jpeg.image_width = image.width;
  jpeg.input_components = static_cast<int>(image.channels);
  jpeg.in_color_space = image.channels == 1 ? JCS_GRAYSCALE : image.channels == 3 ? JCS_RGB : JCS_CMYK;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, 100, TRUE);
  if (progressive) jpeg_simple_progression(&jpeg);
  jpeg_start_compress(&jpeg, TRUE);
  const Bytes exif = {'E', 'x', 'i', 'f', 0,    0, 'M', 'M', 0, 42, 0, 0, 0,
                      8,   0,   1,   1,   0x12, 0, 3,   0,   0, 0,  1, 0, static_cast<uint8_t>(orientation),
                      0,   0};
  if (orientation != 0) jpeg_write_marker(&jpeg, JPEG_APP0 + 1, exif.data(), exif.size());
  for (int64_t y = 0; y < image.height; ++y) {
    auto* row = const_cast<uint8_t*>(&image.pixels[y * image.width * image.channels]);
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  std::string result(reinterpret_cast<char*>(bytes), size);
  std::free(bytes);
  return result;
}

// By default one row of two pixels. The palette is red and a transparent black.
std::string png_of(int type, int depth, Bytes samples, int height = 1, int width = 2,
                   int interlace = PNG_INTERLACE_ADAM7, double gamma = 0) {
  std::string result;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto append = [](png_structp to, png_bytep bytes, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(to))->append(reinterpret_cast<char*>(bytes), count);
  };
  png_set_write_fn(png, &result, append, [](png_structp) {});
  png_set_IHDR(png, info, width, height, depth, type, interlace, 0, 0);
  if (gamma > 0) png_set_gAMA(png, info, gamma);
  if (type == PNG_COLOR_TYPE_PALETTE) {
    png_set_PLTE(png, info, std::array{png_color{255, 0, 0}, png_color{}}.data(), 2);
    png_set_tRNS(png, info, Bytes{255, 0}.data(), 2, nullptr);
  }
  png_write_info(png, info);
  std::vector<uint8_t*> rows(height);
  for (int y = 0; y < height; ++y) rows[y] = &samples[y * samples.size() / height];
  png_write_image(png, rows.data());
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  return result;
}

Image plain(const Bytes& colour, int64_t height = 16, int64_t width = 16) {
  Image image = {height, width, std::ssize(colour)};
  for (int64_t i = 0; i < height * width; ++i)
    image.pixels.insert(image.pixels.end(), colour.begin(), colour.end());
  return image;
}

testing::AssertionResult is_near(const Bytes& actual, const Bytes& expected, int tolerance = 2) {
  if (std::ranges::equal(actual, expected, [&](int a, int b) { return std::abs(a - b) <= tolerance; }))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << testing::PrintToString(actual) << " is not "
                                     << testing::PrintToString(expected);
}

Bytes resampled(const Image& image, int64_t height, int64_t width, int64_t channels, const View& view = {}) {
  Bytes out(height * width * channels);
  resample(out, height, width, image, view);
  return out;
}

TEST(Image, EveryKindIsReadAsAViewerShowsIt) {
  const auto pixels = [](const std::string& bytes) { return decode_image("x", bytes).pixels; };
  const Image orange = plain({250, 120, 10});
  EXPECT_TRUE(is_near(pixels(jpeg_of(orange)), orange.pixels));
  EXPECT_TRUE(is_near(pixels(jpeg_of(orange, true)), orange.pixels));
  EXPECT_TRUE(is_near(pixels(jpeg_of(plain({250, 120, 10, 128}))), plain({125, 60, 5}).pixels));
  EXPECT_TRUE(is_near(pixels(jpeg_of(plain({77}))), plain({77}).pixels));
  EXPECT_EQ(decode_image("x", jpeg_of(plain({1, 2, 3}, 64, 96)), 15).width, 24);
  EXPECT_EQ(pixels(encode_png(stripes(2, 1))), stripes(2, 1).pixels);
  EXPECT_EQ(pixels(png_of(PNG_COLOR_TYPE_GRAY, 16, {0x40, 0x40, 0xc0, 0xc0})), (Bytes{0x40, 0xc0}));
  EXPECT_EQ(pixels(png_of(PNG_COLOR_TYPE_GRAY, 1, {0x80})), (Bytes{255, 0}));
  EXPECT_EQ(pixels(png_of(PNG_COLOR_TYPE_PALETTE, 8, {0, 1})), (Bytes{255, 0, 0, 255, 255, 255}));
  EXPECT_EQ(pixels(png_of(PNG_COLOR_TYPE_RGBA, 8, {0, 0, 255, 51, 9, 8, 7, 255})),
            (Bytes{204, 204, 255, 9, 8, 7}));
}

// heed 0.1 read plain files with libpng's simple API, and its runs must see the same pixels.
TEST(Image, EveryPngHasThePixelsOfItsPlainTwin) {
  std::mt19937 random(1);
  for (const int type :
       {PNG_COLOR_TYPE_GRAY, PNG_COLOR_TYPE_GRAY_ALPHA, PNG_COLOR_TYPE_RGB, PNG_COLOR_TYPE_RGBA}) {
    for (const auto& [depth, gamma] : {std::pair(8, 0.0), {8, 1}, {16, 0}, {16, 0.45455}, {16, 1}}) {
      Bytes samples(11 * 13 * 8);
      std::ranges::generate(samples, std::ref(random));
      const std::string twin = png_of(type, depth, samples, 11, 13, PNG_INTERLACE_NONE, gamma);
      png_image png = {.version = PNG_IMAGE_VERSION};
      png_image_begin_read_from_memory(&png, twin.data(), twin.size());
      png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
      png.format &= PNG_FORMAT_FLAG_COLOR | PNG_FORMAT_FLAG_ALPHA;
      Image expected = {11, 13, PNG_IMAGE_PIXEL_CHANNELS(png.format), Bytes(PNG_IMAGE_SIZE(png))};
      ASSERT_NE(png_image_finish_read(&png, nullptr, expected.pixels.data(), 0, nullptr), 0);
      if (expected.channels % 2 == 0) expected = on_white(expected);
      for (const std::string& file : {twin, png_of(type, depth, samples, 11, 13, PNG_INTERLACE_ADAM7, gamma)})
        EXPECT_TRUE(decode_image("x", file).pixels == expected.pixels)
            << type << ' ' << depth << ' ' << gamma;
    }
  }
}

TEST(Image, ExifTurnsItUpright) {
  Image stored = {16, 32, 1};
  for (int i = 0; i < 16 * 32; ++i) stored.pixels.push_back(60 * (i / 256 * 2 + i % 32 / 16));
  const std::vector<Bytes> quarters = {{0, 60, 120, 180}, {60, 0, 180, 120}, {180, 120, 60, 0},
                                       {120, 180, 0, 60}, {0, 120, 60, 180}, {120, 0, 180, 60},
                                       {180, 60, 120, 0}, {60, 180, 0, 120}};
  for (char orientation = 1; orientation <= 8; ++orientation) {
    const auto [height, width, channels, pixels] = decode_image("x", jpeg_of(stored, false, orientation));
    EXPECT_EQ(height, orientation < 5 ? 16 : 32);
    EXPECT_TRUE(is_near({pixels[0], pixels[width - 1], pixels[(height - 1) * width], pixels.back()},
                        quarters[orientation - 1]));
  }
}

TEST(Image, ACutOrGarbledFileIsRefusedOrRead) {
  std::mt19937 random(1);
  const Image image = stripes(2, 1, 16);
  for (const std::string& whole : {jpeg_of(image, false, 6), jpeg_of(image, true), encode_png(image)}) {
    for (size_t size = 0; size < whole.size() - 16; size += 7)
      EXPECT_THROW(decode_image("x", whole.substr(0, size)), Damaged) << size;
    for (int i = 0; i < 200; ++i) {
      std::string garbled = whole;
      garbled[random() % whole.size()] = static_cast<char>(random());
      try {
        const Image read = decode_image("garbled", garbled);
        EXPECT_EQ(read.pixels.size(), read.height * read.width * read.channels);
      } catch (const InputError& error) {
        EXPECT_TRUE(std::string(error.what()).starts_with("garbled"));
      }
    }
  }
}

TEST(Image, ResamplingAveragesMovesAndMirrors) {
  const Image ramp = {1, 4, 1, {0, 40, 80, 120}};
  EXPECT_EQ(resampled(ramp, 1, 4, 1), ramp.pixels);
  EXPECT_EQ(resampled(ramp, 1, 4, 1, {0, 1, 1, -1}), (Bytes{120, 80, 40, 0}));
  EXPECT_EQ(resampled(ramp, 1, 4, 1, {0, 0.25}), (Bytes{40, 80, 120, 120}));
  EXPECT_EQ(resampled(ramp, 1, 8, 1), (Bytes{0, 10, 30, 50, 70, 90, 110, 120}));
  EXPECT_EQ(resampled(ramp, 1, 1, 3), (Bytes{60, 60, 60}));
  EXPECT_EQ(resampled(plain({255, 0, 0}), 1, 1, 1), Bytes{76});
}

class ImageDatasets : public WithDataFiles {
 protected:
  ImageDataset images(const std::string& path, const Shape& size = {1, 1}) {
    options.paths.train = {at(path)};
    options.format.size = size;
    return read_image_dataset(options);
  }

  void grey(const std::string& name, uint8_t value) const { write(name, encode_png(plain({value}, 3, 5))); }

  // Such as "a/1.png:a".
  static Names labelled(const ImageDataset& images, Split split = Split::train) {
    Names names;
    for (const Item& item : images.items[split]) {
      names.push_back(item.name());
      for (const int32_t label : item.labels) names.back() += ':' + images.format.classes[label];
    }
    return names;
  }

  static Bytes pixels(const ImageDataset& images, int64_t count = 1) {
    return Examples(images.items.train, images.format).batch(0, count)[0].to_vector<uint8_t>();
  }

  ImageDatasetOptions options = {.format = {.channels = 1}, .has_classes = true};
};

TEST_F(ImageDatasets, FoldersAreClassesWhateverLiesAmongTheImages) {
  write("d/10/a.JPG", jpeg_of(plain({50, 50, 50}, 9, 40)));
  write("d/10/deep/b.jpeg", jpeg_of(plain({100})));
  grey("d/9/c.JPEG", 150);
  grey("d/9/d.PNG", 200);
  grey("d/preview.png", 0);
  write("d/9/cut.jpg", jpeg_of(stripes(0, 0, 32)).substr(0, 700));
  for (const char* name : {".DS_Store", "9/Thumbs.db", "9/._c.jpg", "README"})
    write(std::string("d/") + name, "x");
  grey("v/10/e.png", 0);
  options.paths.validation = {at("v")};
  ImageDataset read;
  const std::string said = messages_of([&] { read = images("d"); });
  EXPECT_EQ(read.format.classes, (Names{"9", "10"}));
  EXPECT_EQ(labelled(read), (Names{"10/a.JPG:10", "10/deep/b.jpeg:10", "9/c.JPEG:9", "9/d.PNG:9"}));
  EXPECT_EQ(labelled(read, Split::validation), Names{"10/e.png:10"});
  EXPECT_TRUE(is_near(pixels(read, 5), {50, 100, 150, 200, 0}));
  EXPECT_EQ(read.skipped, 1);
  for (const char* word : {"cut.jpg", "skipped 1 of", "preview.png", "README"})
    EXPECT_NE(said.find(word), std::string::npos) << said;
  EXPECT_EQ(said.find("Thumbs"), std::string::npos);

  grey("v/11/f.png", 0);
  EXPECT_TRUE(is_refused([&] { images("d"); }, {"11/f.png", "'11'"}));
  options.paths.validation = {};
  EXPECT_TRUE(is_refused([&] { images("d/9"); }, {"the classes [9], but"}));
  grey("s/train/a/1.png", 0);
  grey("s/test/a/1.png", 0);
  EXPECT_TRUE(is_refused([&] { images("s"); }, {"splits"}));
}

TEST_F(ImageDatasets, AHeldOutFileIsNotTrainedOnWhateverLeadsToIt) {
  for (const char* name : {"d/a/1.png", "d/a/2.png", "d/b/3.png", "d/b/4.png"}) grey(name, 0);
  std::filesystem::create_directories(at("v/a"));
  std::filesystem::create_symlink("../../d/a/2.png", at("v/a/link.png"));
  options.paths.validation = {at("v")};
  options.paths.test = {at("d/b/4.png")};
  EXPECT_EQ(labelled(images("d")), (Names{"a/1.png:a", "b/3.png:b"}));
}

TEST_F(ImageDatasets, AHugeHeaderIsRefused) {
  options.has_classes = false;
  std::string png = encode_png(plain({0})), jpeg = jpeg_of(plain({0}));
  write("p/a.png", png);
  write("p/huge.png", png.replace(16, 8, std::string("\0\x01\x86\xa0\0\x01\x86\xa0", 8)));
  write("huge.jpg", jpeg.replace(jpeg.find("\xff\xc0") + 5, 4, "\xff\xff\xff\xff"));
  EXPECT_TRUE(is_refused([&] { images("p"); }, {"huge.png", "100000 × 100000"}));
  EXPECT_TRUE(is_refused([&] { images("huge.jpg"); }, {"65535 × 65535"}));
  write("huge.npy", npy(Bytes{1}, "|u1", "(1, 100000, 100000)"));
  EXPECT_TRUE(is_refused([&] { images("huge.npy"); }, {"too few", "100000"}));
  const std::string header = npy(Bytes{1}, "|u1", "(1, 12000, 12000)");
  write("huge.npy", header);
  std::filesystem::resize_file(at("huge.npy"), header.size() - 1 + 144'000'000);
  EXPECT_TRUE(is_refused([&] { images("huge.npy"); }, {"at most 134217728 numbers"}));
  write("huge.npy", npy(Bytes{1}, "|u1", "(1, 1, 1, 1, 1, 1, 1, 1, 1)"));
  EXPECT_TRUE(is_refused([&] { images("huge.npy"); }, {"9 axes"}));
}

TEST_F(ImageDatasets, EachEpochDrawsEveryExampleOnceAndReplacesADamagedOne) {
  for (uint8_t i = 0; i < 25; ++i) grey(message("d/", i % 5 == 0 ? "a/" : "b/", +i, ".png"), i);
  options.shares.validation = 0.2;
  const ImageDataset read = images("d");
  EXPECT_EQ(read.items.validation.size(), 5);
  EXPECT_EQ(std::ranges::count(read.items.validation, Labels{0}, &Item::labels), 1);
  const Examples examples(read.items.train, read.format);
  const Batch batch = examples.batch(0, 1);
  const auto epoch = [&](int64_t number) {
    Bytes drawn;
    for (int64_t i = 20 * number; i < 20 * (number + 1); ++i) {
      examples.draw({7, i / 3, i % 3, 3},
                    {batch[0].select(0, 0), batch[1].select(0, 0), batch[2].select(0, 0)});
      drawn.push_back(*batch[0].data<uint8_t>());
    }
    return drawn;
  };
  const Bytes all = pixels(read, 20);
  EXPECT_TRUE(std::ranges::is_permutation(epoch(1), all));
  EXPECT_NE(epoch(0), epoch(1));
  EXPECT_EQ(epoch(1), epoch(1));

  write("d/" + read.items.train[0].name(), "");
  EXPECT_NE(messages_of([&] {
              EXPECT_EQ(std::ranges::count(epoch(1), all[0]), 0);
            }).find(read.items.train[0].name()),
            std::string::npos);
  EXPECT_EQ(examples.batch(0, 2)[1].to_vector<float>(), (std::vector<float>{0, 1}));
}

TEST_F(ImageDatasets, AugmentationReachesEveryShiftAndTreatsFramesAlike) {
  for (const char* name : {"d/clip/1.png", "d/clip/2.png"}) write(name, encode_png({1, 3, 1, {10, 20, 30}}));
  options.has_classes = false;
  const ImageDataset read = images("d", {2, 1, 3});
  const Examples examples(read.items.train, read.format, {.shift = 1, .flip = true});
  const Batch batch = examples.batch(0, 1);
  std::set<Bytes> seen;
  for (int64_t step = 0; step < 100; ++step) {
    examples.draw({0, step, 0, 1}, {batch[0].select(0, 0), batch[1].select(0, 0)});
    seen.insert(batch[0].select(1, 0).to_vector<uint8_t>());
    EXPECT_EQ(batch[0].select(1, 0).to_vector<uint8_t>(), batch[0].select(1, 1).to_vector<uint8_t>());
  }
  EXPECT_EQ(seen, (std::set<Bytes>{
                      {10, 20, 30}, {10, 10, 20}, {20, 30, 30}, {30, 20, 10}, {20, 10, 10}, {30, 30, 20}}));
}

TEST_F(ImageDatasets, FramesAreInNumericOrderAndAShortClipIsPadded) {
  for (const uint8_t i : {1, 2, 10}) grey(message("d/a/clip/", +i, ".png"), i);
  grey("d/b/still.png", 99);
  const ImageDataset read = images("d", {4, 1, 1});
  EXPECT_EQ(labelled(read), (Names{"a/clip:a", "b/still.png:b"}));
  EXPECT_EQ(pixels(read, 2), (Bytes{1, 2, 10, 10, 99, 99, 99, 99}));
  EXPECT_EQ(Examples(read.items.train, read.format).batch(0, 2)[1].to_vector<float>(),
            (std::vector<float>{1, 1, 1, 0, 1, 0, 0, 0}));
  EXPECT_EQ(read_frames(*read.items.train[0].source, 0, {2, 1, 1, 1, 0.99}), (Bytes{2, 10}));
}

TEST_F(ImageDatasets, ACropKeepsTheShapeAndTrainingMovesIt) {
  options.has_classes = false;
  options.format.reading.keeps_shape = true;
  for (const Shape& size : {Shape{1, 2}, Shape{2, 1}}) {
    write("a.png", encode_png({size[0] == 1 ? 1 : 4, size[1] == 1 ? 1 : 4, 1, {10, 20, 30, 40}}));
    const ImageDataset read = images("a.png", size);
    EXPECT_EQ(pixels(read), (Bytes{20, 30}));
    const Examples examples(read.items.train, read.format, {.flip = size[0] == 1});
    const Example example = example_in(examples.batch(0, 1), 0);
    std::set<Bytes> seen, expected = {{10, 20}, {20, 30}, {30, 40}};
    if (size[0] == 1) expected.insert({{20, 10}, {30, 20}, {40, 30}});
    for (int64_t step = 0; step < 100; ++step) {
      examples.draw({0, step, 0, 1}, example);
      seen.insert(example[0].to_vector<uint8_t>());
    }
    EXPECT_EQ(seen, expected);
  }
}

TEST_F(ImageDatasets, EveryStretchOfAnArraysClipIsScoredInAnyLayout) {
  // Two clips of five frames of 1 × 5 × 3, in which channel c of frame t is 100 n + 10 t + c.
  options.format.channels = 3;
  write("y.npy", npy(Bytes{0, 1}, "|u1", "(2,)"));
  for (const auto& [shape, frame_step, channel_step] :
       {std::tuple("(2, 5, 1, 5, 3)", 15, 1), {"(2, 5, 3, 1, 5)", 15, 5}, {"(2, 3, 5, 1, 5)", 5, 25}}) {
    Bytes values(2 * 75);
    for (int i = 0; i < 150; ++i) values[i] = i / 75 * 100 + i / frame_step % 5 * 10 + i / channel_step % 3;
    write("x.npy", npy(values, "|u1", shape));
    const ImageDataset read = images("x.npy", {3, 1, 1});
    const std::vector<Item> stretches = stretches_of(read.items.train, read.format);
    Bytes expected;  // A classifier's last stretch is whole.
    for (const int first : {0, 20, 100, 120}) {
      for (int i = 0; i < 9; ++i) expected.push_back(first + i / 3 * 10 + i % 3);
    }
    EXPECT_EQ(Examples(stretches, read.format).batch(0, std::ssize(stretches))[0].to_vector<uint8_t>(),
              expected)
        << shape;
  }
}

TEST_F(ImageDatasets, TheRangeOfTheTrainingArraysHoldsForAllOthers) {
  options.has_classes = false;
  const auto floats = [&](const std::string& name, const std::vector<float>& two) {
    write(name, npy(two, "<f4", "(1, 1, 2)"));
  };
  floats("a1.npy", {0, 1});
  floats("a2.npy", {-1, 1});
  floats("large.npy", {0, 200});
  write("bytes.npy", npy(Bytes{0, 200}, "|u1", "(1, 1, 2)"));
  const ImageDataset trained = images("a*.npy", {1, 2});
  EXPECT_EQ(pixels(trained, 2), (Bytes{128, 255, 0, 255}));
  options.format.reading.rules = 1;
  EXPECT_EQ(pixels(images("a*.npy", {1, 2}), 2), (Bytes{0, 255, 0, 255}));

  options.format = trained.format;
  options.is_trained = true;
  EXPECT_EQ(pixels(images("a1.npy", {1, 2})), (Bytes{128, 255}));
  EXPECT_TRUE(is_refused([&] { images("large.npy", {1, 2}); }, {"up to 200", "data.range"}));
  options.format.reading.range = {0, 200};
  EXPECT_EQ(pixels(images("large.npy", {1, 2})), (Bytes{0, 255}));
  EXPECT_EQ(pixels(images("bytes.npy", {1, 2})), (Bytes{0, 200}));
}

TEST_F(ImageDatasets, ARangeThatIsNotPlainGetsAMessageUntilItIsGiven) {
  options.has_classes = false;
  write("12.png", png_of(PNG_COLOR_TYPE_GRAY_ALPHA, 16, {0x03, 0x33, 0xff, 0xff, 0x0f, 0xff, 0xff, 0xff}));
  write("14.npy", npy(std::vector<uint16_t>{3277, 16383}, "<u2", "(1, 1, 2)"));
  write("5.npy", npy(std::vector<float>{1, 5}, "<f4", "(1, 1, 2)"));
  write("15.npy", npy(Bytes{3, 15}, "|u1", "(1, 1, 2)"));
  for (const auto& [file, white] :
       {std::pair("12.png", 4095.0), {"14.npy", 16383}, {"5.npy", 5}, {"15.npy", 15}}) {
    const auto read = [this, name = file] { return images(name, {1, 2}); };
    options.format.reading.range = std::nullopt;
    EXPECT_NE(messages_of(read).find("data.range"), std::string::npos) << file;
    options.format.reading.range = {0, white};
    EXPECT_EQ(messages_of(read), "");
    EXPECT_EQ(pixels(read()), (Bytes{51, 255})) << file;
    options.format.reading.range = {0, white / 2};
    EXPECT_NE(messages_of(read).find("clipped"), std::string::npos) << file;
  }
}

TEST_F(ImageDatasets, SmallClassesDoNotChangeWhatTheOthersHoldOut) {
  const auto held_out = [&](const std::vector<int>& sizes) {
    Bytes labels;
    for (size_t i = 0; i < sizes.size(); ++i) labels.insert(labels.end(), sizes[i], i);
    write("x.npy", npy(labels, "|u1", message('(', labels.size(), ", 1)")));
    write("y.npy", npy(labels, "|u1", message('(', labels.size(), ",)")));
    std::vector<int> counts(sizes.size());
    const ImageDataset read = images("x.npy", {});
    for (const Item& item : read.items.validation) ++counts[item.labels[0]];
    return counts;
  };
  std::mt19937 random(1);
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<int> sizes = {1, 1, 1, 10};
    for (int i = 0; i < 12; ++i) sizes.push_back(1 + static_cast<int>(random() % (i % 4 == 3 ? 20 : 2)));
    const double share = options.shares.validation = 0.1 * (1 + trial % 8);
    for (size_t i = 0; const int count : held_out(sizes)) {
      EXPECT_LT(std::abs(count - share * sizes[i]), 1 - 1e-9) << trial << ' ' << i;
      EXPECT_LT(count, sizes[i++]);
    }
  }
  std::vector<int> sizes(12, 1);
  sizes.insert(sizes.end(), {10, 10});
  options.shares.validation = 0.3;
  EXPECT_EQ(held_out(sizes)[12], 3);
  EXPECT_EQ(held_out(sizes)[13], 3);
  options.format.reading.rules = 1;
  EXPECT_EQ(held_out(sizes)[12], 7);
}

TEST(ClassNames, SeveralInOneGetAWarning) {
  const auto warns = [](const Names& names) { return !messages_of([&] { warn_of_joined(names); }).empty(); };
  EXPECT_TRUE(warns({"a|b", "c"}));
  EXPECT_TRUE(warns({"cat", "dog", "cat dog"}));
  EXPECT_TRUE(warns({"1", "2", "1,2"}));
  EXPECT_TRUE(warns({"clear primary", "clear primary water", "cloudy"}));
  EXPECT_TRUE(warns({"a b", "a c", "a d", "b c", "b d"}));
  EXPECT_FALSE(warns({"tiger", "tiger shark", "great white shark", "hot dog", "dog", "T-shirt/top"}));
  EXPECT_FALSE(warns({"class 1", "class 2", "class 3"}));
}

TEST_F(ImageDatasets, ArraysGiveTheSameImagesHoweverTheyWereSaved) {
  options.has_classes = false;
  options.format.channels = 3;
  Bytes bytes(2 * 2 * 5 * 3), channels_first(bytes.size()), fortran(bytes.size());
  std::iota(bytes.begin(), bytes.end(), 190);
  std::vector<float> shares;
  std::vector<uint16_t> swapped;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const size_t n = i / 30, y = i / 15 % 2, x = i / 3 % 5, c = i % 3;
    channels_first[n * 30 + c * 10 + y * 5 + x] = fortran[n + 2 * y + 4 * x + 20 * c] = bytes[i];
    shares.push_back(static_cast<float>(bytes[i]) / 255);
    swapped.push_back(bytes[i] << 8);
  }
  const std::string shape = "(2, 2, 5, 3)";
  for (const std::string& file :
       {npy(bytes, "|u1", shape), npy(channels_first, "|u1", "(2, 3, 2, 5)"),
        npy(fortran, "|u1", shape, "True"), npy(shares, "<f4", shape), npy(swapped, ">i2", shape)}) {
    write("x.npy", file);
    EXPECT_EQ(pixels(images("x.npy", {}), 2), bytes) << file.substr(10, 70);
  }
  write("x.npy", npy(std::vector<float>{-3, 3}, "<f4", "(1, 1, 2)"));
  EXPECT_TRUE(is_refused([&] { images("x.npy"); }, {"from -3 to 3", "data.range"}));
  write("x.npy", npy(bytes, "<U1", "(15,)"));
  EXPECT_TRUE(is_refused([&] { images("x.npy"); }, {"holds text"}));
}

TEST_F(ImageDatasets, IdxFindsItsLabelsAndSequencesAreStandardised) {
  const Bytes file = {0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2, 'a', 'b', 'c', 'd'};
  gzFile packed = gzopen(at("t-images-idx3-ubyte.gz").c_str(), "wb");
  gzwrite(packed, file.data(), file.size());
  gzclose(packed);
  EXPECT_TRUE(is_refused([&] { images("t-images-idx3-ubyte.gz"); }, {"data.labels"}));
  write("t-labels-idx1-ubyte.gz", std::string("\0\0\x08\x01\0\0\0\x02\x07\x03", 10));
  const ImageDataset idx = images("t-images-idx3-ubyte.gz", {});
  EXPECT_EQ(idx.format.size, (Shape{1, 2}));
  EXPECT_EQ(idx.items.train[0].labels, Labels{1});
  EXPECT_EQ(pixels(idx, 2), (Bytes{'a', 'b', 'c', 'd'}));

  write("x.npy", npy(std::vector<double>{1e6, 5, 3e6, 5}, "<f8", "(2, 1, 2)"));
  write("y.npy", npy(Bytes{1, 0, 1, 0, 1, 0}, "|b1", "(2, 3)"));
  const ImageDataset sequences = images("x.npy", {});
  EXPECT_EQ(labelled(sequences), (Names{"x.npy#0:0:2", "x.npy#1:1"}));
  EXPECT_EQ(Examples(sequences.items.train, sequences.format).batch(0, 2)[0].to_vector<float>(),
            (std::vector<float>{-1, 0, 1, 0}));
  options.labels.train = at("y.txt");
  for (const char* text : {"3\n4", "3.0e+00\r\n4.0e+00\r\n\r\n", ",label\n0,3\n1,4\n"}) {
    write("y.txt", text);
    EXPECT_EQ(labelled(images("x.npy", {})), (Names{"x.npy#0:3", "x.npy#1:4"})) << text;
  }
  write("y.txt", "3\n4\n3\n");
  EXPECT_TRUE(is_refused([&] { images("x.npy", {}); }, {"3 examples", "has 2"}));
}

TEST_F(ImageDatasets, ALabelsFileNamesEachImagesClasses) {
  grey("d/a.png", 0);
  grey("d/b.png", 0);
  options.labels.train = at("labels.csv");
  for (const char* text :
       {"a.png,cat,dog\nb.png,dog\nc.png,eel", "My pets\n,Label,file\n0,cat; dog,a.png\n1,dog,b.png",
        "\xef\xbb\xbf"
        "file;cat;dog\r\nb;0;1\r\na;1;1\r\n",
        "d\\a.png\t\"cat\"\t dog\t\nd\\b.png\tdog\n"}) {
    write("labels.csv", text);
    EXPECT_EQ(labelled(images("d")), (Names{"a.png:cat:dog", "b.png:dog"})) << text;
  }
  write("labels.csv", "file,split,label\na.png,x,cat\nb.png,x,dog");
  EXPECT_EQ(labelled(images("d")), (Names{"a.png:cat", "b.png:dog"}));
  for (const auto& [text, word] : {std::pair("a.png,cat", "no line for b.png"),
                                   {"a,cat\nb,dog\na,eel", "disagree"},
                                   {"file,kind,age\na,cat,1\nb,dog,2", "'label'"},
                                   {"file,cat,dog\na,0,1\nb,n/a,0", "holds 'n/a'"}}) {
    write("labels.csv", text);
    EXPECT_TRUE(is_refused([&] { images("d"); }, {word}));
  }
}

TEST_F(ImageDatasets, AnImageDoesNotTakeTheLineOfItsNamesakeInAnotherFolder) {
  for (const char* name : {"d/x/1.png", "d/x/2.png", "d/y/1.png"}) grey(name, 0);
  options.labels.train = write("labels.csv", "x/1.png,cat\nx/2.png,dog");
  EXPECT_TRUE(is_refused([&] { images("d"); }, {"no line for y/1.png"}));
  write("labels.csv", "x/1.png,cat\nold/2.png,dog\ny/1.png,dog");
  EXPECT_EQ(labelled(images("d")), (Names{"x/1.png:cat", "x/2.png:dog", "y/1.png:dog"}));
}

TEST_F(ImageDatasets, ALabelsFileMayHoldVeryDeepPaths) {
  grey("d/a.png", 0);
  grey("d/b.png", 0);
  const std::string folders(1 << 20, '/');
  options.labels.train = write("labels.csv", message(folders, "a.png,cat\n", folders, "b.png,dog"));
  EXPECT_EQ(labelled(images("d")), (Names{"a.png:cat", "b.png:dog"}));
}

TEST_F(ImageDatasets, ALongClassNameIsNotReadAgainForEachRow) {
  constexpr int64_t kRows = 100'000;
  std::string text = std::string(1 << 20, 'a') + ",b\n";
  for (int64_t row = 0; row < kRows; ++row) text += "0,1\n";
  ClassNames classes;
  EXPECT_EQ(labels_of_rows(write("y.csv", text), kRows, classes).back(), Labels{1});
}

TEST_F(ImageDatasets, ANameIsFoundInAnySpellingAndAlikeClassesGetAWarning) {
  grey("d/e\u0301.png", 0);
  grey("d/\u00fc.png", 0);
  options.labels.train = at("labels.csv");
  for (const char* text : {"x,\u00e9.png\ny,u\u0308.png", "\xe9.png,x\n\xfc.png,y"}) {
    write("labels.csv", text);
    EXPECT_EQ(labelled(images("d")), (Names{"e\u0301.png:x", "\u00fc.png:y"})) << text;
  }
  for (const char* other : {"CAF\u00c9", "cafe\u0301", "caf\u00e9.", "cafe"}) {
    write("labels.csv", message("\u00e9,caf\u00e9\n\u00fc,", other));
    EXPECT_EQ(messages_of([&] { images("d"); }).find("nearly the same") == std::string::npos,
              other == std::string("cafe"))
        << other;
  }
}

TEST_F(ImageDatasets, RefusesMoreExamplesThanTheMemoryCanList) {
  const std::string header = npy(Bytes{}, "|u1", "(100000000000, 1, 1)");
  write("x.npy", header);
  std::filesystem::resize_file(at("x.npy"), header.size() + 100'000'000'000);
  EXPECT_TRUE(is_refused([&] { images("x.npy"); }, {"100000000000 examples", "free memory"}));
}

}  // namespace
}  // namespace heed::test
