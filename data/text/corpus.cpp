#include "data/text/corpus.h"

#include <algorithm>
#include <limits>
#include <set>

#include "core/device.h"
#include "core/log.h"
#include "data/files/output_file.h"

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

// Adds a source's tokens to a split. Of a training source, the tail goes to the splits that take a share.
void add_source(Corpus& corpus, Split split, const std::string& name, const Tokens& tokens, Cuts cuts,
                const CorpusOptions& options) {
  const auto add = [&](Split to, int64_t begin, int64_t end) {
    corpus.tokens[to].append(tokens.slice(begin, end));
    corpus.sources[to].push_back({name, end - begin});
  };
  if (split != Split::train) return add(split, 0, tokens.size());
  add(Split::train, 0, cuts.train_end);
  if (options.validation_share > 0) add(Split::validation, cuts.train_end, cuts.test_begin);
  if (options.test_share > 0) add(Split::test, cuts.test_begin, tokens.size());
}

Corpus empty_corpus(const Vocabulary& vocabulary) {
  const Tokens none(vocabulary.size);
  return {vocabulary, {none, none, none}};
}

Corpus join_sources(const Sources& sources, const Vocabulary& vocabulary, const CorpusOptions& options,
                    const std::function<Tokens(std::span<const CorpusFile>)>& read) {
  Corpus corpus = empty_corpus(vocabulary);
  for (const Split split : kSplits) {
    for (const auto& [name, files] : sources.of[split]) {
      const Tokens tokens = read(files);
      add_source(corpus, split, name, tokens, cuts_of(tokens.size(), options), options);
    }
  }
  return corpus;
}

// For bytes and characters: each file's text, or its records' texts.
std::vector<MappedFile> plain_texts(std::span<const CorpusFile> files, const CorpusOptions& options) {
  std::vector<MappedFile> texts;
  for (const CorpusFile& each : files) {
    MappedFile& file = texts.emplace_back(text_of(each, options));
    if (!each.has_records()) continue;
    require(file.size() < (1 << 24) || 2 * file.size() <= available_memory(Device::cpu), file.path(),
            " is too large for the free memory; set data.tokenizer to a tokenizer.json, which works from the "
            "disk");
    std::string text;
    read_records(file, 0, file.size(), options.field.value_or(""),
                 [&](std::string_view record) { text.append(record).append(options.record_end); });
    file = {file.path(), std::move(text)};
  }
  return texts;
}

Corpus read_bpe_tokens(const Sources& sources, const CorpusOptions& options) {
  Tally returns;
  Corpus corpus = join_sources(sources, options.trained.value_or(Vocabulary()), options, [&](auto files) {
    for (const CorpusFile& file : files) {
      const std::string start = file.has_records() ? "" : start_of(file.contents, 4096);
      if (start.find('\r') != std::string::npos && !is_utf16(start)) returns.add(file.contents.path());
    }
    return tokenize(files, options);
  });
  if (returns)
    warn(returns.places() + ": CRLF and CR line ends are kept, and give other tokens than line feeds");
  return corpus;
}

Corpus read_bytes(const Sources& sources, const CorpusOptions& options) {
  Vocabulary vocabulary =
      options.trained.value_or(Vocabulary{.size = options.model_vocabulary.value_or(256)});
  vocabulary.end_tokens.clear();  // What closed a model's completions does not end a plain text.
  require(vocabulary.size >= 256, "model.from has no tokenizer.json, and its ", vocabulary.size,
          " tokens are too few for bytes; name one in data.tokenizer, or give token shards");
  Tally utf16;
  Corpus corpus = join_sources(sources, vocabulary, options, [&](auto files) {
    Tokens tokens(vocabulary.size);
    for (const MappedFile& file : plain_texts(files, options)) {
      if (is_utf16(file.part(0, 4096))) utf16.add(file.path());
      tokens.append({.contents = file, .count = file.size()});
    }
    return tokens;
  });
  if (utf16) {
    warn(utf16.places() +
         ": UTF-16 is read byte by byte, zeros and all; save it as UTF-8, or set data.tokenizer to chars");
  }
  return corpus;
}

Corpus read_shards(const Sources& sources, const CorpusOptions& options) {
  const MappedFile& first = sources.first().contents;
  const int64_t implied = read_shard(first).vocabulary;
  const int64_t size = options.model_vocabulary.value_or(options.shard_vocabulary.value_or(implied));
  const Vocabulary vocabulary = options.trained.value_or(Vocabulary{Kind::ids, size});
  Corpus corpus = join_sources(sources, vocabulary, options, [&](auto files) {
    Tokens tokens(vocabulary.size);
    for (const CorpusFile& file : files) {
      Shard shard = read_shard(file.contents);
      require(shard.vocabulary == implied, file.contents.path(), " and ", first.path(),
              " are shards of different versions, so of different tokenizers; give shards of one version");
      tokens.append(std::move(shard.tokens));
    }
    return tokens;
  });
  for (const Split split : kSplits) corpus.tokens[split].check(kTokensCheckedEarly);
  return corpus;
}

