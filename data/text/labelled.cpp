// Prompts with completions, and labelled segments, as packed examples.
#include <algorithm>
#include <map>

#include "core/log.h"
#include "core/parallel.h"
#include "data/text/bpe.h"
#include "data/text/corpus.h"

namespace heed {
namespace {

class Labeller {
 public:
  Labeller(const Vocabulary& vocabulary, const CorpusOptions& options) : vocabulary_(vocabulary) {
    if (vocabulary.bpe) encoder_.emplace(*vocabulary.bpe);
    end_ = vocabulary.bpe ? std::vector{vocabulary.start_token()} : vocabulary.encode(options.record_end);
  }

  // Each segment is tokenized alone, as a prompt will be when the model is asked for what follows it.
  LabelledText operator()(const LabelledRecord& record) {
    LabelledText text;
    std::vector<int32_t>& ids = text.ids;
    for (const auto& [words, is_labelled] : record.segments) {
      if (encoder_) {
        encoder_->encode(words, ids, ids.empty() ? BpeEncoder::After::nothing : encoder_->after(ids.back()));
      } else {
        std::ranges::copy(vocabulary_.encode(words), back_inserter(ids));
      }
      text.is_labelled.resize(ids.size(), is_labelled);
    }
    if (record.is_whole) return text;
    const std::vector<int32_t> start = vocabulary_.prefix();
    if (!starts_with(ids, start)) {
      ids.insert(ids.begin(), start.begin(), start.end());
      text.is_labelled.insert(text.is_labelled.begin(), start.size(), false);
    }
    if (!ends_with(ids, end_)) ids.insert(ids.end(), end_.begin(), end_.end());
    text.is_labelled.resize(ids.size(), true);
    return text;
  }

 private:
  const Vocabulary& vocabulary_;
  std::optional<BpeEncoder> encoder_;
  std::vector<int32_t> end_;
};

}  // namespace

std::vector<LabelledText> read_labelled(std::span<const CorpusFile> files, const Vocabulary& vocabulary,
                                        const CorpusOptions& options) {
  constexpr int64_t kJobBytes = 1 << 20;
  std::vector<LabelledText> all;
  for (const CorpusFile& each : files) {
    const MappedFile file = text_of(each, options);
    require(each.has_records() || file.size() == 0, file.path(),
            " is plain text, but other files hold prompts or segments; give only one kind");
    std::vector<std::vector<LabelledText>> parts(ceil_div(file.size(), kJobBytes));
    parallel_for(std::ssize(parts), 1, [&](int64_t job, int64_t) {
      Labeller label(vocabulary, options);
      const auto cut = [&](int64_t n) { return n == 0 ? 0 : next_line(file, n * kJobBytes); };
      read_labelled_records(file, cut(job), cut(job + 1), options.field.value_or(""),
                            [&](const LabelledRecord& record) { parts[job].push_back(label(record)); });
    });
    const auto path = std::make_shared<const std::string>(file.path());
    int64_t number = 0;
    for (std::vector<LabelledText>& part : parts) {
      for (auto& text : part)
        all.push_back({std::move(text.ids), std::move(text.is_labelled), path, ++number});
    }
  }
  return all;
}

// Each goes into the fullest context that has room for it.
PackedExamples::PackedExamples(const std::vector<LabelledText>& examples, int64_t context, bool shares,
                               const std::string& name)
    : context_(context) {
  Tally too_long, unlabelled;
  int64_t longest = 0, long_count = 0;
  std::multimap<int64_t, size_t> by_room;
  for (const LabelledText& example : examples) {
    const auto place = [&] { return message("record ", example.number, " of ", *example.file); };
    const int64_t length = std::ssize(example.ids) - 1;
    if (length < 1 || std::find(example.is_labelled.begin() + 1, example.is_labelled.end(), true) ==
                          example.is_labelled.end()) {
      unlabelled.add(place());
    } else if (length > context) {
      too_long.add(place());
      ++long_count;
      longest = std::max(longest, length);
    } else {
      auto fitting = shares ? by_room.lower_bound(length) : by_room.end();
      if (fitting == by_room.end()) {
        fitting = by_room.emplace(context, contexts_.size());
        contexts_.emplace_back();
      }
      const auto [room, index] = *fitting;
      by_room.erase(fitting);
      by_room.emplace(room - length, index);
      contexts_[index].push_back(&example);
    }
  }
  const std::string long_ones =
      message(long_count, " of ", examples.size(), " examples are longer than data.context ", context, ": ",
              too_long ? too_long.places() : "", ". A context of ", longest, " holds them all");
  require(!contexts_.empty(), name, " gives no example to score", too_long ? ", as " + long_ones : "");
  if (too_long) warn(message(name, ": left out, ", long_ones));
  if (unlabelled)
    warn(message(name, ": left out as having no labelled token after the first: ", unlabelled.places()));
}

void PackedExamples::fill(const std::vector<const LabelledText*>& examples, const Example& out) const {
  auto *inputs = out[0].data<int32_t>(), *targets = out[1].data<int32_t>(),
       *documents = out[2].data<int32_t>();
  int64_t place = 0;
  int32_t document = 0;
  for (const LabelledText* example : examples) {
    for (size_t i = 1; i < example->ids.size(); ++i, ++place) {
      inputs[place] = example->ids[i - 1];
      targets[place] = example->is_labelled[i] ? example->ids[i] : Windows::kUnscored;
      documents[place] = document;
    }
    ++document;
  }
  std::fill(inputs + place, inputs + context_, 0);
  std::fill(targets + place, targets + context_, Windows::kUnscored);
  std::fill(documents + place, documents + context_, document);
}

}  // namespace heed
