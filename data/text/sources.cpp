// Decides which of the files that were found are data, and in what form.
#include <algorithm>
#include <utility>

#include "core/device.h"
#include "core/error.h"
#include "core/log.h"
#include "data/files/child_process.h"
#include "data/files/find.h"
#include "data/text/corpus.h"

namespace heed {
namespace {

namespace fs = std::filesystem;
using Form = CorpusFile::Form;

constexpr int64_t kSniffedBytes = 8192;
constexpr int64_t kLongestFirstRecord = 1 << 24;
// Larger files are fingerprinted by samples. Shards are not edited by hand, and come by the hundred.
constexpr int64_t kTextSummedWhole = int64_t{1} << 30;
constexpr int64_t kShardSummedWhole = int64_t{1} << 25;

// The name of a format that wraps its text, or null.
const char* wrapper_of(std::string_view start) {
  constexpr std::pair<std::string_view, const char*> kMagic[] = {{"PK\x03\x04", "zip or Office"},
                                                                 {"\xfd\x37zXZ", "xz"},
                                                                 {"7z\xbc\xaf", "7z"},
                                                                 {"PAR1\x15", "Parquet"},
                                                                 {"%PDF-", "PDF"}};
  for (const auto& [magic, name] : kMagic) {
    if (start.starts_with(magic)) return name;
  }
  if (start.starts_with("BZh") && start.find("1AY&SY") == 4) return "bzip2";
  return start.size() > 263 && start.substr(257, 5) == "ustar" && start[99] == '\0' ? "tar" : nullptr;
}

// In lower case, less any .gz or .zst.
std::string extension_of(const std::string& path) {
  fs::path name = lowercase(path);
  if (is_among(name.extension().native(), {".gz", ".zst", ".zstd"})) name = name.stem();
  return name.extension();
}

// Parquet, or Arrow as a file or as the stream that Hugging Face's `datasets` saves.
bool is_columnar(const std::string& path, std::string_view start) {
  return start.starts_with("PAR1\x15") || start.starts_with(std::string_view("ARROW1\0", 7)) ||
         (start.starts_with("\xff\xff\xff\xff") && extension_of(path) == ".arrow");
}

// What a clone without Git LFS has in place of a data file.
bool points_to_data(const std::string& path, std::string_view start) {
  return start.starts_with("version https://git-lfs.github.com/spec/") &&
         is_among(extension_of(path),
                  {"", ".txt", ".json", ".jsonl", ".ndjson", ".bin", ".parquet", ".arrow"});
}

// What a published data set says about itself.
bool is_dataset_card(const std::string& path) {
  const fs::path name = lowercase(fs::path(path).filename());
  return is_among(name.stem().native(), {"readme", "license", "licence"}) ||
         is_among(name.native(),
                  {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"});
}

// Whether one of the name's runs of letters is among `words`.
bool has_word(std::string name, std::initializer_list<std::string_view> words) {
  name = lowercase(std::move(name));
  std::ranges::replace_if(
      name, [](char c) { return c < 'a' || c > 'z'; }, ' ');
  return std::ranges::any_of(words, [padded = ' ' + name + ' '](std::string_view word) {
    return padded.find(' ' + std::string(word) + ' ') != std::string::npos;
  });
}

MappedFile as_utf8(const MappedFile& file, bool warns) {
  std::string text;
  const auto take = [&](std::u32string_view block) {
    for (const char32_t character : block) append_utf8(text, character);
  };
  for (const std::string& warning : read_characters({&file, 1}, take)) {
    if (warns) warn(warning);
  }
  return {file.path(), std::move(text)};
}

// Enough of the file to hold its first record.
std::string first_records(const MappedFile& file, bool decodes = true) {
  std::string head = start_of(file, kLongestFirstRecord);
  if (decodes && is_utf16(head)) head = as_utf8({file.path(), head}, /*warns=*/false).bytes();
  return head;
}

// Opens the files of one source, and then judges them together.
class SourceReader {
 public:
  SourceReader(Split split, const CorpusOptions& options, Tally& skipped)
      : split_(split), options_(options), skipped_(skipped), is_corrected_(options.rules >= 2) {}

  void open(const FoundFile& file) {
    MappedFile contents = MappedFile::open(file.path);
    if (contents.is_gzip()) contents = contents.unpacked();
    if (contents.is_zstd() && !is_corrected_ && !file.named) return skipped_.add(file.path);
    const std::string start = start_of(contents, kSniffedBytes);
    if (is_shard({file.path, start})) {
      opened_.push_back({&file, {contents.is_zstd() ? contents.unpacked() : contents, Form::shard}});
      return;
    }
    const char* wrapper = wrapper_of(start);
    const bool columnar = is_columnar(file.path, start) && (is_corrected_ || wrapper != nullptr);
    if (columnar && file.named) refuse_columnar(file.path, file.path);
    if (wrapper != nullptr || (start.find('\0') != std::string::npos && !is_utf16(start))) {
      if (!file.named) return skip(contents, columnar);
      if (wrapper != nullptr) refuse(file.path, " is a ", wrapper, " file; extract its text first");
      warn(file.path + " holds zero bytes: it is neither plain text nor a token shard, but is read as text");
    }
    require(!is_corrected_ || !points_to_data(file.path, start), file.path,
            " only points to its content in Git LFS; fetch that with `git lfs pull`");
    opened_.push_back({&file, {contents, form_of(contents, start)}});
  }

  // `path` is what the user gave.
  std::vector<CorpusFile> finish(const std::string& path, std::vector<FileStamp>& stamps) {
    if (is_corrected_) {
      refuse_what_stands_in_for_data(path);
      leave_out_what_describes_data();
    }
    if (misnamed_)
      warn(misnamed_.places() +
           ": read as plain text, with its syntax and all its fields; to train on one field, save it as JSON "
           "Lines in a file named .jsonl");
    if (split_ == Split::train) warn_of_held_out_names();
    std::vector<CorpusFile> files;
    for (auto& [found, file] : opened_) {
      const bool shard = file.form == Form::shard;
      stamps.push_back({split_, found->name, file.contents.size(),
                        file.contents.checksum(shard ? kShardSummedWhole : kTextSummedWhole)});
      files.push_back(std::move(file));
    }
    return files;
  }

 private:
  struct Opened {
    const FoundFile* found;
    CorpusFile file;

    // As a README or a file of settings, which lie beside the data.
    bool may_be_aside() const {
      if (found->named) return false;
      return file.form == Form::other_json ||
             (file.form == Form::text && (is_dataset_card(found->path) || file.contents.size() == 0));
    }
    bool is_plain_data() const { return file.form == Form::text && !may_be_aside(); }
  };

  void skip(const MappedFile& file, bool columnar) {
    skipped_.add(file.path());
    if (first_binary_.empty()) first_binary_ = file.path();
    if (columnar && first_columnar_.empty()) first_columnar_ = file.path();
    if (columnar) columnar_bytes_ += file.size();
  }

  std::string head_of(const MappedFile& file) const {
    return first_records(file, is_corrected_ || options_.kind() == Vocabulary::Kind::bpe);
  }

  Form form_of(const MappedFile& file, std::string_view start) {
    if (!options_.field) return Form::text;
    const std::string extension = extension_of(file.path()), &field = *options_.field;
    if (is_among(extension, {".jsonl", ".ndjson"})) {
      const bool is_array =
          trimmed(start).starts_with('[') && fault_of_first_record(head_of(file), field).empty();
      return is_array ? Form::json_values : Form::json_lines;
    }
    if (extension != ".json") {
      if (is_among(extension, {".csv", ".tsv"}) || starts_with_record_line(start, field))
        misnamed_.add(file.path());
      return Form::text;
    }
    const std::string head = head_of(file);
    if (!is_corrected_ && starts_labelled(head, field)) return Form::text;
    if (starts_with_record_line(head, field, is_corrected_)) return Form::json_lines;
    if (!is_corrected_) return Form::text;
    return fault_of_first_record(head, field).empty() ? Form::json_values : Form::other_json;
  }

  std::string fault_in(const CorpusFile& file) const {
    return message(
        file.contents.path(), ": the first record ",
        fault_of_first_record(head_of(file.contents), options_.field.value_or(""), file.contents.path()));
  }

  [[noreturn]] void refuse_columnar(const std::string& file, const std::string& path) const {
    // The converter takes a glob too. Its output is named after the last folder or file that is spelt out.
    const size_t wildcard = path.find_first_of("*?[");
    const fs::path spelt = wildcard == std::string::npos ? path : path.substr(0, path.rfind('/', wildcard));
    const std::string output = shell_word((spelt.parent_path() / spelt.stem()).string() + "-jsonl");
    const std::string field = options_.field.value_or("text");
    refuse(file,
           " is a Parquet or Arrow file, which heed does not read. Leave it out with a glob, or convert it "
           "and name the result in ",
           key_of(split_), ":\n  ", converter_word(), ' ', shell_word(path), ' ', output,
           field == "text" ? "" : " --field " + shell_word(field));
  }

  void refuse_what_stands_in_for_data(const std::string& path) const {
    int64_t bytes = 0;
    for (const Opened& each : opened_) bytes += each.file.contents.size();
    const bool has_no_data = std::ranges::all_of(opened_, &Opened::may_be_aside);
    if (columnar_bytes_ > 0 && (has_no_data || columnar_bytes_ > bytes))
      refuse_columnar(first_columnar_, path);
    for (const Opened& each : opened_) {
      const bool is_meant = each.found->named || (has_no_data && !is_dataset_card(each.found->path));
      if (each.file.form == Form::other_json && is_meant) refuse(fault_in(each.file));
    }
    if (has_no_data && !opened_.empty() && !first_binary_.empty()) {
      refuse(key_of(split_), ": ", path, " holds binary files such as ", first_binary_,
             ", and no text but the like of ", opened_[0].found->name,
             "; extract their text first, or name that file itself");
    }
  }

  // Among other plain text they are text too, as in a folder of source code.
  void leave_out_what_describes_data() {
    if (std::ranges::any_of(opened_, &Opened::is_plain_data) ||
        std::ranges::all_of(opened_, &Opened::may_be_aside))
      return;
    Tally cards;
    bool has_warned = false;
    for (const Opened& each : opened_) {
      if (!each.may_be_aside() || each.file.contents.size() == 0) continue;
      // JSON of another name may be data with a fault.
      const bool is_doubtful = !is_dataset_card(each.found->path);
      if (is_doubtful && !std::exchange(has_warned, true)) {
        warn("skipped " + fault_in(each.file));
      } else {
        cards.add(each.found->path);
      }
    }
    if (cards) note(message(key_of(split_), ": skipped as holding no records or tokens: ", cards.places()));
    std::erase_if(opened_, std::mem_fn(&Opened::may_be_aside));
  }

  // A published data set has all its splits in one folder.
  void warn_of_held_out_names() const {
    const auto first_of = [&](std::initializer_list<std::string_view> words) {
      return std::ranges::find_if(opened_, [&](const Opened& each) {
        return !each.found->named && each.file.form != Form::text && has_word(each.found->name, words);
      });
    };
    const auto held_out = first_of({"test", "val", "valid", "validation"});
    if (held_out == opened_.end() || first_of({"train"}) == opened_.end()) return;
    warn(message("data.path also trains on ", held_out->found->path,
                 "; name such files in data.validation or data.test to hold them out"));
  }

  Split split_;
  const CorpusOptions& options_;
  Tally& skipped_;
  bool is_corrected_;
  std::vector<Opened> opened_;
  Tally misnamed_;
  std::string first_binary_, first_columnar_;
  int64_t columnar_bytes_ = 0;
};

void require_same_kind(const CorpusFile& a, const CorpusFile& b) {
  const bool is_a = a.form == Form::shard;
  require(is_a == (b.form == Form::shard), (is_a ? a : b).contents.path(), " is a token shard but ",
          (is_a ? b : a).contents.path(),
          " is not; give only text, or only shards with a glob such as *.bin");
}

// Each path from the folder that they all share.
std::vector<std::string> source_names(std::vector<std::string> paths) {
  if (paths.empty()) return paths;
  const auto [least, most] = std::ranges::minmax(paths);
  const size_t shared = least.rfind('/', std::ranges::mismatch(least, most).in1 - least.begin() - 1) + 1;
  for (std::string& path : paths) path = printable(path.substr(shared));
  return paths;
}

void open_split(Split split, const std::vector<FoundFile>& found, const CorpusOptions& options,
                Sources& sources) {
  const std::vector<std::string>& paths = options.sources.paths[split];
  const std::vector<std::string> names = source_names(paths);
  const size_t before = sources.stamps.size();
  Tally skipped;
  auto file = found.begin();
  for (int64_t entry = 0; entry < std::ssize(paths) && (entry == 0 || options.sources.apart); ++entry) {
    SourceReader reader(split, options, skipped);
    for (; file != found.end() && (file->entry == entry || !options.sources.apart); ++file)
      reader.open(*file);
    sources.of[split].push_back({names[entry], reader.finish(paths[entry], sources.stamps)});
  }
  if (!skipped) return;
  require(sources.stamps.size() > before, key_of(split), " gives only binary files (", skipped.places(),
          "); give it text or token shards");
  note(message(key_of(split), ": skipped as binary: ", skipped.places()));
}

}  // namespace

const CorpusFile& Sources::first() const {
  return std::ranges::find_if(of.train, [](const SourceFiles& source) { return !source.files.empty(); })
      ->files[0];
}

Sources open_sources(const CorpusOptions& options) {
  const SourceOptions& where = options.sources;
  BySplit<std::vector<FoundFile>> found;
  for (const Split split : kSplits) {
    if (split != Split::train && where.paths[split].empty()) continue;
    found[split] = find_files({key_of(split), where.paths[split], where.download, where.output});
  }
  leave_out_held_out(found, [](const FoundFile& file) { return file.path; });
  Sources sources;
  for (const Split split : kSplits) open_split(split, found[split], options, sources);
  const CorpusFile* first = &sources.first();  // that is not empty
  for (const Split split : kSplits) {
    for (const SourceFiles& source : sources.of[split]) {
      for (const CorpusFile& file : source.files) {
        require_same_kind(sources.first(), file);
        if (split == Split::train && first->contents.size() == 0) first = &file;
      }
    }
  }
  sources.is_labelled =
      first->has_records() && starts_labelled(first_records(first->contents), *options.field);
  return sources;
}

std::string start_of(const MappedFile& file, int64_t bytes) {
  return (file.is_zstd() ? file.unpacked(bytes) : file).part(0, bytes);
}

MappedFile text_of(const CorpusFile& file, const CorpusOptions& options) {
  MappedFile text = file.contents.is_zstd() ? file.contents.unpacked() : file.contents;
  const bool wants_utf8 = file.has_records() || options.kind() == Vocabulary::Kind::bpe;
  if (wants_utf8 && is_utf16(text.part(0, 4096))) text = as_utf8(text, /*warns=*/true);
  if (file.form != Form::json_values) return text;
  require(text.size() < (1 << 24) || 3 * text.size() <= available_memory(Device::cpu), text.path(),
          " is too large for the free memory; save it as JSON Lines, with one record on each line");
  return as_json_lines(text, options.field.value_or(""));
}

}  // namespace heed
