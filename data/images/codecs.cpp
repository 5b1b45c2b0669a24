#include <png.h>

#include <array>
#include <cmath>
#include <csetjmp>
#include <cstdio>
// These two need <cstdio> first.
#include <jerror.h>
#include <jpeglib.h>

#include "data/images/image.h"

namespace heed {
namespace {

constexpr int64_t kMostPixels = int64_t{1} << 27;

[[noreturn]] void damaged(const std::string& name, std::string_view fault) {
  throw Damaged(message(name, " cannot be read: ", fault));
}

void check_size(const std::string& name, int64_t height, int64_t width) {
  require(height * width <= kMostPixels, name, " claims ", width, " × ", height, " pixels, and the limit is ",
          kMostPixels, " in all; shrink or remove it");
}

// Bytes past the end count as 0.
uint32_t number_at(std::string_view bytes, size_t at, size_t length, bool big_endian = true) {
  uint32_t number = 0;
  for (size_t i = 0; i < length && at + length <= bytes.size(); ++i)
    number = number << 8 | static_cast<uint8_t>(bytes[at + (big_endian ? i : length - 1 - i)]);
  return number;
}

// EXIF's orientation, from 1 to 8, is an entry in the first directory of a TIFF structure.
uint32_t orientation_in(std::string_view tiff) {
  constexpr uint32_t kOrientationTag = 0x112, kEntryBytes = 12;
  const auto number = [&](size_t at, size_t length) {
    return number_at(tiff, at, length, tiff.starts_with("MM"));
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) == kOrientationTag) return number(entry + 8, 2);
  }
  return 1;
}

Image upright(Image stored, uint32_t orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool swaps_axes = orientation >= 5;
  const bool reverses_columns = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool reverses_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image shown = {swaps_axes ? stored.width : stored.height, swaps_axes ? stored.height : stored.width,
                 stored.channels, std::vector<uint8_t>(stored.pixels.size())};
  uint8_t* out = shown.pixels.data();
  for (int64_t y = 0; y < shown.height; ++y) {
    for (int64_t x = 0; x < shown.width; ++x) {
      int64_t row = swaps_axes ? x : y, column = swaps_axes ? y : x;
      if (reverses_rows) row = stored.height - 1 - row;
      if (reverses_columns) column = stored.width - 1 - column;
      for (int64_t c = 0; c < stored.channels; ++c)
        *out++ = stored.pixels[(row * stored.width + column) * stored.channels + c];
    }
  }
  return shown;
}

// libjpeg reports a fault by a long jump, so all that needs destroying lives here and not in read().
class JpegReader {
 public:
  JpegReader() = default;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  Image read(const std::string& name, std::string_view bytes, int64_t least_side) {
    jpeg_.client_data = this;
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = leave;
    errors_.emit_message = on_message;
    if (setjmp(escape_) != 0) {
      check_size(name, jpeg_.image_height, jpeg_.image_width);
      damaged(name, fault_.data());
    }
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg_, TRUE);
    check_size(name, jpeg_.image_height, jpeg_.image_width);
    const int64_t side = std::min(jpeg_.image_height, jpeg_.image_width);
    while (least_side > 0 && jpeg_.scale_denom < 8 && side / (2 * jpeg_.scale_denom) >= least_side)
      jpeg_.scale_denom *= 2;

    jpeg_start_decompress(&jpeg_);
    image_ = {jpeg_.output_height, jpeg_.output_width, jpeg_.output_components};
    image_.pixels.resize(image_.height * image_.width * image_.channels);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      uint8_t* row = &image_.pixels[jpeg_.output_scanline * image_.width * image_.channels];
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
    if (jpeg_.out_color_space == JCS_CMYK) cmyk_to_rgb();
    if (image_.channels != 1 && image_.channels != 3) damaged(name, "its colour space is unknown");
    return upright(std::move(image_), orientation());
  }

 private:
  [[noreturn]] static void leave(j_common_ptr jpeg) {
    auto& self = *static_cast<JpegReader*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, self.fault_.data());
    std::longjmp(self.escape_, 1);
  }

  // For these, libjpeg would only warn, and make up grey pixels.
  static void on_message(j_common_ptr jpeg, int /*level*/) {
    if (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER) leave(jpeg);
  }

  // Each scan of a progressive file may cost a pass over all its pixels.
  static void limit_scans(j_common_ptr jpeg) {
    constexpr int kMostScans = 100;
    if (static_cast<JpegReader*>(jpeg->client_data)->jpeg_.input_scan_number > kMostScans)
      ERREXIT(jpeg, JERR_NOTIMPL);
  }

  // From CMYK to RGB. Adobe's programs store the inks inverted.
  void cmyk_to_rgb() {
    std::vector<uint8_t>& pixels = image_.pixels;
    const int inverted = jpeg_.saw_Adobe_marker != 0 ? 0 : 255;
    const size_t count = pixels.size() / 4;
    for (size_t i = 0; i < count; ++i) {
      const int key = pixels[4 * i + 3] ^ inverted;
      for (size_t c = 0; c < 3; ++c) pixels[3 * i + c] = ((pixels[4 * i + c] ^ inverted) * key + 127) / 255;
    }
    pixels.resize(3 * count);
    image_.channels = 3;
  }

  uint32_t orientation() const {
    constexpr std::string_view kExif("Exif\0\0", 6);
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (content.starts_with(kExif)) return orientation_in(content.substr(kExif.size()));
    }
    return 1;
  }

  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {.progress_monitor = limit_scans};
  std::jmp_buf escape_ = {};
  std::array<char, JMSG_LENGTH_MAX> fault_ = {};
  Image image_;
};

