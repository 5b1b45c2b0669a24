#include "data/images/image_dataset.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "core/device.h"
#include "core/parallel.h"
#include "core/text.h"
#include "data/files/output_file.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Kind = Source::Kind;
using Sources = std::vector<Source>;

constexpr int64_t kDefaultSide = 64, kDefaultFrames = 9;
constexpr int64_t kMostExampleBytes = int64_t{1} << 30;

uint32_t checksum_with(uint32_t so_far, int64_t number) {
  return checksum({reinterpret_cast<const char*>(&number), sizeof(number)}, so_far);
}

// A held-out file is not trained on, and a file that two paths lead to is read once.
void drop_repeats(BySplit<Sources>& found, const ImageDatasetOptions& options) {
  if (options.paths.train.size() == 1 && found.validation.empty() && found.test.empty()) return;
  leave_out_held_out(found, [](const Source& source) { return source.files[0]; });
  for (const Split split : kSplits) {
    std::unordered_set<std::string> seen;
    std::erase_if(found[split], [&](const Source& source) { return !seen.insert(source.files[0]).second; });
  }
}

void settle_size(ExampleFormat& format, Sources& sources, bool takes_sequences) {
  Source& first = sources[0];
  if (first.array) {
    const Shape& shape = first.array->shape();
    if (takes_sequences && !first.array->is_idx() && format.size.size() <= 1 && shape.size() >= 2 &&
        shape.size() <= 3) {
      if (format.size.empty()) format.size = {shape[1]};
      format.channels = shape.size() == 3 ? shape[2] : 1;
      return;
    }
  }
  const auto [frames, height, width, channels] =
      first.array ? layout_of(*first.array).sizes : std::array<int64_t, 4>{1, kDefaultSide, kDefaultSide, 3};
  if (format.channels == 0) format.channels = channels < 3 ? 1 : 3;
  if (format.size.size() == 1) format.size = {format.size[0], format.size[0]};
  if (!format.size.empty()) return;
  format.size = {height, width};
  const bool mostly_videos =
      2 * std::ranges::count(sources, Kind::video, &Source::kind) > std::ssize(sources);
  if (frames > 1 || mostly_videos)
    format.size.insert(format.size.begin(), frames > 1 ? frames : kDefaultFrames);
}

// Refuses or leaves out what cannot be brought to the format.
void check_format(Sources& sources, const ExampleFormat& format, const std::string& key) {
  constexpr int64_t kKeptVideoBytes = int64_t{1} << 30;
  const int64_t video_count = std::ranges::count(sources, Kind::video, &Source::kind);
  const ReadOptions& reading = format.reading;
  const bool seeks = reading.rules == 1 && !reading.fps && !reading.keeps_shape && !reading.range;
  Tally videos, longer;
  for (Source& source : sources) {
    const std::string& path = source.files[0];
    if (format.is_sequence()) {
      require(source.array != nullptr, path, " is no array, but the model takes sequences");
      const Shape& shape = source.array->shape();
      require(shape.size() >= 2 && shape[1] == format.size[0] &&
                  count_of(shape) == shape[0] * shape[1] * format.channels,
              path, " has the shape ", shape, ", but sequences must be [examples, ", format.size[0], ", ",
              format.channels, "]; for grey images, set data.size to [height, width]");
      continue;
    }
    if (source.array) source.layout = layout_of(*source.array);
    if (source.kind == Kind::video && seeks)
      source.seeking_video = std::make_shared<SeekingVideo>(path, kKeptVideoBytes / video_count);
    const int64_t frames = source.length();
    require(frames == 1 || format.size.size() == 3, path, " holds clips of ", frames,
            " frames, but data.size is for images; set it to [frames, height, width]");
    if (frames > format.frames()) longer.add(source.name);
    if (source.kind == Kind::video && format.size.size() == 2) videos.add(path);
  }
  if (longer && key != "INPUT" && reading.rules == 1) {
    note(message(key, ": of a clip with over ", format.frames(), " frames (", longer.places(),
                 "), training takes a random stretch and scoring the first"));
  }
  if (reading.fps && video_count == 0 && key != "INPUT")
    warn(key + " has no video, so data.fps does nothing there: frames and arrays have no times");
  if (!videos) return;
  std::erase_if(sources, [](const Source& source) { return source.kind == Kind::video; });
  const std::string fault = "videos need a data.size of [frames, height, width]: " + videos.places();
  require(!sources.empty(), key, ": ", fault);
  warn(message(key, ": left out, as ", fault));
}

