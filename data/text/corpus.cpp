#include "data/text/corpus.h"

#include <algorithm>
#include <limits>

#include "core/device.h"
#include "core/log.h"

namespace heed {
namespace {

using Kind = Vocabulary::Kind;

constexpr int64_t kTokensCheckedEarly = int64_t{1} << 27;

// Where the training part ends and the test part begins.
struct Cuts {
  int64_t train_end, test_begin;
};

Cuts cuts_of(int64_t tokens, const CorpusOptions& options) {
  // The nudge keeps 0.7 × 90, which is 62.999… in binary, from becoming 62.
  const auto head = [&](double tail) {
    return std::clamp<int64_t>(static_cast<int64_t>((1 - tail) * static_cast<double>(tokens) + 1e-7), 0,
                               tokens);
  };
  return {head(options.validation_share + options.test_share), head(options.test_share)};
}

void cut_tail(BySplit<Tokens>& tokens, const CorpusOptions& options, Cuts cuts) {
  if (options.validation_share > 0) tokens.validation = tokens.train.slice(cuts.train_end, cuts.test_begin);
  if (options.test_share > 0) tokens.test = tokens.train.slice(cuts.test_begin, tokens.train.size());
  tokens.train = tokens.train.slice(0, cuts.train_end);
}

MappedFile as_utf8(const MappedFile& file) {
  std::string text;
  const auto take = [&](std::u32string_view block) {
    for (const char32_t character : block) append_utf8(text, character);
  };
  for (const std::string& warning : read_characters({&file, 1}, take)) warn(warning);
  return {file.path(), std::move(text)};
}

// Leaves a file as the reader for `kind` takes it: BPE wants UTF-8, and only it knows JSON Lines.
void prepare_text(MappedFile& file, Kind kind, const CorpusOptions& options) {
  const bool has_records = is_json_lines(file, options.field);
  if ((has_records || kind == Kind::bpe) && is_utf16(file.part(0, 4096))) file = as_utf8(file);
  if (!has_records || kind == Kind::bpe) return;
  require(
      file.size() < (1 << 24) || 2 * file.size() <= available_memory(Device::cpu), file.path(),
      " is too large for the free memory; set data.tokenizer to a tokenizer.json, which works from the disk");
  std::string text;
  read_records(file, 0, file.size(), *options.field,
               [&](std::string_view record) { text.append(record).append(options.record_end); });
  file = {file.path(), std::move(text)};
}

Corpus read_bpe_tokens(const Sources& sources, const CorpusOptions& options) {
  Corpus corpus;
  corpus.vocabulary = options.trained.value_or(Vocabulary());
  Tally returns;
  for (const Split split : kSplits) {
    corpus.tokens[split] = tokenize(sources.files[split], corpus.vocabulary, options.field);
    for (const MappedFile& file : sources.files[split]) {
      if (file.part(0, 4096).find('\r') != std::string::npos && !is_json_lines(file, options.field))
        returns.add(file.path());
    }
  }
  if (returns)
    warn(returns.places() + ": CRLF and CR line ends are kept, and give other tokens than line feeds");
  return corpus;
}

Corpus read_bytes(const Sources& sources, const CorpusOptions& options) {
  Corpus corpus;
  corpus.vocabulary = options.trained.value_or(Vocabulary{.size = options.model_vocabulary.value_or(256)});
  require(corpus.vocabulary.size >= 256, "model.from has no tokenizer.json, and its ", corpus.vocabulary.size,
          " tokens are too few for bytes; name one in data.tokenizer, or give token shards");
  Tally utf16;
  for (const Split split : kSplits) {
    corpus.tokens[split] = Tokens(corpus.vocabulary.size);
    for (const MappedFile& file : sources.files[split]) {
      if (is_utf16(file.part(0, 4096))) utf16.add(file.path());
      corpus.tokens[split].append({.contents = file, .count = file.size()});
    }
  }
  if (utf16) {
    warn(utf16.places() +
         ": UTF-16 is read byte by byte, zeros and all; save it as UTF-8, or set data.tokenizer to chars");
  }
  return corpus;
}

Corpus read_shards(const Sources& sources, const CorpusOptions& options) {
  const MappedFile& first = sources.files.train.front();
  const int64_t implied = read_shard(first).vocabulary;
  Corpus corpus;
  const int64_t size = options.model_vocabulary.value_or(options.shard_vocabulary.value_or(implied));
  corpus.vocabulary = options.trained.value_or(Vocabulary{Kind::ids, size});
  for (const Split split : kSplits) {
    corpus.tokens[split] = Tokens(corpus.vocabulary.size);
    for (const MappedFile& file : sources.files[split]) {
      Shard shard = read_shard(file);
      require(shard.vocabulary == implied, file.path(), " and ", first.path(),
              " are shards of different versions, so of different tokenizers; give shards of one version");
      corpus.tokens[split].append(std::move(shard.tokens));
    }
    corpus.tokens[split].check(kTokensCheckedEarly);
  }
  return corpus;
}

// A first reading of a text: how long it is, and where each character first occurs.
struct Census {
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
  int64_t count = 0;
  std::vector<int64_t> first_seen;  // by code point

