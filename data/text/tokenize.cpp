// Tokenizes files with a BPE, in parallel.
#include <algorithm>
#include <deque>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"
#include "data/files/decoder.h"
#include "data/text/bpe.h"
#include "data/text/corpus.h"

namespace heed {
namespace {

constexpr int kRecipeVersion = 1;  // rises when the same files would give other tokens
constexpr int64_t kJobBytes = 1 << 18;

struct Piece {
  const MappedFile* file;
  int64_t begin, end;
  const std::string* field;  // null for plain text
};

// What one thread does at a time.
struct Job {
  std::vector<Piece> pieces;
  int64_t bytes = 0;
  std::vector<int32_t> ids;
  std::optional<Piece> invalid;  // from the first byte that is not UTF-8
  bool has_left_out_bytes = false;
};

// A place from `offset` on at which a text can be cut with no effect on its tokens, or its end. The
// candidates are the edges of white space, and each is tried on the text around it.
int64_t next_cut(const MappedFile& file, int64_t offset, const Bpe& bpe) {
  constexpr int64_t kAround = 512, kSearchedForCut = 1 << 14, kTries = 16;
  const auto is_space = [](char byte) { return byte == ' ' || byte == '\n'; };
  for (; offset + kAround < file.size(); offset += kSearchedForCut) {
    const std::string text = file.part(offset - kAround, kSearchedForCut + 2 * kAround);
    for (int64_t i = kAround, tries = 0; i < std::ssize(text) - kAround && tries < kTries; ++i) {
      if (is_space(text[i - 1]) == is_space(text[i])) continue;
      if (BpeEncoder(bpe).can_cut(text.substr(i - kAround, kAround), text.substr(i, kAround)))
        return offset - kAround + i;
      ++tries;
    }
  }
  return file.size();
}

std::vector<Job> plan_jobs(const std::vector<Piece>& files, const Bpe& bpe) {
  std::vector<Job> jobs(1);
  for (Piece piece : files) {
    for (; piece.begin < piece.file->size(); piece.begin = piece.end) {
      const int64_t least = piece.begin + kJobBytes;
      piece.end = piece.field != nullptr ? next_line(*piece.file, least) : next_cut(*piece.file, least, bpe);
      if (jobs.back().bytes >= kJobBytes) jobs.emplace_back();
      jobs.back().pieces.push_back(piece);
      jobs.back().bytes += piece.end - piece.begin;
    }
  }
  return jobs;
}

// Unless `doubles`, a record that spells its own start or end token gets no second one.
void run(Job& job, const Bpe& bpe, int32_t record_end, bool doubles) {
  BpeEncoder encoder(bpe);
  const auto add = [&](const std::vector<int32_t>& ids) {
    job.ids.insert(job.ids.end(), ids.begin(), ids.end());
  };
  for (const auto& [file, begin, end, field] : job.pieces) {
    if (field != nullptr) {
      read_records(*file, begin, end, *field, [&](std::string_view text) {
        std::vector<int32_t> ids;
        encoder.encode(text, ids);
        if (doubles || !starts_with(ids, bpe.prefix)) add(bpe.prefix);
        add(ids);
        if (doubles || !ends_with(ids, bpe.suffix)) add(bpe.suffix);
        const std::vector<int32_t>& last = doubles || !bpe.suffix.empty() ? bpe.suffix : ids;
        if (last.empty() || last.back() != record_end) job.ids.push_back(record_end);
      });
      continue;
    }
    const std::string raw = file->part(begin, end - begin), text = valid_utf8(raw);
    if (text.size() != raw.size() && !job.invalid)
      job.invalid = {file, begin + (std::ranges::mismatch(raw, text).in1 - raw.begin())};
    if (begin == 0) add(bpe.prefix);
    encoder.encode(begin == 0 ? without_byte_order_mark(text) : text, job.ids,
                   begin == 0 ? BpeEncoder::After::nothing : BpeEncoder::After::text);
    if (end == file->size()) add(bpe.suffix);
  }
  job.has_left_out_bytes = encoder.has_left_out_bytes();
}

void write_tokens(const std::vector<Piece>& files, const Bpe& bpe, int32_t record_end, bool doubles,
                  int64_t width, const TakeText& write) {
  std::vector<Job> jobs = plan_jobs(files, bpe);
  if (jobs.size() > 256)
    note(message("Tokenizing ", files[0].file->path(), files.size() > 1 ? " and the rest" : "", ", once"));
  const int64_t wave = int64_t{16} * thread_count();  // so that memory does not grow with the text
  for (int64_t first = 0; first < std::ssize(jobs); first += wave) {
    const std::span some = std::span(jobs).subspan(first, std::min(wave, std::ssize(jobs) - first));
    std::vector<std::string> packed(some.size());
    parallel_for(std::ssize(some), 1, [&](int64_t i, int64_t) {
      run(some[i], bpe, record_end, doubles);
      for (const int32_t id : std::exchange(some[i].ids, {}))
        packed[i].append(reinterpret_cast<const char*>(&id), width);
    });
    std::ranges::for_each(packed, write);
  }
  for (const Job& job : jobs) {
    if (!job.invalid) continue;
    warn(place_in(*job.invalid->file, job.invalid->begin) +
         ": bytes that are not valid UTF-8 are read as U+FFFD; save the text as UTF-8");
    break;
  }
  if (std::ranges::any_of(jobs, &Job::has_left_out_bytes))
    warn("the tokenizer has no token for some bytes of the text, so they are left out");
}

}  // namespace

Tokens tokenize(std::span<const CorpusFile> files, const CorpusOptions& options) {
  constexpr int64_t kUnpackedAtOnce = 1 << 28;  // bytes, so that memory does not grow with the corpus
  const Vocabulary& vocabulary = options.trained.value();
  Tokens tokens(vocabulary.size);
  if (files.empty()) return tokens;
  const Bpe& bpe = *vocabulary.bpe;
  const std::string field = options.field.value_or("");
  const int32_t record_end = vocabulary.start_token();
  const int64_t width = vocabulary.size <= 1 << 16 ? 2 : 4;
  const bool doubles = options.rules < 2;
  std::string recipe = message(kRecipeVersion, ' ', width, ' ', bpe.file);
  for (const CorpusFile& file : files) {
    recipe += message('\n', file.contents.size(), ' ', digest_of(file.contents),
                      file.has_records() ? message(doubles ? " " : " once ", record_end, ' ', field) : "");
  }
  tokens.append(cached_shard(recipe, width, [&](const TakeText& write) {
    for (auto file = files.begin(); file != files.end();) {
      std::deque<MappedFile> texts;
      std::vector<Piece> whole_files;
      for (int64_t bytes = 0; file != files.end() && bytes < kUnpackedAtOnce; ++file) {
        const MappedFile& text = texts.emplace_back(text_of(*file, options));
        whole_files.push_back({&text, 0, text.size(), file->has_records() ? &field : nullptr});
        bytes += text.size();
      }
      write_tokens(whole_files, bpe, record_end, doubles, width, write);
    }
  }));
  return tokens;
}

}  // namespace heed