// Scoring reads frames that were decoded at exactly data.size, so data.crop does not change its targets.
void decode_video(Source& source, const ExampleFormat& format, double crop, int64_t threads) {
  constexpr double kLargestZoom = 3;  // The cache grows with its square.
  const auto at = [&](double zoom) {
    const auto side = [&](int axis) { return std::lround(static_cast<double>(format.size[axis]) * zoom); };
    return std::make_shared<Video>(
        source.files[0],
        Video::Options{side(1), side(2), format.reading.keeps_shape, format.reading.fps, threads});
  };
  source.video = at(1);
  if (crop < 1) source.video_to_zoom = at(std::min(1 / crop, kLargestZoom));
}

// Stamps each source, decodes the videos, and leaves out the damaged ones among those and the first images.
// To read all images could take hours.
void stamp_and_check(Sources& sources, Split split, const std::string& key, double crop,
                     ImageDataset& images) {
  constexpr int64_t kBytesRead = int64_t{64} << 20, kVideosRead = 8, kSummedWhole = 1 << 26;
  constexpr size_t kMostStamps = 10'000;  // With more files, a folder gets one.
  struct Finding {
    int64_t bytes = 0;
    uint32_t checksum = 0;
    bool is_read = false;
    int highest_sample = -1;
    std::string fault;
  };
  std::vector<Finding> findings(sources.size());
  parallel_for(std::ssize(sources), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (const std::string& file : sources[i].files)
        findings[i].bytes += static_cast<int64_t>(fs::file_size(file));
    }
  });
  int64_t videos = 0;
  for (int64_t i = 0, bytes = 0; i < std::ssize(sources); ++i) {
    const Source& source = sources[i];
    findings[i].is_read =
        source.kind == Kind::video ? videos++ < kVideosRead || !source.seeking_video : bytes < kBytesRead;
    // Starting ffmpeg takes as long as decoding a megabyte.
    const int64_t least = is_ffmpeg_image(source.files[0]) ? std::ssize(source.files) << 20 : 4096;
    if (source.kind == Kind::images) bytes += std::max(findings[i].bytes, least);
  }
  parallel_for(std::ssize(sources), videos > 0 ? 1 : 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Source& source = sources[i];
      Finding& finding = findings[i];
      if (source.array) finding.checksum = source.array->contents().checksum(kSummedWhole);
      if (source.array || !finding.is_read) continue;
      try {
        for (const std::string& file : source.files)
          finding.checksum = checksum_with(finding.checksum, MappedFile::open(file).checksum(kSummedWhole));
        if (source.kind == Kind::video && !source.seeking_video) {
          decode_video(source, images.format, crop, std::clamp<int64_t>(thread_count() / videos, 1, 8));
          continue;
        }
        read_frames(source, 0,
                    {.frames = std::max(images.format.frames(), source.length()),
                     .height = 2,
                     .width = 2,
                     .channels = 1,
                     .reading = images.format.reading,
                     .highest_sample = &finding.highest_sample});
      } catch (const Damaged& error) {
        finding.fault = error.what();
      }
    }
  });
  check_wide_images(key, std::ranges::max_element(findings, {}, &Finding::highest_sample)->highest_sample,
                    images.format.reading);

  Tally damaged, partly_read;
  size_t whole = 0;
  const size_t first_stamp = images.stamps.size();
  for (size_t i = 0; i < sources.size(); ++i) {
    std::string name = sources[i].name;
    if (sources.size() > kMostStamps)
      name = name.find('/') != std::string::npos ? name.substr(0, name.find('/')) : key;
    if (images.stamps.size() == first_stamp || images.stamps.back().name != name)
      images.stamps.push_back({split, name, 0, 0});
    FileStamp& stamp = images.stamps.back();
    stamp.size += findings[i].bytes;
    stamp.checksum = checksum_with(checksum_with(stamp.checksum, findings[i].bytes), findings[i].checksum);
    if (const Video* video = sources[i].video.get(); video != nullptr && !video->entry().damage.empty())
      partly_read.add(sources[i].files[0], " (", video->length(), " frames; ", video->entry().damage, ')');
    if (findings[i].fault.empty()) {
      std::swap(sources[whole++], sources[i]);
      continue;
    }
    constexpr int64_t kMostNamed = 20;
    if (sources.size() > 1 && images.skipped < kMostNamed) warn(findings[i].fault);
    damaged.add(findings[i].fault);
    ++images.skipped;
  }
  require(whole > 0, key, ": ", damaged.places());
  if (partly_read)
    warn(message(key, ": cut short or damaged, and read as far as possible: ", partly_read.places()));
  if (damaged)
    warn(message(key, ": skipped ", sources.size() - whole, " of ", sources.size(), " as damaged"));
  sources.resize(whole);
}