  explicit Census(std::span<const MappedFile> files) {
    const auto take = [&](std::u32string_view block) {
      for (const char32_t character : block) {
        if (character >= first_seen.size()) first_seen.resize(character + 1, kNever);
        if (first_seen[character] == kNever) first_seen[character] = count;
        ++count;
      }
    };
    for (const std::string& warning : read_characters(files, take)) warn(warning);
  }

  std::u32string characters_before(int64_t end) const {
    std::u32string characters;
    for (char32_t character = 0; character < first_seen.size(); ++character) {
      if (first_seen[character] < end) characters += character;
    }
    return characters;
  }
};

// Stores each known character in as few bytes as the vocabulary allows. `cuts` come in counting all
// characters, and leave counting the known ones.
Tokens encode(Split split, std::span<const MappedFile> files, const Census& census,
              const Vocabulary& vocabulary, Cuts& cuts) {
  if (census.count == 0) return Tokens(vocabulary.size);
  std::vector<int32_t> ids(census.first_seen.size(), -1);
  for (int32_t id = 0; id < vocabulary.size; ++id) {
    if (vocabulary.characters[id] < ids.size()) ids[vocabulary.characters[id]] = id;
  }
  std::u32string unknown = census.characters_before(census.count);
  std::erase_if(unknown, [&](char32_t character) { return ids[character] >= 0; });
  warn_unknown(split == Split::train ? "the scored text" : key_of(split), unknown);

  const int64_t width = vocabulary.size <= 1 << 8 ? 1 : vocabulary.size <= 1 << 16 ? 2 : 4;
  require(
      census.count * width <= available_memory(Device::cpu), key_of(split), " has ", census.count,
      " characters, too many for the free memory; set data.tokenizer to bytes, which reads from the disk");
  std::string bytes;
  bytes.reserve(census.count * width);
  const Cuts given = cuts;
  int64_t position = 0;
  read_characters(files, [&](std::u32string_view block) {
    for (const char32_t character : block) {
      if (character < ids.size() && ids[character] >= 0) {
        for (int64_t i = 0; i < width; ++i) bytes += static_cast<char>(ids[character] >> (8 * i));
      } else {
        cuts.train_end -= position < given.train_end ? 1 : 0;
        cuts.test_begin -= position < given.test_begin ? 1 : 0;
      }
      ++position;
    }
  });
  const int64_t count = std::ssize(bytes) / width;
  Tokens tokens(vocabulary.size);
  tokens.append({{key_of(split), std::move(bytes)}, 0, count, width});
  return tokens;
}

Corpus read_chars(const Sources& sources, const CorpusOptions& options) {
  const Census census(sources.files.train);
  Cuts cuts = cuts_of(census.count, options);
  const std::u32string characters = census.characters_before(cuts.train_end);
  Corpus corpus;
  corpus.vocabulary = options.trained.value_or(Vocabulary{Kind::chars, std::ssize(characters), characters});
  corpus.tokens.train = encode(Split::train, sources.files.train, census, corpus.vocabulary, cuts);
  corpus.left_out = census.count - corpus.tokens.train.size();
  for (const Split split : {Split::validation, Split::test}) {
    Cuts none = {};
    const std::vector<MappedFile>& files = sources.files[split];
    const Census own(files);
    corpus.tokens[split] = encode(split, files, own, corpus.vocabulary, none);
    corpus.left_out += own.count - corpus.tokens[split].size();
  }
  cut_tail(corpus.tokens, options, cuts);
  return corpus;
}

}  // namespace

Corpus read_corpus(const CorpusOptions& options) {
  Sources sources = open_sources(options.sources);
  const std::string path = sources.files.train.front().path();
  const Kind kind = options.trained ? options.trained->kind : options.tokenizer;
  if (options.trained) {
    require(kind == Kind::bpe || sources.shards == (kind == Kind::ids), path,
            sources.shards ? " is" : " is not",
            " a token shard; give what the model was trained on: ", sources.shards ? "text" : "token shards");
  } else if (sources.shards) {
    require(kind != Kind::chars, path,
            " is a token shard, which has no characters; leave data.tokenizer out");
  } else if (options.shard_vocabulary) {
    warn("data.vocabulary is for token shards, and has no effect on text");
  }
  for (const Split split : kSplits) {
    for (MappedFile& file : sources.files[split]) {
      if (!sources.shards) prepare_text(file, kind, options);
    }
  }
  const auto read_text = kind == Kind::bpe ? read_bpe_tokens : kind == Kind::chars ? read_chars : read_bytes;
  Corpus corpus = (sources.shards ? read_shards : read_text)(sources, options);
  // Characters are cut before their vocabulary is taken from the training part.
  if (kind != Kind::chars) cut_tail(corpus.tokens, options, cuts_of(corpus.tokens.train.size(), options));
  corpus.stamps = std::move(sources.stamps);
  return corpus;
}

}  // namespace heed