uint32_t png_orientation(std::string_view bytes) {
  constexpr size_t kSignature = 8, kAroundChunk = 12;
  for (size_t at = kSignature; at + kAroundChunk <= bytes.size();
       at += kAroundChunk + number_at(bytes, at, 4)) {
    if (bytes.substr(at + 4, 4) == "eXIf")
      return orientation_in(bytes.substr(at + 8, number_at(bytes, at, 4)));
  }
  return 1;
}

// libpng's simple API misreads an interlaced file of 16 bits, and cannot give such a file's own numbers. As
// in JpegReader, all that needs destroying lives outside read().
class PngReader {
 public:
  PngReader() = default;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  Image read(const std::string& name, std::string_view bytes, WideSamples& wide) {
    if (number_at(bytes, 12, 4) == number_at("IHDR", 0, 4))
      check_size(name, number_at(bytes, 20, 4) & INT32_MAX, number_at(bytes, 16, 4) & INT32_MAX);
    if (info_ == nullptr) throw OutOfMemory("out of memory for libpng");
    if (setjmp(png_jmpbuf(png_)) != 0) damaged(name, fault_);
    unread_ = bytes;
    png_set_read_fn(png_, this, take);
    png_set_benign_errors(png_, 1);
    png_read_info(png_, info_);
    image_ = {png_get_image_height(png_, info_), png_get_image_width(png_, info_)};
    check_size(name, image_.height, image_.width);
    // A file that states an unusual gamma says itself how bright it is.
    double gamma = 0;
    const bool is_corrected =
        !wide.range && png_get_gAMA(png_, info_, &gamma) != 0 && std::abs(2.2 * gamma - 1) > 0.05;
    const int64_t sample_bytes = png_get_bit_depth(png_, info_) == 16 && !is_corrected ? 2 : 1;
    png_set_expand(png_);
    if (sample_bytes == 1) {
      png_set_alpha_mode(png_, PNG_ALPHA_PNG, PNG_DEFAULT_sRGB);
      png_set_scale_16(png_);
    }
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    image_.channels = png_get_channels(png_, info_);
    const int64_t row_bytes = image_.width * image_.channels * sample_bytes;
    image_.pixels.resize(image_.height * row_bytes);
    for (int64_t row = 0; row < passes * image_.height; ++row)
      png_read_row(png_, &image_.pixels[row % image_.height * row_bytes], nullptr);
    if (sample_bytes == 2) reduce_to_8_bits(wide);
    return upright(image_.channels % 2 == 0 ? on_white(image_) : std::move(image_), png_orientation(bytes));
  }

 private:
  [[noreturn]] static void leave(png_structp png, const char* fault) {
    static_cast<PngReader*>(png_get_error_ptr(png))->fault_ = fault;
    png_longjmp(png, 1);
  }

  static void take(png_structp png, png_bytep out, size_t count) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, "it is cut short");
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(out), count));
  }

  void reduce_to_8_bits(WideSamples& wide) {
    constexpr PixelRange kWhole = {0, 65535};
    std::vector<uint8_t>& pixels = image_.pixels;
    const int64_t count = std::ssize(pixels) / 2, channels = image_.channels;
    int highest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int sample = pixels[2 * i] << 8 | pixels[2 * i + 1];
      const bool is_opacity = channels % 2 == 0 && i % channels == channels - 1;
      if (!is_opacity) highest = std::max(highest, sample);
      pixels[i] = (is_opacity ? kWhole : wide.range.value_or(kWhole)).byte_of(sample);
    }
    pixels.resize(count);
    wide.highest = highest;
  }

  std::string fault_;
  png_structp png_ =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, this, leave, [](png_structp, const char*) {});
  png_infop info_ = png_create_info_struct(png_);
  std::string_view unread_;
  Image image_;
};

}  // namespace

Image decode_image(const std::string& name, std::string_view bytes, int64_t least_side, WideSamples* wide) {
  WideSamples unasked;
  if (bytes.starts_with("\xff\xd8")) return JpegReader().read(name, bytes, least_side);
  if (bytes.starts_with("\x89PNG")) return PngReader().read(name, bytes, wide != nullptr ? *wide : unasked);
  damaged(name, bytes.empty() ? "it is empty" : "it is neither a JPEG nor a PNG");
}

std::string encode_png(const Image& image) {
  png_image png = {.version = PNG_IMAGE_VERSION,
                   .width = static_cast<uint32_t>(image.width),
                   .height = static_cast<uint32_t>(image.height),
                   .format = image.channels == 1   ? PNG_FORMAT_GRAY
                             : image.channels == 4 ? PNG_FORMAT_RGBA
                                                   : PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&png, bytes.data(), &size, 0, image.pixels.data(), 0, nullptr) == 0)
    throw Error(message("cannot make a PNG: ", png.message));
  bytes.resize(size);
  return bytes;
}

}  // namespace heed