std::vector<Item> items_of(Sources sources, const std::string& key) {
  constexpr int64_t kBytesEach = 200;  // with its labels, while the splits are made
  const auto rows_of = [](const Source& source) { return source.array ? source.array->shape()[0] : 1; };
  int64_t count = 0;
  for (const Source& source : sources) count += rows_of(source);
  require(count <= available_memory(Device::cpu) / kBytesEach, key, " gives ", count,
          " examples, whose list takes about ", kBytesEach,
          " bytes each and does not fit the free memory; give fewer");
  std::vector<Item> items;
  items.reserve(count);
  const auto all = std::make_shared<const Sources>(std::move(sources));
  for (const Source& source : *all) {
    for (int64_t row = 0; row < rows_of(source); ++row) items.push_back({{all, &source}, row});
  }
  return items;
}

void attach_labels(std::vector<Item>& items, Split split, const ImageDatasetOptions& options,
                   ClassNames& classes) {
  const std::string key = split == Split::train ? "data.labels" : key_of(split) + std::string("_labels");
  const std::string& given = options.labels[split];
  const std::string& table = given.empty() ? options.labels.train : given;
  std::vector<Item*> listed;
  std::vector<std::string> names;
  Tally stray;
  for (size_t i = 0; i < items.size(); ++i) {
    const Source& source = *items[i].source;
    if (source.array && items[i].row == 0) {
      const int64_t rows = source.array->shape()[0];
      require(given.empty() || rows == std::ssize(items), key, " is for one array, but ", key_of(split),
              " gives more; leave it out, and put each array's labels beside it as NAME_labels.npy");
      const std::string file = given.empty() ? labels_beside(source.files[0]) : given;
      require(!file.empty(), "no labels lie beside ", source.files[0], "; name their file in ", key);
      for (size_t row = i; Labels & labels : labels_of_rows(file, rows, classes))
        items[row++].labels = std::move(labels);
    } else if (!source.array && !table.empty()) {
      listed.push_back(&items[i]);
      names.push_back(source.name);
    } else if (!source.array && !source.folder_class.empty()) {
      items[i].labels = {classes.id_of(source.folder_class)};
    } else if (!source.array) {
      stray.add(source.files[0]);
    }
  }
  if (!listed.empty()) {
    for (size_t i = 0; Labels & labels : labels_of_files(table, names, classes))
      listed[i++]->labels = std::move(labels);
  }
  if (!stray) return;
  warn(message(key_of(split), ": left out, as they lie in no class's folder: ", stray.places()));
  std::erase_if(items, [](const Item& item) { return !item.source->array && item.labels.empty(); });
}

std::vector<std::string> sorted_classes(const ClassNames& met) {
  constexpr size_t kMostClasses = 1 << 20;
  std::vector<std::string> names;
  for (const auto& [name, id] : met.ids()) names.push_back(name);
  std::ranges::stable_sort(names, in_natural_order);
  warn_of_alike(names);
  const bool are_splits = std::ranges::all_of(names, [](const std::string& name) {
    return is_among(name, {"train", "training", "test", "testing", "val", "valid", "validation"});
  });
  require(names.size() >= 2, "data.path gives the classes ", names,
          ", but at least two are needed; give it a subfolder for each, or list them in data.labels");
  require(!are_splits, "data.path has the subfolders ", names,
          ", which are splits and not classes; give one each to data.path, data.validation and data.test");
  require(names.size() <= kMostClasses, "data.path gives ", names.size(), " classes, and the limit is ",
          kMostClasses);
  return names;
}