// Bytes have no end token. The one that follows each completion serves, unless completions also hold it.
std::vector<int32_t> end_of_completions(const std::vector<LabelledText>& examples, uint8_t end) {
  const auto is_closed = [end](const LabelledText& text) {
    return !text.ids.empty() && text.ids.back() == end && text.is_labelled.back();
  };
  if (!std::ranges::all_of(examples, is_closed)) return {};
  for (const LabelledText& text : examples) {
    for (size_t i = 0; i + 1 < text.ids.size(); ++i) {
      if (text.ids[i] != end || !text.is_labelled[i]) continue;
      warn(message(
          "the answer in record ", text.number, " of ", *text.file, " holds the byte that closes each, ",
          "so generation cannot stop there; set data.separator to one that no text holds, such as 0"));
      return {};
    }
  }
  return {end};
}

// A held-out share counts examples.
Corpus read_examples(const Sources& sources, const CorpusOptions& options) {
  require(options.trained || options.tokenizer == Kind::bytes,
          "prompts and segments need bytes or a tokenizer.json as data.tokenizer");
  Corpus corpus =
      empty_corpus(options.trained.value_or(Vocabulary{.size = options.model_vocabulary.value_or(256)}));
  corpus.is_labelled = true;
  for (const Split split : kSplits) {
    for (const SourceFiles& source : sources.of[split]) {
      std::vector<LabelledText> examples = read_labelled(source.files, corpus.vocabulary, options);
      const Cuts cuts = cuts_of(std::ssize(examples), options);
      for (int64_t i = 0; i < std::ssize(examples); ++i) {
        const Split share = i < cuts.train_end    ? Split::train
                            : i < cuts.test_begin ? Split::validation
                                                  : Split::test;
        corpus.labelled[split == Split::train ? share : split].push_back(std::move(examples[i]));
      }
    }
  }
  if (!corpus.vocabulary.bpe)
    corpus.vocabulary.end_tokens = end_of_completions(corpus.labelled.train, options.record_end[0]);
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

// Characters are cut before their vocabulary is taken from the training parts.
Corpus read_chars(const Sources& sources, const CorpusOptions& options) {
  struct Counted {
    Split split;
    std::string name;
    std::vector<MappedFile> files;
    Census census{files};
  };
  std::vector<Counted> all;
  std::set<char32_t> seen;
  for (const Split split : kSplits) {
    for (const auto& [name, files] : sources.of[split]) {
      all.push_back({split, name, plain_texts(files, options)});
      const Census& census = all.back().census;
      if (split != Split::train) continue;
      std::ranges::copy(census.characters_before(cuts_of(census.count, options).train_end),
                        std::inserter(seen, seen.end()));
    }
  }
  Corpus corpus = empty_corpus(
      options.trained.value_or(Vocabulary{Kind::chars, std::ssize(seen), {seen.begin(), seen.end()}}));
  for (const auto& [split, name, files, census] : all) {
    Cuts cuts = cuts_of(census.count, options);
    const Tokens tokens = encode(split, files, census, corpus.vocabulary, cuts);
    corpus.left_out += census.count - tokens.size();
    add_source(corpus, split, name, tokens, cuts, options);
  }
  return corpus;
}

// A folder looks like many sources, but is one.
void note_held_out_files(std::span<const CorpusFile> files, double share) {
  double left = 0;
  for (const CorpusFile& file : files) left += share * static_cast<double>(file.contents.size());
  auto first = files.end() - 1;
  for (; first != files.begin() && (left -= static_cast<double>(first->contents.size())) > 0;) --first;
  note(message("The held-out share is the end of data.path, and begins in or near ", first->contents.path(),
               ". A list in data.path holds out a share of each entry"));
}

// The same files give other examples when they are grouped into other sources.
FileStamp stamp_of_grouping(const std::vector<SourceFiles>& sources) {
  std::string counts;
  for (const SourceFiles& source : sources) counts += message(source.files.size(), ' ');
  return {Split::train, "the grouping of files into sources", std::ssize(sources), checksum(counts)};
}

}  // namespace

Corpus read_corpus(const CorpusOptions& options) {
  Sources sources = open_sources(options);
  const std::string& path = sources.first().contents.path();
  const bool shards = sources.first().form == CorpusFile::Form::shard;
  const Kind kind = options.kind();
  if (options.trained) {
    require(kind == Kind::bpe || shards == (kind == Kind::ids), path, shards ? " is" : " is not",
            " a token shard; give what the model was trained on: ", shards ? "text" : "token shards");
  } else if (shards) {
    require(kind != Kind::chars, path,
            " is a token shard, which has no characters; leave data.tokenizer out");
  } else if (options.shard_vocabulary) {
    warn("data.vocabulary is for token shards, and has no effect on text");
  }
  const auto read_text = kind == Kind::bpe ? read_bpe_tokens : kind == Kind::chars ? read_chars : read_bytes;
  Corpus corpus = (shards ? read_shards : sources.is_labelled ? read_examples : read_text)(sources, options);
  corpus.stamps = std::move(sources.stamps);
  const std::vector<SourceFiles>& training = sources.of.train;
  const double share = options.validation_share + options.test_share;
  if (training.size() > 1) corpus.grouping = stamp_of_grouping(training);
  if (share > 0 && options.sources.apart && training.size() == 1 && training[0].files.size() > 1)
    note_held_out_files(training[0].files, share);
  return corpus;
}

}  // namespace heed