// From the order in which the classes were met to that of the format. Returns a checksum of the labels.
uint32_t renumber(std::vector<Item>& items, const ClassNames& met, const std::vector<std::string>& classes) {
  std::vector<int32_t> ids(met.ids().size(), -1);
  for (int32_t id = 0; id < std::ssize(classes); ++id) {
    if (const auto found = met.ids().find(classes[id]); found != met.ids().end()) ids[found->second] = id;
  }
  uint32_t checksum = 0;
  for (Item& item : items) {
    for (int32_t& id : item.labels) {
      if (ids[id] < 0) {
        const auto unknown =
            std::ranges::find_if(met.ids(), [&](const auto& entry) { return entry.second == id; });
        refuse(item.name(), " has the class '", unknown->first, "', which the training data lacks");
      }
      checksum = checksum_with(checksum, id = ids[id]);
    }
    std::ranges::sort(item.labels);
    item.labels.erase(std::unique(item.labels.begin(), item.labels.end()), item.labels.end());
    checksum = checksum_with(checksum, -1);
  }
  return checksum;
}

void measure_features(ExampleFormat& format, const std::vector<Item>& items) {
  constexpr int64_t kNumbersRead = 1 << 25;
  const int64_t rows =
      std::clamp<int64_t>(kNumbersRead / (format.size[0] * format.channels), 1, std::ssize(items));
  format.mean = format.deviation = std::vector<double>(format.channels);
  for (int64_t i = 0, seen = 0; i < rows; ++i) {
    const Item& item = items[i * std::ssize(items) / rows];
    for (const double value : item.source->array->row(item.row)) {
      if (!std::isfinite(value))
        refuse(item.source->files[0], " has ", value, " in row ", item.row, "; fill the gaps");
      const int64_t feature = seen % format.channels, count = seen / format.channels + 1;
      const double step = value - format.mean[feature];  // Welford's update
      format.mean[feature] += step / static_cast<double>(count);
      format.deviation[feature] += step * (value - format.mean[feature]);
      ++seen;
    }
  }
  for (double& spread : format.deviation)
    spread = spread > 0 ? std::sqrt(spread / static_cast<double>(rows * format.size[0])) : 1;
}

}  // namespace

ImageDataset read_image_dataset(const ImageDatasetOptions& options) {
  ImageDataset images = {.format = options.format};
  ExampleFormat& format = images.format;
  const bool is_labelled = options.has_classes && !options.is_input;
  const auto key = [&](Split split) -> std::string { return options.is_input ? "INPUT" : key_of(split); };
  const int64_t frames_from = format.size.size() != 3                       ? kNoFrames
                              : options.is_input                            ? 0
                              : is_labelled && options.labels.train.empty() ? 2
                                                                            : 1;
  BySplit<Sources> found;
  for (const Split split : kSplits)
    found[split] = find_sources({key(split), options.paths[split], options.download, options.output},
                                frames_from, format.reading.rules);
  drop_repeats(found, options);
  if (!options.is_trained) settle_size(format, found.train, options.has_classes);
  require(
      static_cast<double>(format.channels) * static_cast<double>(count_of(format.size)) <= kMostExampleBytes,
      "data.size ", format.size, " is over ", kMostExampleBytes, " numbers an example; lower it");

  ClassNames met;
  for (const Split split : kSplits) {
    if (found[split].empty()) continue;
    check_format(found[split], format, key(split));
    const bool is_training = split == Split::train && !options.is_trained;
    if (!format.is_sequence()) settle_range(found[split], format, is_training);
    stamp_and_check(found[split], split, key(split), is_training ? options.crop : 1, images);
    std::vector<Item>& items = images.items[split] = items_of(std::move(found[split]), key(split));
    if (!is_labelled) continue;
    attach_labels(items, split, options, met);
    if (format.classes.empty()) format.classes = sorted_classes(met);
    if (is_training && !options.labels.train.empty()) warn_of_joined(format.classes);
    images.stamps.push_back({split, "a label", std::ssize(items), renumber(items, met, format.classes)});
  }
  if (options.shares.validation + options.shares.test > 0) hold_out(images.items, options.shares, format);
  if (format.is_sequence() && !options.is_trained) measure_features(format, images.items.train);
  return images;
}

}  // namespace heed
